"""Who finds a dead worker, and what becomes of its queue. `tests/recovery` follows its running calls."""

import signal
import time
from contextlib import suppress

import pytest

from support.sessions import APPEND, Tools, keep_busy, outcome_of, profile, run_until
from support.waiting import eventually


def stored_status(fleet, call):
    """Read the status directly. Unlike a client's poll, this does not reap dead workers."""
    return fleet.redis.admin.hget(f"hermes:call:{call.id}", "status")


def test_a_killed_workers_calls_are_moved_with_nobody_waiting(fleet):
    two_at_a_time = {"default": {"limits": {"session": {"concurrent_calls": 2}}}}
    doomed = fleet.worker("doomed", profiles=two_at_a_time)
    session = fleet.client().session("s")
    Tools(session).sh("echo first > runs")
    running = run_until(session, fleet.folder / "go")
    fleet.worker("successor", profiles=two_at_a_time)
    doomed.process.send_signal(signal.SIGSTOP)
    sent, waiting = session.submit("terminal", APPEND), session.submit("terminal", APPEND)
    doomed.process.kill()
    killed_at = time.time()
    (fleet.folder / "go").touch()
    eventually(lambda: all(stored_status(fleet, it) for it in (running, sent, waiting)), "their ends")
    assert list(running.events())[-1].time.timestamp() - killed_at < 10
    results = [it.result() for it in (running, sent, waiting)]
    assert {(it.status, it.worker) for it in results} == {("ok", "successor")}
    assert Tools(session).sh("cat runs").split() == ["first", "x", "x"]


@pytest.mark.usefixtures("short_leases")
def test_beat_alone_finds_a_dead_worker_and_its_guest_ends_itself(fleet, sleeper):
    fleet.beat()
    worker = fleet.worker(profiles=profile(lifetime_seconds=1, reattach_seconds=0.5))
    call = keep_busy(fleet.client().session("s"), sleeper)
    worker.process.kill()
    assert eventually(lambda: stored_status(fleet, call)) == "lost"
    eventually(lambda: not fleet.site.environments(fleet), "the guest to end")
    assert sleeper.count() == 0


@pytest.mark.usefixtures("short_leases")
def test_a_waiter_alone_finds_a_dead_worker(fleet, sleeper):
    worker = fleet.worker(profiles=profile(reattach_seconds=0.5))
    call = keep_busy(fleet.client().session("s"), sleeper)
    worker.process.kill()
    assert outcome_of(call) == ("lost", "worker_lost")


def test_a_client_that_polls_only_now_and_then_finds_a_dead_worker_too(fleet, sleeper):
    worker, redis = fleet.worker(profiles=profile(reattach_seconds=0)), fleet.redis.admin
    call = keep_busy(fleet.client().session("s"), sleeper)
    worker.process.kill()
    worker.process.wait()
    (lease,) = redis.zrange("hermes:leases", 0, -1)

    def poll_a_minute_later():
        redis.zincrby("hermes:leases", -60_000, lease)
        for name in ("last", "since"):
            redis.hincrby("hermes:pulse", name, -60_000)
        with suppress(TimeoutError):
            return call.result(0).status

    assert [poll_a_minute_later() for _ in range(3)] == [None, None, "lost"]
