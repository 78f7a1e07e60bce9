"""Scenarios with programs and their nested calls. `testbed.py` explains their form."""

import json
import threading

from recovery.testbed import live_output, starts_last
from support.guarding import MARK, requests_of
from support.masks import untagged
from support.sessions import outcome_of
from support.waiting import TIMEOUT, eventually, output_until

PASSWORD = "learned-hunter2-hunter2"


def submit(tools, code):
    """Submit a program, in which `wait(path)` waits for a cue."""
    prelude = "import functools, json, os\nprint = functools.partial(print, flush=True)\n"
    prelude += "wait = lambda path: open(path).readline()\n"
    return tools.session.submit("execute_code", {"code": prelude + code})


def receipts(call, result):
    return [(it.id.removeprefix(call.id), it.tool, it.status) for it in result.calls]


def audited_ends(stage, call):
    entries = stage.testbed.audit(call)
    return sorted((it["id"].removeprefix(call.id), it["status"]) for it in entries if it["status"])


def a_program_keeps_its_numbering_receipts_proposals_and_secrets(stage):
    tools = stage.child("strict")
    (stage.folder / "db.ini").write_text(f"url = postgres://me:{PASSWORD}@db/app\n")
    call = submit(
        tools,
        f"""
password = read_file("db.ini")["text"].split(":")[2].partition("@")[0]
write_file("first", "1")
print("before", password)
wait("{stage.cue("gap")}")
print("during", password)
open("during", "w")
terminal("echo x >> runs")
wait("{stage.cue("end")}")
write_file("second", "2")
print("after", password)""",
    )
    output_until(call, "before")
    yield
    stage.give("gap")
    stage.wait_for("during")
    yield
    stage.wait_for("runs")
    stage.give("end")
    result = stage.finish(call)
    expected = [
        (".1", "read_file", "ok"),
        (".2", "write_file", "proposed"),
        (".3", "terminal", "ok"),
        (".4", "write_file", "proposed"),
    ]
    assert (result.status, receipts(call, result), result.value["tool_calls_made"]) == ("ok", expected, 4)
    assert audited_ends(stage, call) == [("", "ok"), *((number, status) for number, _, status in expected)]
    assert result.value["output"] == live_output(call)
    assert [it.split()[0] for it in live_output(call).splitlines()] == ["before", "during", "after"]
    assert untagged(live_output(call)).count("[redacted-secret:") == 3
    assert PASSWORD not in f"{result} {list(call.events())}"
    assert [it.arguments["path"] for it in result.proposals] == ["first", "second"]
    assert outcome_of(stage.client.apply(result.proposals[0].id)) == ("ok", None)
    assert ((stage.folder / "first").read_text(), stage.count_runs()) == ("1", 1)


def a_program_keeps_its_call_limit(stage):
    code = f"""
for number in range(10):
    if number == 3:
        print("waiting")
        wait("{stage.cue("gap")}")
    terminal("echo x >> runs")"""
    call = submit(stage.child("strict"), code)
    output_until(call, "waiting")
    yield
    stage.give("gap")
    yield
    result = call.result(TIMEOUT)
    assert (result.error.code, len(result.calls), stage.count_runs()) == ("limit_exceeded", 5, 5)


def a_program_stays_in_plan_mode(stage):
    code = f"""print("in"); wait("{stage.cue("gap")}"); terminal("echo x >> {stage.folder}/runs")"""
    call = submit(stage.child("strict", plan_mode=True), code)
    output_until(call, "in")
    yield
    stage.give("gap")
    yield
    assert (receipts(call, call.result(TIMEOUT)), stage.count_runs()) == ([(".1", "terminal", "denied")], 0)


def a_program_fails_in_the_gap(stage):
    code = f"""terminal("true"); print("in"); wait("{stage.cue("gap")}"); open("ended", "w"); 1 / 0"""
    call = submit(stage.child(), code)
    output_until(call, "in")
    yield
    stage.give("gap")
    stage.wait_for("ended")
    yield
    result = call.result(TIMEOUT)
    assert (result.status, "ZeroDivisionError" in result.error.message) == ("error", True)
    assert receipts(call, result) == [(".1", "terminal", "ok")]
    assert (live_output(call), live_output(call, "stderr").count("ZeroDivisionError")) == ("in\n", 1)


def nested_commands_in_flight_are_recovered(stage):
    """One of them ends in the gap, and the other after it."""
    commands = [
        f"echo x >> runs; read < {stage.cue(cue)}; touch {cue}-ended; echo {cue}; exit {code}"
        for cue, code in (("gap", 3), ("end", 4))
    ]
    code = f"""
from concurrent.futures import ThreadPoolExecutor
print([(it["output"].strip(), it["exit_code"]) for it in ThreadPoolExecutor().map(terminal, {commands})])"""
    call = submit(stage.child(), code)
    eventually(lambda: stage.count_runs() == 2, "both commands to start")
    yield
    stage.give("gap")
    stage.wait_for("gap-ended")
    yield
    stage.give("end")
    result = stage.finish(call)
    assert (result.value["output"], stage.count_runs()) == ("[('gap', 3), ('end', 4)]\n", 2)
    assert receipts(call, result) == [(".1", "terminal", "ok"), (".2", "terminal", "ok")]
    assert audited_ends(stage, call) == [("", "ok"), (".1", "ok"), (".2", "ok")]


@starts_last
def a_nested_patch_in_flight_is_applied_once(stage):
    """The program patches all the time, so the fault comes at some step of a patch."""
    (stage.folder / "log").write_text("end\n")
    code = """
count = 0
while not os.path.exists("stop"):
    count += 1
    result = patch("log", "end\\n", f"{count}\\nend\\n")
    assert result.get("success"), result
    if count == 2:
        print("in")
print(count)"""
    call = submit(stage.child(), code)
    output_until(call, "in")
    yield
    (stage.folder / "stop").touch()
    yield
    result = call.result(TIMEOUT)
    assert result.status == "ok", result.value
    done = range(1, int(result.value["output"].split()[1]) + 1)
    assert (stage.folder / "log").read_text().split() == [*map(str, done), "end"]
    assert receipts(call, result) == [(f".{it}", "patch", "ok") for it in done]


def a_cancel_in_the_gap_stops_a_program_and_its_command(stage):
    call = submit(stage.child(), f"terminal('{stage.sleeper}'); open('went-on', 'w')")
    eventually(stage.sleeper.count)
    yield
    assert call.cancel()
    yield
    result = call.result(TIMEOUT)
    assert (result.status, receipts(call, result)) == ("cancelled", [(".1", "terminal", "cancelled")])
    assert (stage.sleeper.count(), (stage.folder / "went-on").exists()) == (0, False)


def _await_approval(stage, answer, *, is_answered_in_gap):
    call = submit(stage.child(), f"terminal({MARK['command']!r})")
    (request,) = requests_of(call)
    yield
    if is_answered_in_gap:
        assert stage.client.answer(request.id, answer)
    yield
    if not is_answered_in_gap:
        assert request.id in [it.id for it in stage.client.approvals()]
        assert stage.client.answer(request.id, answer)
    (receipt,) = call.result(TIMEOUT).calls
    expected = ("ok", 1) if answer == "once" else ("denied", 0)
    assert (receipt.status, len(list(stage.folder.glob("marks/*")))) == expected
    assert [it.type for it in call.events()].count("approval_requested") == 1


def a_nested_call_is_approved_in_the_gap(stage):
    yield from _await_approval(stage, "once", is_answered_in_gap=True)


def a_nested_call_is_denied_in_the_gap(stage):
    yield from _await_approval(stage, "deny", is_answered_in_gap=True)


def a_nested_call_is_approved_after_the_gap(stage):
    yield from _await_approval(stage, "once", is_answered_in_gap=False)


def _call_outside_the_guest(stage, tools, tool, count_runs, release):
    """If the worker is lost, the program gets an error and goes on. Otherwise it gets the tool's result."""
    arguments = {"folder": str(stage.folder)}
    call = submit(tools, f"print(json.dumps(tool_call({tool!r}, {arguments}))); terminal('true')")
    eventually(count_runs, "the tool to start")
    yield
    if not stage.has_lost_worker:
        release()
    yield
    result = call.result(TIMEOUT)
    release()
    if stage.has_lost_worker:
        assert "outcome is unknown" in json.loads(result.value["output"])["error"]
    else:
        assert json.loads(result.value["output"]) == "released"
    statuses = ["lost" if stage.has_lost_worker else "ok", "ok"]
    assert (result.status, [it.status for it in result.calls], count_runs()) == ("ok", statuses, 1)


def a_plugins_tool_in_flight_is_not_repeated(stage):
    stage.cue("end")
    tools = stage.child("deferred")
    yield from _call_outside_the_guest(stage, tools, "hold", stage.count_runs, lambda: stage.give("end"))


def a_gateway_tool_in_flight_is_not_repeated(stage):
    runs, released = [], threading.Event()

    def pause(folder: str):
        runs.append(folder)
        released.wait(3 * TIMEOUT)
        return "released"

    tools = stage.root(gateway_tools=[pause])
    yield from _call_outside_the_guest(stage, tools, "pause", lambda: len(runs), released.set)


def an_mcp_tool_in_flight_is_not_repeated(stage):
    def count_runs():
        return calls.read_text().split().count("wait") if calls.exists() else 0

    calls = stage.testbed.folder / "mcp-calls"
    yield from _call_outside_the_guest(stage, stage.child("deferred"), "mcp__plain__wait", count_runs, bool)


def run_code_lasts_as_long_as_its_worker(stage):
    command = f"echo x >> runs; {stage.sleeper} & read < {stage.cue('end')}; kill $!; echo done"
    code = f"return (await api.terminal({{command: {json.dumps(command)}}})).output"
    call = stage.child("deferred").session.submit("run_code", {"code": code})
    eventually(stage.sleeper.count)
    yield
    if not stage.has_lost_worker:
        stage.give("end")
    yield
    if stage.has_lost_worker:
        has_stopped = stage.testbed.fleet.workers[0].process.poll() == 0
        assert outcome_of(call) == (("cancelled", "cancelled") if has_stopped else ("lost", "worker_lost"))
    else:
        assert (outcome_of(call), "done" in call.result().text) == (("ok", None), True)
    eventually(lambda: not stage.sleeper.count(), "its command to end")
    assert stage.count_runs() == 1
