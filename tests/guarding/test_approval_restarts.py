"""A call that awaits approval outlives its worker and its environment, and does only what was approved."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hermes_tasks.config.security import Approvals
from support.guarding import ASKS, MARK, audit, install, marks, new_session, requests_of
from support.machine import ROOT, end_guests
from support.sessions import outcome_of
from support.waiting import TIMEOUT, eventually

WEEK = 7 * 24 * 3600
PATIENT = ASKS | {"timeout": WEEK}
SHOW = {"command": f'{MARK["command"]} >/dev/null; echo "${{PWD##*/}} $COLOUR"'}
# It would deny a call that it is asked about a second time.
HOOK = """
from pathlib import Path

def pre_call(call):
    if call.tool == "read_file":
        seen = Path(__file__).with_name(call.call_id)
        verdict = "deny" if seen.exists() else "ask"
        seen.touch()
        return verdict
"""


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(1)
    yield pool
    pool.shutdown(wait=False)


def waiting(tools, tool="terminal", arguments=SHOW, **options):
    call = tools.session.submit(tool, arguments, **options)
    requests_of(call)
    return call


def is_unfinished(call):
    with pytest.raises(TimeoutError):
        call.result(0)
    return True


def approved(client, call):
    assert client.answer(call.id, "once", approver="on call")
    return call.result(TIMEOUT)


def test_the_longest_wait_is_seven_days():
    assert Approvals(timeout=WEEK).timeout == WEEK
    with pytest.raises(ValueError, match="at most seven days"):
        Approvals(timeout=WEEK + 1)


def test_it_outlives_workers_and_redis(fleet, timings, short_leases, threads):
    timings(no_worker_timeout=0.5)
    (fleet.folder / "hook.py").write_text(HOOK)
    env = install(fleet.folder, "hermes_tasks.hooks", mine="hook")
    before = {name: {"approvals": PATIENT} for name in ("default", "denying", "asking", "relaxed", "moved")}
    after = before | {
        "denying": {"approvals": PATIENT | {"deny": ["mktemp*"]}},
        "asking": {"approvals": PATIENT | {"tools": {"terminal": "ask"}}},
        "relaxed": {},
        "moved": {"approvals": PATIENT, "terminal": {"cwd": "elsewhere"}},
    }
    first, client = fleet.worker("first", profiles=before, env=env), fleet.client()
    tools = new_session(client)
    tools.sh("mkdir project; cd project; export COLOUR=red; echo text > file")
    call, hooked = waiting(tools, timeout=2), waiting(tools, "read_file", {"path": "file"})
    denied = waiting(tools)
    script = f"{MARK['command']} >/dev/null; echo $COLOUR".encode()
    executed = threads.submit(tools.session.exec, ["bash"], stdin=script)
    exec_request = eventually(
        lambda: [it for it in client.approvals() if "stdin_bytes" in it.arguments], "exec"
    )
    changed = {name: waiting(new_session(client, profile=name)) for name in list(before)[1:]}
    expires = requests_of(call)[0].expires.timestamp()
    assert expires - time.time() == pytest.approx(WEEK, abs=120)

    first.process.kill()
    fleet.redis.stop()
    fleet.redis.start()
    eventually(lambda: is_unfinished(call) and not fleet.keys("lease:*"), "the lease to lapse")
    assert len(client.approvals()) == 8
    assert client.answer(call.id, "once", approver="on call")
    assert client.answer(denied.id, "deny")
    result = denied.result(TIMEOUT)
    assert (result.error.code, result.value["status"]) == ("approval_denied", "blocked")
    assert "It makes a temporary file." in result.text
    second = fleet.worker("second", profiles=before, env=env)
    result = call.result(TIMEOUT)
    assert (result.value["output"], result.worker, marks(tools)) == ("project red", "second", 1)
    kinds = [it.type for it in call.events() if it.type != "output"]
    assert kinds == ["started", "approval_requested", "approval_answered", "finished"]
    entries = [(it["phase"], it["decision"], it["approver"]) for it in audit(fleet, "--call", call.id)]
    assert entries == [("start", "ask", None), ("end", "approve", "on call")]

    assert second.stop() == 0  # well within the grace period, though six calls are waiting
    fleet.worker("third", profiles=after, env=env)
    assert "text" in approved(client, hooked).value["content"]
    client.answer(exec_request[0].id, "once")
    assert (executed.result(TIMEOUT).stdout, marks(tools)) == (b"red\n", 2)
    relaxed = changed.pop("relaxed")
    client.answer(relaxed.id, "deny")
    assert outcome_of(relaxed) == ("denied", "approval_denied")
    codes = {name: approved(client, it).error.code for name, it in changed.items()}
    assert codes == {"denying": "blocked", "asking": "tool_unavailable", "moved": "tool_unavailable"}


def test_a_programs_request_stays_open_while_the_program_changes_workers(fleet, short_leases):
    plugins = [
        str(ROOT / "tests/support/toolbox.py")
    ]  # a plugin's tool needs approval, and runs in the worker
    profiles = {"default": {"approvals": PATIENT, "code_execution": {"timeout": 4}, "plugins": plugins}}
    first, client = fleet.worker("first", profiles=profiles), fleet.client()
    command, plugin = f"print(terminal({MARK['command']!r}))", "print(tool_call('version'))"
    sessions = [new_session(client) for _ in range(4)]
    early, denied, in_worker, late = calls = [
        waiting(tools, "execute_code", {"code": code})
        for tools, code in zip(sessions, (command, command, plugin, command), strict=True)
    ]
    (request,) = requests_of(late)
    top_level = waiting(sessions[0], "version", {})
    first.process.kill()
    first.process.wait()
    for call, choice in ((early, "once"), (denied, "deny"), (in_worker, "once")):
        assert client.answer(f"{call.id}.1", choice, approver="on call")
    second = fleet.worker("second", profiles=profiles)
    for call in calls[:3]:
        call.result(TIMEOUT)
    assert approved(client, top_level).value == 1
    fleet.worker("third", profiles=profiles)
    assert second.stop() == 0
    assert client.approvals() == [request]
    client.answer(request.id, "once", approver="on call")
    results = [it.result(TIMEOUT) for it in calls]
    assert [(it.status, it.calls[0].decision, it.calls[0].status) for it in results] == [
        ("ok", "approve", "ok"),
        ("ok", "deny", "denied"),
        ("ok", "approve", "ok"),
        ("ok", "approve", "ok"),
    ]
    assert (list(map(marks, sessions)), results[-1].worker) == ([1, 0, 0, 1], "third")
    assert [sum(it.type == "approval_requested" for it in call.events()) for call in calls] == [1] * 4
    entries = [it for it in audit(fleet, "--call", late.id) if it["id"] == request.id]
    assert [(it["phase"], it["approver"]) for it in entries] == [("start", None), ("end", "on call")]


def test_it_holds_no_thread_and_one_grant_releases_many(fleet):
    worker, client = fleet.worker(profiles={"default": {"approvals": PATIENT}}), fleet.client()
    tools = new_session(client)
    calls = [waiting(tools, arguments=MARK)]
    threads = psutil.Process(worker.process.pid).num_threads()
    calls += [waiting(tools, arguments=MARK) for _ in range(24)]
    assert psutil.Process(worker.process.pid).num_threads() < threads + 10
    calls.pop().cancel()
    client.answer(calls[0].id, "session")
    assert ({outcome_of(it) for it in calls}, marks(tools)) == ({("ok", None)}, 24)


def test_it_keeps_its_environment_past_the_lifetime_and_the_maximum_age_unless_that_is_used(fleet):
    terminal = {"lifetime_seconds": 2, "max_age_seconds": 4}
    fleet.worker(profiles={"default": {"approvals": PATIENT, "terminal": terminal}})
    fleet.beat(sweep_interval=0.2)
    client, calls = fleet.client(), {}
    kept, used, cancelled = (new_session(client) for _ in range(3))
    for tools in (kept, used, cancelled):
        tools.sh("mkdir project; cd project; export COLOUR=red")
        calls[tools] = waiting(tools)
    calls[cancelled].cancel()
    eventually(lambda: used.terminal(command="true").notices, "the used environment to reach its maximum age")
    eventually(lambda: cancelled.session.id not in str(fleet.environments()), "an environment to expire")
    assert approved(client, calls[kept]).value["output"] == "project red"
    assert approved(client, calls[used]).value["output"] == "project red"  # they came back unchanged


def test_in_a_new_environment_it_does_what_was_approved_or_nothing(fleet):
    approvals = PATIENT | {"tools": {"write_file": "ask"}}
    fleet.worker(profiles={"default": {"approvals": approvals}})
    client = fleet.client()
    fresh, moved, exported, aliased, writing, moved_on, emptied = (new_session(client) for _ in range(7))
    given = new_session(client, env={"COLOUR": "blue"})
    for tools in (moved, exported, aliased, writing, moved_on, given):
        tools.sh("mkdir project; cd project")
    for tools in (exported, writing):
        tools.sh("export COLOUR=red")
    aliased.sh("mktemp() { true; }")
    workspace = emptied.sh("touch file; pwd")
    calls = {it: waiting(it) for it in (fresh, moved, exported, aliased, moved_on, emptied, given)}
    calls[writing] = waiting(writing, "write_file", {"path": "new", "content": "written"})
    end_guests(fleet.folder.glob("*/guests/*/*/pid"))
    eventually(lambda: not fleet.environments(), "the environments to end")
    Path(workspace, "file").unlink()
    moved_on.sh("true")
    results = {tools: approved(client, call) for tools, call in calls.items()}
    assert (results[fresh].status, marks(fresh)) == ("ok", 1)
    assert [results[it].value["output"] for it in (moved, given)] == ["project ", "project blue"]
    assert any("because the call was approved there" in it for it in results[moved].notices)
    assert (results[writing].status, writing.sh("cat ../project/new")) == ("ok", "written")
    for tools, difference in [
        (exported, "the same variables"),
        (aliased, "the same variables"),
        (moved_on, "is not in /"),
        (emptied, "the same files"),
    ]:
        error = results[tools].error
        assert (error.code, error.details["started"]) == ("tool_unavailable", False)
        assert difference in error.message
        assert tools.sh("find . -name marks") == ""
