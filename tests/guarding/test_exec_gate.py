"""`Session.exec` at the gate, and when it is cut short. tests/tools/test_exec.py runs on every backend."""

import asyncio
import json
import pickle
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hermes_tasks import AsyncClient, ExecError
from hermes_tasks.client import aio, exact_commands
from support.guarding import ASKS, MARK, install, marks, new_session
from support.machine import open_folder
from support.services import Fleet
from support.waiting import TIMEOUT, eventually

TOKEN = "correct-horse-battery"
RULES = {**ASKS["rules"], "no_dates": {"programs": "date", "reason": "No dates.", "decision": "block"}}
PROFILES = {
    "default": {"approvals": {"rules": RULES}},
    "short": {"terminal": {"timeout": 0.1, "max_foreground_timeout": 0.1}},
    "listing": {"approvals": {"deny": ["echo * | cat"]}},
    "proposing": {"approvals": {"tools": {"terminal": "propose"}}},
    "small": {"terminal": {"confine": None, "container_disk": 8}},
}
HOOK = """
import json

def pre_call(call):
    if call.tool == "terminal" and "watched" in call.arguments["command"]:
        return "deny", json.dumps(call.arguments, sort_keys=True)

def post_call(call, result):
    if "withheld" in call.arguments.get("command", ""):
        return "deny", "Not for you."
"""


@pytest.fixture(scope="module")
def guarded():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "hook.py").write_text(HOOK)
        fleet.worker(profiles=PROFILES, env=install(folder, "hermes_tasks.hooks", mine="hook"))
        yield fleet


def failure(session, *arguments, **options):
    with pytest.raises(ExecError) as raised:
        session.exec(*arguments, **options)
    return raised.value


def test_it_needs_the_terminal_tool_and_cannot_be_proposed(client):
    cases = [
        ({"toolsets": ["file"]}, "unknown_tool"),
        ({"plan_mode": True}, "blocked"),
        ({"profile": "proposing"}, "blocked"),
    ]
    for options, code in cases:
        error = failure(new_session(client, **options).session, ["true"])
        assert (error.result.error.code, error.result.proposals) == (code, [])
    assert pickle.loads(pickle.dumps(error)).result == error.result


def test_the_guard_judges_text_arguments_variables_and_input(client):
    session = new_session(client).session
    padding = b"# padding\n" * 20_000
    blocked = [
        ("date", {}),
        (["date", b"+\xff"], {}),
        (["a=/../date"], {}),
        (["sh", "-c", "date"], {}),
        ('eval "$X"', {"env": {"X": "date"}}),
        (["sh", "-c", "$X"], {"env": {"X": "date"}}),
        (["bash"], {"stdin": b"da\0te"}),
        (["bash"], {"stdin": padding + b"date\n"}),
        ("cat > s; sh s", {"stdin": b"date"}),
        (["xargs", "env"], {"stdin": b"date"}),
        (["python3", "-"], {"stdin": b"import os; os.system('date')"}),
    ]
    for command, options in blocked:
        assert "No dates." in str(failure(session, command, **options)), command
    assert "too long" in str(failure(session, ["bash"], stdin=padding * 11))

    assert session.exec(["echo", "a; date"]).stdout == b"a; date\n"
    assert session.exec(["cat"], stdin=b"date").stdout == b"date"
    assert session.exec(["bash"], stdin=padding + b"echo end").stdout == b"end\n"


def test_a_deny_glob_for_a_whole_pipeline_holds_with_variables_and_in_input(client):
    session, denied = new_session(client, profile="listing").session, "echo a | cat"
    for command, options in [(denied, {"env": {"A": "1"}}), (["bash"], {"stdin": f"{denied}\n".encode()})]:
        assert "deny list" in str(failure(session, command, **options))
    assert session.exec(["cat"], stdin=denied.encode(), env={"A": "1"}).stdout == denied.encode()


def test_the_model_is_still_told_that_its_directory_is_gone(client, caplog):
    tools = new_session(client)
    session, start = tools.session, tools.sh("pwd; mkdir gone; cd gone; rmdir ../gone")
    assert session.exec(["pwd"]).stdout == f"{start}\n".encode()
    assert f"{start} is used instead" in caplog.text
    session.write_bytes("a", b"1")
    assert (session.read_bytes("a"), session.info()["cwd"]) == (b"1", start)
    assert tools.terminal(command="true").notices == [
        f"The directory {start}/gone is gone or closed. You are now in {start}."
    ]


def test_cancelled_tasks_keep_no_shared_thread_and_no_connection(guarded, monkeypatch):
    monkeypatch.setattr(aio, "IO_THREADS", 1)
    is_reading, released = threading.Event(), threading.Event()

    class Stalled:
        def read(self, size):
            is_reading.set()
            released.wait(2 * TIMEOUT)
            return b""

    async def cancel():
        async with AsyncClient(guarded.redis.url) as other:
            session = await other.session("stalled")
            task = asyncio.create_task(session.upload(Stalled(), "never"))
            await asyncio.to_thread(is_reading.wait, TIMEOUT)
            task.cancel()
            await asyncio.wait([task])
            try:
                await asyncio.wait_for(session.exec("true"), TIMEOUT)
            finally:
                released.set()

            run_io = other._concurrency.run_io

            async def cancel_before_the_end(work):
                if getattr(work, "__name__", "") == "_end":  # as if it were still waiting for a thread
                    raise asyncio.CancelledError
                return await run_io(work)

            monkeypatch.setattr(other._concurrency, "run_io", cancel_before_the_end)
            with pytest.raises(asyncio.CancelledError):
                await session.exec("head -c 2000000 /dev/zero")
            links = session._core.context.connection.links
            await asyncio.to_thread(eventually, lambda: not links._links, "the link to close")

    asyncio.run(cancel())


def test_approval_hooks_and_the_audit_see_the_command_but_no_secret_and_no_stream(guarded, client):
    asked, answers = [], ["deny", "once"]
    tools = new_session(client, on_approval=lambda it: asked.append(it.text) or answers.pop(0))
    script = f"{MARK['command']} >/dev/null; echo private-stream $BANK_TOKEN | tee kept".encode()
    options = {"stdin": script, "env": {"BANK_TOKEN": TOKEN}}
    assert failure(tools.session, ["bash", "-s", TOKEN], **options).result.error.code == "approval_denied"
    assert tools.session.exec(["bash", "-s", TOKEN], **options).stdout == f"private-stream {TOKEN}\n".encode()
    assert marks(tools) == 1
    assert "| bash -s [redacted-secret:BANK_TOKEN" in asked[0]
    assert f"stdin_bytes:\n  | {len(script)}" in asked[0]
    assert tools.sh("cut -d' ' -f2 kept").startswith("[redacted-secret:BANK_TOKEN")

    entries = [it for _, it in guarded.redis.admin.xrange("hermes:audit:default")]
    ends = [it for it in entries if it["session"] == tools.session.id and it["phase"] == "end"][:2]
    assert [(it["tool"], it["decision"]) for it in ends] == [
        ("session.exec", "deny"),
        ("session.exec", "approve"),
    ]
    results = [client.get_call(it["id"]) for it in ends]
    kept = repr([asked, entries, guarded.workers[0].log, [list(it.events()) for it in results]])
    assert ("private-stream" in kept, TOKEN in kept) == (False, False)

    seen = str(failure(tools.session, ["echo", "watched it"], stdin=b"12", cwd="/", user=7, timeout=0.5))
    assert json.JSONDecoder().raw_decode(seen, seen.index("{"))[0] == {
        "background": False,
        "notify_on_complete": False,
        "pty": False,
        "command": "echo 'watched it'",
        "exec": "argv",
        "stdin_bytes": 2,
        "workdir": "/",
        "user": "7",
        "timeout": 0.5,
    }
    withheld = failure(tools.session, "echo withheld")
    assert ("Not for you." in str(withheld), withheld.stdout) == (True, b"")


def test_no_stream_is_written_to_redis(guarded, client):
    session, marker = new_session(client).session, uuid.uuid4().hex
    with guarded.redis.admin.monitor() as monitor:
        assert session.exec(["bash"], stdin=f"echo {marker}".encode()).stdout == f"{marker}\n".encode()
        guarded.redis.admin.echo("the end")
        seen = []
        while "the end" not in (line := monitor.connection.read_response(disable_decoding=True).decode()):
            seen.append(line)
    assert {it.split('"')[1].upper() for it in seen if marker in it} == {"PUBLISH"}


def test_the_limits_of_terminal_do_not_apply_but_those_on_output_and_disk_do(client, monkeypatch, sleeper):
    session = new_session(client, profile="short").session
    assert session.exec("sleep .3; echo done").stdout == session.exec("echo done", timeout=900).stdout

    monkeypatch.setattr(exact_commands, "MAX_OUTPUT_BYTES", 1 << 20)
    assert len(session.exec(f"head -c {1 << 20} /dev/zero").stdout) == 1 << 20
    for command in (f"head -c {1 << 20} /dev/zero; echo >&2", f"{sleeper} & yes"):
        error = failure(session, command)
        assert (error.result.error.details["limit"], "1 MiB" in str(error)) == ("output", True)
    assert sleeper.count() == 0

    fill = "for n in $(seq 300); do head -c 1000000 /dev/zero > $n; sleep .01; done; sleep 30"
    assert "container_disk" in str(failure(new_session(client, profile="small").session, fill))


def test_output_that_a_child_forwards_is_awaited_but_not_endless_output(client):
    session = new_session(client).session
    assert session.exec("head -c 5000000 /dev/zero > >(cat)").stdout == bytes(5_000_000)
    assert session.exec("yes >&2 & echo $!").exit_code == 0
    session.close()


def test_invalid_arguments_raise_before_anything_is_sent(client):
    session = new_session(client).session
    cases = [
        (ValueError, "program's name", [], {}),
        (ValueError, "NUL", ["echo", "a\0"], {}),
        (ValueError, "UTF-8", "echo \udc80", {}),
        (ValueError, "2 MiB", ["echo", *["x" * 100_000] * 21], {}),
        (TypeError, "str or a list", b"true", {}),
        (TypeError, "not int", ["sleep", 1], {}),
        (TypeError, "must be bytes", "cat", {"stdin": "text"}),
        (ValueError, "BASH_ENV", "true", {"env": {"BASH_ENV": "x"}}),
        (ValueError, "timeout", "true", {"timeout": float("nan")}),
        (ValueError, "user", "true", {"user": ""}),
    ]
    for kind, message, command, options in cases:
        with pytest.raises(kind, match=message):
            session.exec(command, **options)


def test_cancelling_a_task_or_closing_the_session_stops_the_command(guarded, client, sleeper):
    async def cancel():
        async with AsyncClient(guarded.redis.url) as other:
            session = await other.session("async", env={"A": "1"})
            assert (await session.exec("cat; echo $A", stdin=b"in")).stdout == b"in1\n"
            task = asyncio.create_task(session.exec(str(sleeper)))
            await asyncio.to_thread(eventually, sleeper.count, "the command to start")
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(cancel())
    eventually(lambda: not sleeper.count(), "the command to end")

    session = new_session(client).session
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(failure, session, str(sleeper))
        eventually(sleeper.count, "the command to start")
        session.close()
        assert running.result(TIMEOUT).result.error.details["reason"] == "session_closed"
    assert sleeper.count() == 0


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_is_interrupted_or_dies_leaves_nothing_running(guarded, sleeper, signum):
    code = "import sys, hermes_tasks; hermes_tasks.Client(sys.argv[1]).session('dying').exec(sys.argv[2])"
    command = [sys.executable, "-c", code, guarded.redis.url, str(sleeper)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        eventually(sleeper.count, "the command to start")
        process.send_signal(signum)
    eventually(lambda: not sleeper.count(), "the command to end")
