"""Workers that are killed, frozen or cut off."""

import signal
import time
from contextlib import closing, suppress

import pytest

from support.proxy import Proxy
from support.sessions import APPEND, Tools, keep_busy, outcome_of, profile, run_until
from support.sites import on
from support.waiting import TIMEOUT, eventually


def leases(fleet):
    return {lease.partition(".")[0] for lease in fleet.redis.admin.zrange("hermes:leases", 0, -1)}


def stored_status(fleet, call):
    """Read the status directly. Unlike a client's poll, this does not reap dead workers."""
    return fleet.redis.admin.hget(f"hermes:call:{call.id}", "status")


@on("local", "docker", "ssh")
def test_a_killed_workers_calls_are_lost_or_moved_with_nobody_waiting(site_fleet, sleeper):
    fleet, two_at_a_time = site_fleet, {"default": {"limits": {"session": {"concurrent_calls": 2}}}}
    doomed = fleet.worker("doomed", profiles=two_at_a_time)
    session = fleet.client().session("s")
    Tools(session).sh("echo first > runs")
    running = keep_busy(session, f"setsid {sleeper} & {sleeper}")
    fleet.worker("successor", profiles=two_at_a_time)
    doomed.process.send_signal(signal.SIGSTOP)
    sent, waiting = session.submit("terminal", APPEND), session.submit("terminal", APPEND)
    doomed.process.kill()
    killed_at = time.time()
    eventually(lambda: all(stored_status(fleet, it) for it in (running, sent, waiting)), "their ends")
    assert (outcome_of(running), sleeper.count()) == (("lost", "worker_lost"), 0)
    assert list(running.events())[-1].time.timestamp() - killed_at < 10
    assert {(it.result().status, it.result().worker) for it in (sent, waiting)} == {("ok", "successor")}
    assert Tools(session).sh("cat runs").split() == ["first", "x", "x"]


@pytest.mark.usefixtures("short_leases")
def test_beat_alone_finds_a_dead_worker_and_its_guest_ends_itself(fleet, sleeper):
    fleet.beat()
    worker = fleet.worker(profiles=profile(lifetime_seconds=1))
    call = keep_busy(fleet.client().session("s"), sleeper)
    worker.process.kill()
    assert eventually(lambda: stored_status(fleet, call)) == "lost"
    eventually(lambda: not fleet.site.environments(fleet), "the guest to end")
    assert sleeper.count() == 0


@pytest.mark.usefixtures("short_leases")
def test_a_waiter_alone_finds_a_dead_worker(fleet, sleeper):
    worker = fleet.worker()
    call = keep_busy(fleet.client().session("s"), sleeper)
    worker.process.kill()
    assert outcome_of(call) == ("lost", "worker_lost")


def test_a_client_that_polls_only_now_and_then_finds_a_dead_worker_too(fleet, sleeper):
    worker, redis = fleet.worker(), fleet.redis.admin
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


@pytest.fixture(params=["frozen", "cut off"])
def absence(request, fleet, short_leases):
    """Start a worker named `absent`, and return two functions that make it go away and come back."""
    with closing(Proxy(fleet.redis)) as proxy:
        send = fleet.worker("absent", url=proxy.url).process.send_signal
        if request.param == "frozen":
            yield lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT)
        else:
            yield proxy.cut, proxy.mend


def test_a_reaped_worker_that_comes_back_cannot_disturb_its_successor(fleet, absence, sleeper):
    (go, come_back), client = absence, fleet.client()
    moved, left = Tools(client.session("moved")), Tools(client.session("left"))
    moved.sh("export A=1")
    process = moved.start("sleep 300")
    calls = [
        keep_busy(moved.session, sleeper),
        keep_busy(left.session, sleeper),
        run_until(left.session, fleet.folder / "go", f"touch {fleet.folder}/done"),
    ]
    go()
    (fleet.folder / "go").touch()
    fleet.worker("successor")
    assert [outcome_of(call) for call in calls] == [("lost", "worker_lost")] * 3
    assert (moved.sh("echo $A"), (fleet.folder / "done").exists()) == ("1", True)
    successors_call = run_until(moved.session, fleet.folder / "back")
    come_back()
    eventually(lambda: leases(fleet) == {"absent", "successor"}, "it to join again")
    eventually(lambda: not sleeper.count(), "it to stop its commands")
    (fleet.folder / "back").touch()
    result = successors_call.result(TIMEOUT)
    assert (result.status, result.worker, result.notices) == ("ok", "successor", [])
    assert moved.process(action="poll", session_id=process).value["status"] == "running"
    assert fleet.workers[1].stop() == 0
    assert moved.terminal(command="true").worker == "absent"
    assert [outcome_of(client.get_call(call.id)) for call in calls] == [("lost", "worker_lost")] * 3
    assert [[event.type for event in call.events()].count("finished") for call in calls] == [1] * 3
