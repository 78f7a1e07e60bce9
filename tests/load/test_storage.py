"""What calls cost in Redis's memory, and the budgets that bound it."""

import argparse
import json
import os
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from mcp.types import CallToolRequestParams

from hermes_tasks import HermesTasksError, TransferError
from hermes_tasks.cli.exits import FAILED, exit_code
from hermes_tasks.gateways.mcp.results import tool_result
from hermes_tasks.model.result import DROPPED_NOTICE
from support.machine import open_folder
from support.services import Fleet
from support.sessions import APPEND, Tools, keep_busy, outcome_of, run_until
from support.storage import age_ledgers, build_log, bytes_of, charged, noise
from support.waiting import TIMEOUT, eventually, output_until

MIB = 2**20
NOISY = {"command": "head -c 300000 /dev/urandom | base64"}
"""This command stores about 400 KB in Redis."""
SMALL = {"limits": {"session": {"stored_megabytes": 1}}}
PROFILES = {
    "default": {},
    "small": SMALL,
    "serial": {"limits": {"session": {"stored_megabytes": 1, "concurrent_calls": 1}}},
    "shared": {"limits": {"stored_megabytes": 2}},
    "asking": SMALL | {"approvals": {"tools": {"write_file": "ask"}}},
    "proposing": SMALL | {"approvals": {"tools": {"write_file": "propose"}}},
    "arguments": {"limits": {"session": {"argument_megabytes": 1, "concurrent_calls": 1}}},
}


@pytest.fixture(scope="module")
def stored():
    with open_folder() as folder, closing(Fleet(folder, options=["--appendonly", "no"])) as fleet:
        fleet.worker(profiles=PROFILES)
        yield fleet


@pytest.fixture
def open_session(stored):
    """Yield a function that opens sessions. Afterwards, check that deleting them removes their charges."""
    client, opened = stored.client(), []

    def open_session(profile="default", **options):
        opened.append(client.session(uuid.uuid4().hex, profile=profile, **options))
        return opened[-1]

    yield open_session
    for session in opened:
        session.delete()
    age_ledgers(stored, 121)  # some charges outlast the deletion briefly
    eventually(lambda: not any(charged(stored, it) for it in PROFILES), "the charges to go")
    assert stored.keys("results:*", "stored:*", "expiring") == []


def output_of(events):
    return "".join(it.text for it in events if it.type == "output")


def read_with_new_client(fleet, call):
    return fleet.client().get_call(call.id).result(TIMEOUT)


def is_refused(result, limit="limits.session.stored_megabytes"):
    return result.error is not None and (result.error.code, result.error.details.get("limit")) == (
        "overloaded",
        limit,
    )


SLOWLY = "import time\nfor line in open('f'): print(line, end='', flush=True); time.sleep(.002)"
SLOW_ZEROS = "for _ in {1..30}; do head -c 10000 /dev/zero; sleep .03; done"
"""Its live output stays in a stream, and about fills the stream's first node."""


@pytest.mark.parametrize(
    ("content", "tool", "arguments", "count", "max_bytes"),
    [
        (Path(argparse.__file__).read_text, "read_file", {"path": "f", "limit": 500}, 40, 22_000 / 3),
        (build_log, "terminal", {"command": "cat f"}, 10, 110_000 / 9),
        (build_log, "execute_code", {"code": SLOWLY}, 1, 110_000 / 6),
        (noise, "terminal", {"command": "cat f"}, 10, 44_000),
        (str, "terminal", {"command": "head -c 1100000 /dev/zero"}, 2, 40_000),
        (str, "terminal", {"command": SLOW_ZEROS}, 1, 40_000),
    ],
    ids=["source", "build", "slow-build", "noise", "zeros", "slow-zeros"],
)
def test_what_a_call_costs_and_that_it_is_charged_about_that(
    stored, open_session, content, tool, arguments, count, max_bytes
):
    session = open_session()
    Tools(session).write_file(path="f", content=content())

    def measure():
        held = sum(bytes_of(stored, it) for it in ("call:*", "results:*"))
        return held, bytes_of(stored, "audit:*"), charged(stored, "default")

    before = measure()
    assert {session.call(tool, arguments).status for _ in range(count)} == {"ok"}
    held, audit, charge = (now - then for now, then in zip(measure(), before, strict=True))
    assert (held + audit) / count < max_bytes
    assert 0.7 < charge / held < 1.4


def test_live_output_is_limited_by_its_size_as_stored(open_session):
    command = r"head -c 1000000 /dev/zero | tr '\0' '\377'"
    events = list(open_session().submit("terminal", {"command": command}).events(timeout=TIMEOUT))
    assert MIB - 3 < len(output_of(events).encode()) <= MIB
    assert [it.type for it in events[-2:]] == ["progress", "finished"]


@pytest.mark.parametrize("lines", [5000, 100_000])
def test_every_reader_gets_the_same_events_whenever_it_reads(open_session, lines):
    session = open_session()
    code = f"""import os, sys, time
for n in range(3):
    print('out', n, flush=True); read_file('none'); print('err', n, file=sys.stderr, flush=True)
print('waiting', flush=True)
while not os.path.exists('go'): time.sleep(.02)
print(*range({lines}), sep='\\n')"""
    call = session.submit("execute_code", {"code": code})
    output_until(call, "waiting")
    slow = call.events(timeout=TIMEOUT)
    early = [next(slow) for _ in range(4)]
    Tools(session).sh("touch go")
    call.result(TIMEOUT)
    late = list(call.events())
    assert [*early, *slow] == late
    assert all(list(call.events(it.cursor)) == late[n + 1 :] for n, it in enumerate(late))
    printed = output_of(it for it in late if getattr(it, "stream", "") == "stdout")
    assert printed == "out 0\nout 1\nout 2\nwaiting\n" + "".join(f"{n}\n" for n in range(lines))


def test_past_its_budget_a_session_loses_its_oldest_output_and_nothing_else(stored, open_session):
    session, neighbour = open_session("small"), open_session("small")
    theirs = neighbour.submit("terminal", NOISY)
    command = {"command": f"echo x >> runs; {NOISY['command']}; exit 3"}
    oldest = session.submit("terminal", command, idempotency_key="k")
    failed = session.submit("execute_code", {"code": f"print({noise(9000)!r}); 1 / 0"})
    assert [outcome_of(it) for it in (theirs, oldest, failed)] == [("ok", None)] * 2 + [
        ("error", "tool_failed")
    ]
    child, calls = session.delegate("child"), []
    for _ in range(6):
        calls.append(child.submit("terminal", NOISY))
        assert outcome_of(calls[-1]) == ("ok", None)
    assert bytes_of(stored, f"call:{oldest.id}*") < 1500
    assert charged(stored, "small") < 2 * MIB

    again = session.submit("terminal", command, idempotency_key="k")
    result = again.result(TIMEOUT)
    assert (again.id, result.status, result.notices) == (oldest.id, "ok", [DROPPED_NOTICE])
    assert result.value == {"output_dropped": True, "message": DROPPED_NOTICE, "exit_code": 3}
    assert [(it.type, it.result) for it in oldest.events()] == [("finished", result)]
    assert result.worker == calls[-1].result().worker
    logs = stored.command("logs", oldest.id)
    assert (logs.stdout, DROPPED_NOTICE in logs.stderr, "exit code 3" in logs.stderr) == ("", True, True)
    rows = json.loads(stored.command("calls", "--json").stdout)
    assert [it["status"] for it in rows if it["id"] == oldest.id] == ["ok"]
    assert exit_code(result, is_process=True) == 3
    assert exit_code(result, is_process=False) == FAILED
    for name in ("terminal", "mcp__server__tool"):
        answer = tool_result(CallToolRequestParams(name=name), result, [])
        assert (answer.is_error, answer.structured_content["output_dropped"]) == (False, True)
        assert DROPPED_NOTICE in answer.content[0].text
    assert Tools(session).sh("cat runs") == "x"
    result = read_with_new_client(stored, failed)
    assert (result.status, result.error.code, result.value["error"]) == (
        "error",
        "tool_failed",
        DROPPED_NOTICE,
    )
    assert all(len(read_with_new_client(stored, it).value["output"]) > 49_000 for it in (theirs, calls[-1]))


def test_info_and_an_upload_say_so_if_their_result_was_dropped(stored, open_session, tmp_path, monkeypatch):
    session, names = open_session("small"), [uuid.uuid4().hex for _ in range(30)]
    tools, call = Tools(session.delegate("child")), session._core.call
    Tools(session).sh(f"mkdir -p {'/'.join(names)}; cd $_")  # a tiny result is never dropped
    for name in names:
        os.mkfifo(tmp_path / name)
    (tmp_path / "f").write_text("arrived")

    async def read_late(*arguments, **options):
        await call(*arguments, **options)
        finished = stored.client().get_call(stored.redis.admin.lindex("hermes:recent", 0))
        assert {tools.terminal(**NOISY).status for _ in range(4)} == {"ok"}
        return finished.result(TIMEOUT)

    with monkeypatch.context() as patch:
        patch.setattr(session._core, "call", read_late)
        with pytest.raises(HermesTasksError, match="output was dropped"):
            session.info()
        with pytest.raises(TransferError, match=r"The files arrived.*output was dropped"):
            session.upload(tmp_path, "copy")
    assert Tools(session).sh("cat copy/f") == "arrived"


def test_unread_results_are_kept_and_hold_back_their_session(stored, open_session):
    session = open_session("serial")
    run_until(session, stored.folder / "start")
    calls = [session.submit("terminal", NOISY) for _ in range(6)]
    (stored.folder / "start").touch()
    eventually(lambda: charged(stored, "serial") > MIB and not stored.keys("lease:*:calls"))
    assert is_refused(session.call("terminal", APPEND, idempotency_key="k"))
    assert is_refused(session.call("terminal", {"command": "\ud800"}))
    assert stored.redis.admin.hget(f"hermes:call:{calls[-1].id}", "state") == "queued"
    assert Tools(open_session("serial")).sh("echo fine") == "fine"
    assert all(len(it.result(TIMEOUT).value["output"]) > 49_000 for it in calls)
    assert session.call("terminal", APPEND, idempotency_key="k").status == "ok"


def test_a_result_that_nobody_reads_may_be_dropped(stored, open_session):
    session = open_session("small")
    call = session.submit("terminal", {"command": "head -c 3000000 /dev/urandom | base64"})
    session.submit("terminal", NOISY)
    eventually(lambda: charged(stored, "small") > MIB and not stored.keys("lease:*:calls", "queued"))
    assert is_refused(session.call("terminal", APPEND))
    age_ledgers(stored, 301)
    assert session.call("terminal", APPEND).status == "ok"
    assert call.result().status == "ok"


def test_a_full_profile_drops_the_output_of_its_largest_session(stored, open_session):
    quiet, loud = open_session("shared"), open_session("shared")
    oldest = quiet.submit("terminal", NOISY)
    oldest.result(TIMEOUT)
    assert {loud.call("terminal", NOISY).status for _ in range(8)} == {"ok"}
    assert charged(stored, "shared") < 2.5 * MIB
    for _ in range(8):  # nobody reads these, so it is refused before long
        loud.submit("terminal", NOISY)
        eventually(lambda: not stored.keys("lease:*:calls", "queued"))
    assert is_refused(loud.call("terminal", APPEND), "limits.stored_megabytes")
    assert Tools(quiet).sh("echo fine") == "fine"
    assert len(read_with_new_client(stored, oldest).value["output"]) > 49_000


def test_the_number_of_small_calls_is_bounded_until_they_expire(stored, open_session):
    session = open_session("small")
    results = (session.call("terminal", {"command": "\ud800"}) for _ in range(2000))
    assert any(map(is_refused, results))
    assert MIB < charged(stored, "small") < 1.01 * MIB
    age_ledgers(stored, 3601)
    eventually(lambda: charged(stored, "small") == 0)
    assert session.call("terminal", APPEND).status == "ok"


def test_proposals_are_charged_and_those_past_the_ceiling_are_not_made(stored, open_session):
    session = open_session("proposing")
    code = """import os, time
write_file('f', 'x' * 10_000_000)
print('proposed', flush=True)
while not os.path.exists('go'): time.sleep(.02)"""
    calls = [session.submit("execute_code", {"code": code}) for _ in range(3)]
    for call in calls:
        output_until(call, "proposed")
    Tools(session).sh("touch go")
    results = [it.result(TIMEOUT) for it in calls]
    assert sorted((len(it.proposals), DROPPED_NOTICE in it.notices) for it in results) == [
        (0, True),
        (1, False),
        (1, False),
    ]
    assert bytes_of(stored, "proposal:*") <= charged(stored, "proposing") < 24 * MIB
    assert is_refused(session.call("terminal", APPEND))


def test_approval_requests_stop_at_the_ceiling(stored, open_session):
    session = open_session("asking", on_approval=lambda request: "deny")
    code = """for n in range(50):
    if 'limit' in write_file('f', '語' * 100_000)['error']: print(n); break"""
    result = session.call("execute_code", {"code": code})
    assert 10 < int(result.value["output"]) < 50
    assert bytes_of(stored, "call:*:events") < 20 * MIB


def test_a_gateway_tools_outcome_is_deleted_once_the_worker_has_it(stored, open_session):
    def fetch() -> str:
        return "x" * 1_000_000

    session = open_session("small", gateway_tools=[fetch])
    code = "print(sum(len(tool_call('fetch', {})) for _ in range(20)))"
    assert Tools(session).run(code) == "20000000\n"
    assert (stored.keys("errand:*"), charged(stored, "small") < 100_000) == ([], True)


def test_the_logs_of_background_commands_are_charged_and_dropped(stored, open_session):
    tools = Tools(open_session("small"))
    for _ in range(9):
        tools.process(action="wait", session_id=tools.start(NOISY["command"], notify_on_complete=True))
    eventually(lambda: len(stored.keys("session:*:process:*[0-9a-f]")) == 9)
    tools.sh("true")
    assert 0 < len(stored.keys("session:*:log")) < 8
    assert bytes_of(stored, "session:*:process:*") < 1.2 * charged(stored, "small") < 1.3 * MIB


def test_one_session_cannot_take_all_the_room_for_arguments(open_session, sleeper):
    session, large = open_session("arguments"), {"path": "f", "content": "x" * 600_000}
    keep_busy(session, sleeper)
    session.submit("write_file", large)
    assert is_refused(session.call("write_file", large), "limits.session.argument_megabytes")
    assert open_session("arguments").call("write_file", large).status == "ok"


@pytest.mark.usefixtures("short_leases")
def test_the_output_of_a_dead_workers_call_stays_charged_and_a_wipe_clears_all(fleet, sleeper):
    worker = fleet.worker(profiles={"default": {"terminal": {"reattach_seconds": 0.5}}})
    call = (
        fleet.client()
        .session("s")
        .submit("terminal", {"command": f"{NOISY['command']}; echo end.; {sleeper}"})
    )
    printed = output_until(call, "end.\n")
    assert 0.8 < charged(fleet, "default") / bytes_of(fleet, "call:*") < 1.3
    worker.process.kill()
    assert (outcome_of(call), output_of(call.events())) == (("lost", "worker_lost"), printed)
    assert 0.8 < charged(fleet, "default") / bytes_of(fleet, "call:*") < 1.3
    fleet.redis.admin.flushall()
    fleet.worker()
    assert fleet.client().session("s").call("terminal", APPEND).status == "ok"
    assert charged(fleet, "default") < 5000
