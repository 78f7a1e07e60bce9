"""`run_code`: its results, its calls, and each of its limits."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from support.catalog import code_of, ok, plain
from support.guarding import ASKS, MARK, marks, new_session, requests_of
from support.services import run_command
from support.waiting import TIMEOUT, eventually, output_until

MIB = 1024 * 1024
TIGHT = {"cpu_seconds": 0.5, "max_memory_bytes": 16 * MIB, "max_tool_calls": 5, "max_log_bytes": 100}
PROFILES = {
    "default": {
        "mcp_servers": {"my-srv": plain()},
        "approvals": {"tools": {"write_file": "propose"}, **ASKS},
    },
    "tight": {"code_mode": TIGHT},
    "brief": {"code_mode": {"timeout": 2}, "approvals": ASKS},
    "narrow": {"code_mode": {"max_concurrent_calls": 3, "cpu_seconds": 0.3}},
    "deep": {"code_mode": {"max_stack_bytes": 64 * MIB}},
    "nowhere": {"terminal": {"cwd": "/no/such/folder"}},
}
ENV = {"WORKERS_TOKEN": "only-the-workers"}
pytestmark = pytest.mark.xdist_group(__name__)


@pytest.fixture
def tools(client):
    return new_session(client)


def run(client, code, profile="default", **options):
    return new_session(client, profile=profile, **options).run_code(code=code)


def engines(fleet):
    """Return the fork server and the processes that it has forked."""
    children = psutil.Process(fleet.workers[0].process.pid).children()
    (server,) = (
        it for it in children if it.is_running() and "forkserver" in " ".join(it.cmdline()) and it.children()
    )
    return server, server.children()


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("return 1", 1),
        ("const a = 1 // nothing is returned", None),
        ("\ufeffinterface A { n: number }\r\nconst a: A = { n: await 2 }\r\nreturn a as A", {"n": 2}),
        ("enum Colour { Red, Green }; return Colour[Colour.Green]", "Green"),
        ("return [new Map([['a', new Set([1n])]]), NaN, 'é\\0\\ud800']", [{"a": ["1"]}, None, "é\0\ufffd"]),
        ("const m = new Map([[{}, /a/]]); return [m, m.values()]", [[[{}, "/a/"]], ["/a/"]]),
        ("const f = (n) => (n ? 1 + f(n - 1) : 0); return f(500)", 500),
        ("const f = async (n) => (n ? 1 + (await f(n - 1)) : 0); return f(500)", 500),
        ("return new Uint8Array(40 * 2 ** 20).fill(1).length / 2 ** 20", 40),
        ("return [typeof fetch, typeof setTimeout, typeof require, typeof std]", ["undefined"] * 4),
        ("JSON.stringify = JSON.parse = null; return (await api.tool_search({query: 'zebra'})).matches", []),
    ],
)
def test_what_a_program_returns_is_its_result(client, code, result):
    assert ok(run(client, code))["result"] == result


def test_console_output_is_streamed_and_is_the_log(tools):
    call = tools.session.submit(
        "run_code", {"code": "console.log('%s!', 'a', {b: 1}); console.error(new Error('c'))"}
    )
    streamed = "".join(it.text for it in call.events(timeout=TIMEOUT) if it.type == "output")
    assert ok(call.result()) == {"result": None, "calls": 0, "logs": 'a! {"b":1}\nError: c'}
    assert streamed == call.result().value["logs"] + "\n"


def test_jobs_that_are_due_still_run_and_a_cycle_can_be_logged(tools):
    code = """(async () => { for (const n of [1, 2, 3, 4]) await n
const a = {n: NaN}; a.a = [a]; console.log(a); await api.terminal({}) })()"""
    assert ok(tools.run_code(code=code)) == {
        "result": None,
        "calls": 0,
        "logs": '{"n":"NaN","a":["[Circular]"]}',
    }
    assert "await" in tools.run_code(code="(async () => 1)()").notices[0]


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("(async () => {\n  await 1; null.a\n})(); return 1", "ok", "with TypeError in line 2: cannot read"),
        ("[1, 2].forEach(async (n) => { throw new Error(`no ${n}`) })", "ok", "2 promises that nothing"),
        ("Promise.reject({why: 1}).then(() => {}).finally(() => {})", "ok", 'failed with a value: {"why":1}'),
        ("api.nothing(); await api.terminal({command: 'sleep .5'})", "ok", "with ApiError in line 1"),
        ("await new Promise(async () => { throw new Error('why') })", "error", "with Error in line 1: why"),
        ("Promise.reject(new Error('first')); throw 2", "error", "with Error in line 1: first"),
    ],
)
def test_an_error_in_a_promise_that_nothing_awaits_is_a_notice(tools, code, status, words):
    result = tools.run_code(code=code)
    (notice,) = result.notices
    assert (result.status, words in notice) == (status, True), notice


def test_an_error_that_is_eventually_handled_gives_no_notice(tools):
    code = """const no = async (n) => { if (n) await n; throw new Error(n) }
const late = no(0); await api.tool_describe({name: 'terminal'}); await late.catch(() => {})
await Promise.allSettled([no(0), no(1), api.nothing()])
await Promise.any([no(0), 1]); await Promise.race([1, no(1)])
for (const fails of [() => Promise.all([no(0), no(1)]), async () => no(0), () => no(1).finally(() => {}),
  async () => { for await (const it of (async function* () { yield no(0) })()); },
  async () => { for await (const it of [no(0)]); }, () => import('os'), () => Array.fromAsync([no(0)])])
  try { await fails() } catch {}
return 1"""
    result = tools.run_code(code=code)
    assert (ok(result)["result"], result.notices) == (1, [])


def test_a_long_log_is_cut_and_the_program_goes_on(client):
    result = run(client, "for (let n = 0; n < 1e5; n++) console.log('é', n); return 1", "tight")
    kept, _, mark = ok(result)["logs"].rpartition("\n")
    assert (result.value["result"], mark, bool(result.notices)) == (1, "[The log is cut here.]", True)
    assert 95 < len(kept.encode()) <= 100


def test_programs_share_no_state_and_start_no_environment(client):
    code = "const seen = globalThis.mark; globalThis.mark = 1; return [seen, Math.random()]"
    first, second = (ok(run(client, code, "nowhere"))["result"] for _ in range(2))
    assert (first[0], second[0], first[1] != second[1]) == (None, None, True)
    assert code_of(new_session(client, profile="nowhere").terminal(command="true")) == "backend_unavailable"


@pytest.mark.parametrize(
    ("code", "error", "name", "line", "words"),
    [
        ("let a = 1\nlet b = ;", "syntax_error", "SyntaxError", 2, ""),
        ("let a: number\n\nlet a: string", "syntax_error", "SyntaxError", 3, "redefinition"),
        ("\nimport fs from 'fs'\nfs.read()", "syntax_error", "SyntaxError", 2, "api"),
        ("type A = {\n  a: 1\n}\nconst a: any = null\na.b", "program_error", "TypeError", 5, "of null"),
        ("function f() {\n  throw new RangeError('no')\n}\nf()", "program_error", "RangeError", 2, "no"),
        ("throw {why: 1}", "program_error", None, 1, '{"why":1}'),
        ("```ts\nreturn 1\n```", "syntax_error", "SyntaxError", 1, "fence"),
        (
            "class E extends Error { constructor() { super('e') } }\nthrow new E()",
            "program_error",
            "Error",
            2,
            "e",
        ),
        ("queueMicrotask(() => { throw new Error('late') })", "program_error", None, None, "late"),
        ("throw null", "program_error", None, None, "null"),
        ("\nawait api.read_file({path: 'none'})", "program_error", "ApiError", 2, "none"),
        ("setTimeout(() => {}, 1)", "program_error", "ReferenceError", 1, "no timers"),
        ("await import('os')", "program_error", "ReferenceError", None, "no timers"),
        ("await new Promise(() => {})", "program_error", None, None, "nothing can settle"),
        ("const a = {}; a.a = a; return a", "program_error", "TypeError", None, "circular"),
        ("const a = new Set(); a.add(a); return a", "program_error", "TypeError", None, "circular"),
        ("return [Promise.resolve(1)]", "program_error", "TypeError", None, "Await it"),
    ],
)
def test_a_failure_has_its_kind_name_and_line(client, code, error, name, line, words):
    result = run(client, code)
    value = result.value
    assert (result.status, value["error"], value.get("name"), value.get("line")) == (
        "error",
        error,
        name,
        line,
    )
    assert words in value["message"]


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ("source", "//" + "é" * 16384),
        ("cpu", "for (;;) {}"),
        ("cpu", "for (;;) await 1"),
        ("cpu", "/^(a+)+$/.test('a'.repeat(50) + 'b')"),
        ("cpu", "const s = 'a'.repeat(1e6); for (;;) s.indexOf('a'.repeat(5e5) + 'b')"),
        ("memory", "const a = []; for (;;) a.push({})"),
        ("memory", "const a = []; for (;;) a.push(new ArrayBuffer(1e6))"),
        ("memory", "const a = new ArrayBuffer(12e6); let l = null; for (;;) l = {l}"),
        ("memory", "'x'.repeat(2 ** 28)"),
        ("memory", "let s = 'x'; for (;;) s += s"),
        ("memory", "return 'x'.repeat(2e6)"),
        ("memory", "let a = []; for (let n = 0; n < 100; n++) a = [a]; return a"),
        ("stack", "(function f() { f() })()"),
        ("stack", "const f = async () => { await f() }; await f()"),
        ("stack", "JSON.parse('['.repeat(1e6))"),
        ("calls", "for (;;) await api.tool_describe({name: 'terminal'})"),
        ("calls", "for (;;) api.tool_describe({name: 'terminal'})"),
    ],
    ids=lambda it: it[:40],
)
def test_a_program_cannot_catch_its_way_past_a_limit(client, served, limit, code):
    result = run(client, f"console.log('began'); try {{ {code}\n}} catch {{ return 'caught' }}", "tight")
    value = result.value
    assert (code_of(result), value["error"], value["limit"]) == ("limit_exceeded", "limit_exceeded", limit), (
        value
    )
    assert (value.get("logs"), value["calls"]) == (
        None if limit == "source" else "began",
        5 if limit == "calls" else 0,
    )
    ok(run(client, "return 1"))
    eventually(lambda: len(engines(served)[1]) == 1, "only the idle engine to be left")


def test_the_largest_stack_is_safe(client):
    assert (
        ok(run(client, "const f = (n) => (n ? 1 + f(n - 1) : 0); return f(20000)", "deep"))["result"] == 20000
    )
    assert run(client, "(function f() { f() })()", "deep").value["limit"] == "stack"


def test_the_time_limit_stops_a_program_and_its_call_but_pauses_for_approval(client, sleeper):
    tools = new_session(client, profile="brief")
    waiting = tools.session.submit("run_code", {"code": f"await api.terminal({MARK}); return 1"})
    (request,) = requests_of(waiting)
    result = tools.run_code(code=f"await api.terminal({{command: '{sleeper}'}})")
    assert (result.value["limit"], result.calls[0].status in ("timeout", "cancelled")) == ("wall", True)
    assert not sleeper.count()
    client.answer(request.id, "once")
    assert (ok(waiting.result(TIMEOUT))["result"], marks(tools)) == (1, 1)


def test_calls_run_in_parallel_up_to_a_limit_and_waiting_for_them_is_free(client):
    code = """const command = 'touch in.$$; sleep .3; echo in.* | wc -w; rm in.$$'
const all = await Promise.all(Array.from({length: 7}, () => api.terminal({command})))
return Math.max(...all.map((it) => +it.output))"""
    tools = new_session(client, profile="narrow")
    call = tools.session.submit("run_code", {"code": code})
    assert ok(call.result(TIMEOUT)) == {"result": 3, "calls": 7}
    assert [it.id for it in call.result().calls] == [f"{call.id}.{n}" for n in range(1, 8)]
    assert sum(it.type == "nested_finished" for it in call.events()) == 7


def test_arguments_of_any_length_reach_the_tool(tools):
    code = """const lengths = [500, 600, 2e4, 1e6]
const echoes = await Promise.all(lengths.map((n) => api.my_srv.echo({text: 'é'.repeat(n)})))
return echoes.map((it) => it.result.length)"""
    assert ok(tools.run_code(code=code))["result"] == [500, 600, 20_000, 1_000_000]


def test_deferred_tools_are_called_as_they_are_declared(client):
    def double(n: int) -> int:
        return 2 * n

    code = """const name = 'mcp__my_srv__echo'
const { declaration } = await api.tool_describe({name, format: 'typescript'})
return [declaration.includes('my_srv'), (await api.my_srv.echo({text: 'a'})).result,
  (await api['my-srv']['get-item']()).result, await api.gateway.double({n: 2}), await api.double({n: 3})]"""
    result = run(client, code, gateway_tools=[double])
    assert ok(result)["result"] == [True, "a", "{}", 4, 6]
    assert [it.tool for it in result.calls[1:4]] == ["mcp__my_srv__echo", "mcp__my_srv__get_item", "double"]


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (f"api.terminal({MARK})", "denied"),
        ("api.terminal({comand: 'ls'})", "invalid_arguments"),
        ("api.terminal('ls')", "invalid_arguments"),
        ("api.terminal({command: '\\ud800'})", "invalid_arguments"),
        ("api.my_srv.ecko()", "unknown_tool"),
        ("api.my_srv.terminal({command: 'ls'})", "unknown_tool"),
        ("api.execute_code({code: '1'})", "unknown_tool"),
        ("api.run_code({code: '1'})", "unknown_tool"),
        ("api.my_srv.reply({content: [], isError: true})", "failed"),
    ],
)
def test_a_refused_or_failed_call_throws_an_api_error(client, call, why):
    code = (
        f"try {{ await {call} }} catch (e) {{ return [e instanceof ApiError, e.details.error, !!e.message] }}"
    )
    assert ok(run(client, code, on_approval=lambda _: "deny"))["result"] == [True, why, True]


def test_a_program_sees_exactly_the_sessions_scope(client):
    code = "return [Object.keys(api), await api.terminal({command: 'ls'}).catch((e) => e.details.error)]"
    result = run(client, code, toolsets=["code_mode"], additional_tools=["read_file"])
    assert ok(result)["result"] == [["read_file"], "unknown_tool"]
    assert ok(run(client, code, plan_mode=True))["result"][1] == "denied"


def test_only_a_program_that_succeeds_proposes(client):
    code = "const made = await api.write_file({path: 'a', content: ''});"
    result = run(client, f"{code} return made")
    (proposal,) = result.proposals
    assert ok(result)["result"] == {"proposed": True, "id": proposal.id}
    assert result.value["proposals"] == [{"id": proposal.id, "tool": "write_file"}]
    assert run(client, f"{code} throw 1").proposals == []


def test_calls_left_unawaited_are_stopped(tools, sleeper):
    code = f"""api.terminal({{command: 'touch began; {sleeper}'}})
await api.terminal({{command: 'until [ -e began ]; do sleep .02; done'}}); return 1"""
    result = tools.run_code(code=code)
    assert (ok(result)["result"], [it.status for it in result.calls]) == (1, ["cancelled", "ok"])
    assert "Await every call" in result.notices[0]
    assert not sleeper.count()


def test_a_cancel_stops_a_program_and_its_calls(tools, served, sleeper):
    code = f"api.terminal({{command: '{sleeper}'}}); console.log('began'); for (;;) {{}}"
    call = tools.session.submit("run_code", {"code": code})
    output_until(call, "began")
    eventually(sleeper.count, "its command")
    server, forked = engines(served)
    (running,) = (it for it in forked if "Seccomp:\t2" in Path(f"/proc/{it.pid}/status").read_text())
    if os.getuid() == 0:  # only root can inspect the engine's process
        assert (running.environ(), running.num_fds()) == ({"TZ": "UTC0"}, 2)
    call.cancel()
    result = call.result(TIMEOUT)
    assert (result.status, result.value["error"], result.value["logs"]) == ("cancelled", "aborted", "began")
    assert (sleeper.count(), running.is_running()) == (0, False)

    call = tools.session.submit("run_code", {"code": code})
    output_until(call, "began")
    server.send_signal(signal.SIGKILL)
    assert call.result(TIMEOUT).value["error"] == "aborted"
    assert ok(tools.run_code(code="return 1"))["result"] == 1


def test_the_command_line_runs_a_typescript_file(tmp_path):
    (tmp_path / "a.ts").write_bytes(b"\xef\xbb\xbfconsole.log('hi')\r\nconst n: number = 1\r\nreturn {n}")
    ran = run_command("run", "a.ts", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, 'hi\n{\n  "n": 1\n}\n'), ran.stderr
