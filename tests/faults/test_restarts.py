"""Workers that are stopped and started again."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sessions import APPEND, Tools, keep_busy, outcome_of, profile, run_until
from support.waiting import TIMEOUT, eventually


def begin_stopping(fleet, worker):
    before = fleet.redis.admin.hlen("hermes:serving:default")
    worker.process.terminate()
    eventually(lambda: fleet.redis.admin.hlen("hermes:serving:default") < before, "it to stop serving")


@pytest.mark.usefixtures("short_leases")
def test_a_restarted_worker_attaches_to_the_same_guest(fleet, sleeper):
    worker = fleet.worker(profiles=profile())
    tools = Tools(fleet.client().session("s"))
    before = tools.terminal(command="mkdir d; cd d; export A=1")
    process = tools.start(f"echo logged; {sleeper}")
    for signum in (signal.SIGTERM, signal.SIGKILL):
        worker.process.send_signal(signum)
        worker.process.wait(TIMEOUT)
        worker = fleet.worker(profiles=profile())
        after = tools.terminal(command="echo $A ${PWD##*/}")
        assert (after.value["output"], after.notices, after.worker) == ("1 d", [], before.worker)
        polled = tools.process(action="poll", session_id=process).value
        assert (polled["status"], polled["output_preview"], sleeper.count()) == ("running", "logged\n", 1)


@pytest.mark.parametrize("end", ["grace period", "second signal"])
def test_a_stopping_worker_finishes_calls_and_obeys_cancels_until_its_end(fleet, sleeper, end):
    if end == "grace period":  # a recoverable call would be left for a successor
        worker = fleet.worker(pool={"grace_seconds": 5}, profiles=profile(reattach_seconds=0))
    else:
        worker = fleet.worker()
    session = fleet.client().session("s")
    short = run_until(session, fleet.folder / "go")
    cancelled, long = keep_busy(session, sleeper), keep_busy(session, sleeper)
    begin_stopping(fleet, worker)
    (fleet.folder / "go").touch()
    cancelled.cancel()
    assert outcome_of(short) == ("ok", None)
    assert cancelled.result(TIMEOUT).error.details["reason"] == "requested"
    if end == "second signal":
        worker.process.terminate()
    assert worker.process.wait(TIMEOUT) == 0
    assert (long.result(TIMEOUT).error.details["reason"], sleeper.count()) == ("shutdown", 0)
    assert fleet.keys("lease*") == []


def test_a_stopping_worker_keeps_a_session_only_while_it_runs_a_call_that_cannot_move(fleet):
    old = fleet.worker("old", profiles=profile(reattach_seconds=0))
    client = fleet.client()
    idle, busy = client.session("idle"), client.session("busy")
    Tools(idle).sh("export A=1")
    running = run_until(busy, fleet.folder / "go", "export B=2")
    begin_stopping(fleet, old)
    moved, waiting = (session.submit("terminal", {"command": "echo $A$B"}) for session in (idle, busy))
    fleet.worker("new", profiles=profile(reattach_seconds=0))
    result = moved.result(TIMEOUT)
    assert (result.worker, result.value["output"], result.notices) == ("new", "1", [])
    queued = fleet.redis.admin.zcard("hermes:queued")
    busy.delegate("child").close()  # does not wait for the handover
    assert fleet.redis.admin.zcard("hermes:queued") == queued + 1
    (fleet.folder / "go").touch()
    assert (running.result(TIMEOUT).status, running.result().worker) == ("ok", "old")
    assert (waiting.result(TIMEOUT).value["output"], waiting.result().worker) == ("2", "new")
    assert old.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("others", [0, 1], ids=["the only worker", "the only one at its place"])
def test_calls_wait_for_a_stopping_workers_successor_however_long_it_takes(fleet, others):
    old, redis = fleet.worker("old"), fleet.redis.admin
    client = fleet.client()
    idle = client.session("idle")
    Tools(idle).sh("echo first > runs")
    run_until(client.session("busy"), fleet.folder / "go")
    for _ in range(others):
        fleet.worker(state="elsewhere")
    begin_stopping(fleet, old)
    call = idle.submit("terminal", APPEND)
    for name in ("created", "parked"):  # as if it had waited for a minute
        redis.hincrby(f"hermes:call:{call.id}", name, -60_000)
    redis.hset("hermes:pulse", "since", 0)
    with pytest.raises(TimeoutError):
        call.result(0)
    (fleet.folder / "go").touch()
    assert old.process.wait(TIMEOUT) == 0
    fleet.worker("new")
    assert (outcome_of(call), Tools(idle).sh("cat runs")) == (("ok", None), "first\nx")


def test_no_call_fails_in_a_rolling_restart_under_load(fleet):
    workers = [fleet.start_worker(name) for name in "ab"]
    workers = [worker.ready() for worker in workers]
    client, done = fleet.client(), threading.Event()

    def converse(number):
        """Make calls that each depend on the shell state of the call before, whichever worker ran it."""
        tools = Tools(client.session(str(number)))
        for count in itertools.count(1):
            result = tools.terminal(command="sleep .2; export N=$((N + 1)); echo $N")
            assert (result.status, result.value["output"], result.notices) == ("ok", str(count), [])
            seen.add(result.worker)
            if done.is_set():
                return

    seen = set()
    with ThreadPoolExecutor(8) as threads:
        conversations = threads.map(converse, range(8))
        try:
            eventually(lambda: len(seen) == 2, "both to have calls")
            for worker, name in zip(workers, "cd", strict=True):
                successor = fleet.start_worker(name)
                assert worker.stop() == 0
                successor.ready()
            eventually(lambda: "c" in seen, "a successor to have calls")
        finally:
            done.set()
        list(conversations)
