"""Failovers of a Redis that Sentinel manages."""

import signal

import pytest

from support.brokers import Replicated
from support.sessions import APPEND, ONE_AT_A_TIME, Tools, keep_busy, outcome_of, run_until
from support.waiting import TIMEOUT, eventually, output_until

LOST = ("lost", "broker_reset")


@pytest.mark.parametrize(
    ("signum", "sentinels"), [(signal.SIGKILL, 3), (signal.SIGSTOP, 1)], ids=["killed", "silent"]
)
def test_a_failover_to_a_replica_that_is_behind_repeats_nothing(start_fleet, sleeper, signum, sentinels):
    fleet = start_fleet(broker=Replicated, sentinels=sentinels)
    worker = fleet.worker(profiles=ONE_AT_A_TIME)
    client, folder = fleet.client(), fleet.folder
    a, b, c = (client.session(name) for name in "abc")
    runs_through = run_until(a, folder / "after", "export A=1")
    result_is_missed = run_until(b, folder / "before")
    claim_is_missed = b.submit("terminal", {"command": f"echo x | tee -a runs; {sleeper}"})
    fleet.redis.add_replica()
    fleet.redis.let_replica_fall_behind()
    (folder / "before").touch()
    output_until(claim_is_missed, "x")
    all_is_missed = keep_busy(c, sleeper)

    fleet.redis.master.process.send_signal(signum)
    fleet.redis.await_failover()
    if sentinels > 1:
        fleet.redis.sentinels[0].stop()
    assert [outcome_of(call) for call in (result_is_missed, claim_is_missed, all_is_missed)] == [LOST] * 3
    assert "Nothing was run" not in claim_is_missed.result().text
    eventually(lambda: not sleeper.count(), "the forgotten commands to die")
    (folder / "after").touch()
    assert outcome_of(runs_through) == ("ok", None)
    assert (Tools(a).sh("echo $A"), Tools(b).sh("cat runs"), Tools(c).sh("ls")) == ("1", "x", "")
    assert (worker.stop(), fleet.redis.password in worker.log) == (0, False)


def test_a_replica_that_attaches_costs_no_call(start_fleet):
    fleet = start_fleet(broker=Replicated)
    fleet.worker(profiles=ONE_AT_A_TIME)
    session = fleet.client().session("s")
    calls = [run_until(session, fleet.folder / "go"), session.submit("terminal", APPEND)]
    fleet.redis.add_replica()
    (fleet.folder / "go").touch()
    assert [call.result(TIMEOUT).status for call in calls] == ["ok", "ok"]


def test_a_planned_failover_costs_no_running_call(start_fleet):
    fleet = start_fleet(broker=Replicated)
    fleet.worker()
    session, old = fleet.client().session("s"), fleet.redis.master
    running = run_until(session, fleet.folder / "go")
    fleet.redis.add_replica()
    fleet.redis.sentinels[0].admin.sentinel_failover("hermes")
    fleet.redis.await_failover()
    newcomer = fleet.client().session("new").submit("terminal", APPEND)
    assert outcome_of(newcomer) == ("ok", None)
    eventually(lambda: old.admin.role()[0] == "slave", "the old master to step down")
    (fleet.folder / "go").touch()
    assert outcome_of(running) == ("ok", None)
