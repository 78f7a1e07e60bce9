"""A Redis that restarts, freezes, is wiped or is full."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import pytest

from hermes_tasks import BrokerUnavailableError, UnknownCallError
from support.proxy import Proxy
from support.sessions import APPEND, ONE_AT_A_TIME, Tools, keep_busy, outcome_of, run_until
from support.waiting import TIMEOUT, eventually

OUTAGE_SECONDS = 8
"""Longer than the shortened lease, reply timeout and guest silence timeout of the test below."""


@pytest.mark.xdist_group("outage")
@pytest.mark.usefixtures("short_leases")
def test_everything_outlasts_an_outage_of_several_leases(fleet, timings):
    timings(guest_silence_timeout=5, reply_timeout=2.5)
    for worker in [fleet.start_worker(profiles=ONE_AT_A_TIME) for _ in range(2)]:
        worker.ready()
    fleet.beat()
    client, folder = fleet.client(), fleet.folder
    ends_during = run_until(client.session("a"), folder / "away", f"echo out; touch {folder}/ended")
    runs_through = run_until(client.session("b"), folder / "back", "echo out", idempotency_key="k")
    queued = client.session("b").submit("terminal", APPEND)
    leases = fleet.redis.admin.zrange("hermes:leases", 0, -1)
    with ThreadPoolExecutor() as threads:
        results = threads.map(lambda call: call.result(90), [ends_during, runs_through, queued])
        fleet.redis.stop()
        (folder / "away").touch()
        time.sleep(OUTAGE_SECONDS)
        assert (folder / "ended").exists()
        fleet.redis.start()
        eventually(
            lambda: int(fleet.redis.admin.hget("hermes:pulse", "last") or 0) > time.time() * 1000 - 999
        )
        (folder / "back").touch()
        outputs = [(it.status, it.value["output"]) for it in results]
    assert outputs == [("ok", "in\nout"), ("ok", "in\nout"), ("ok", "")]
    assert set(fleet.redis.admin.zrange("hermes:leases", 0, -1)) == set(leases)
    assert (
        run_until(client.session("b"), folder / "back", "echo out", idempotency_key="k").id == runs_through.id
    )
    assert Tools(client.session("b")).sh("cat runs") == "x"


@pytest.mark.usefixtures("short_leases")
def test_a_call_that_reaches_a_frozen_redis_too_late_never_runs_and_no_worker_is_reaped(fleet, timings):
    timings(reply_timeout=2, submit_timeout=4)
    fleet.worker()
    session = fleet.client().session("s")
    running = run_until(session, fleet.folder / "go")
    fleet.redis.process.send_signal(signal.SIGSTOP)
    with pytest.raises(BrokerUnavailableError, match="never will be") as raised:
        session.submit("terminal", APPEND)
    fleet.redis.process.send_signal(signal.SIGCONT)
    assert Tools(session).sh("ls") == ""
    with pytest.raises(UnknownCallError):
        fleet.client().get_call(re.search(r"call (\S+)", str(raised.value))[1])
    (fleet.folder / "go").touch()
    assert outcome_of(running) == ("ok", None)


@pytest.mark.parametrize("meanwhile", ["nothing", "wipe"])
def test_a_call_whose_sender_got_no_reply_runs_once(fleet, meanwhile):
    fleet.worker()
    ledger = fleet.folder / "ledger"
    with closing(Proxy(fleet.redis)) as proxy, ThreadPoolExecutor() as threads:
        session = fleet.client(proxy.url).session("s")
        session.submit("terminal", {"command": "true"})
        proxy.passes_replies = False
        call = threads.submit(session.submit, "terminal", {"command": f"echo x >> {ledger}"})
        eventually(ledger.exists)
        if meanwhile == "wipe":
            fleet.redis.admin.flushall()
        proxy.mend()
        proxy.reset_connections()
        assert outcome_of(call.result()) == (
            ("lost", "broker_reset") if meanwhile == "wipe" else ("ok", None)
        )
        assert Tools(session).sh(f"cat {ledger}") == "x"


def test_a_caller_who_leaves_in_an_outage_gets_the_id_or_a_cancel(fleet, sleeper, monkeypatch):
    fleet.worker()
    session = fleet.client().session("s")

    def call_while_redis_stops():
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: eventually(sleeper.count) and fleet.redis.stop())
            session.call("terminal", {"command": str(sleeper)})

    with monkeypatch.context() as patch:
        patch.setattr("hermes_tasks.common.timings.TIMINGS.outage_timeout", 0)
        with pytest.raises(BrokerUnavailableError, match="may still run") as raised:
            call_while_redis_stops()
    fleet.redis.start()
    assert fleet.client().get_call(re.search(r"call (\S+)", str(raised.value))[1]).cancel()
    eventually(lambda: not sleeper.count())

    monkeypatch.setattr(
        "hermes_tasks.client.polling.EventPoller.tolerate_outage", Mock(side_effect=KeyboardInterrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        call_while_redis_stops()
    fleet.redis.start()
    eventually(lambda: not sleeper.count(), "the cancel to get through")


@pytest.mark.usefixtures("short_leases")
def test_a_restart_from_a_snapshot_does_not_run_a_call_again(start_fleet):
    fleet = start_fleet(options=["--appendonly", "no"])
    fleet.worker(profiles=ONE_AT_A_TIME)
    session = fleet.client().session("s")
    first, second = run_until(session, fleet.folder / "go"), session.submit("terminal", APPEND)
    fleet.redis.admin.save()
    (fleet.folder / "go").touch()
    assert outcome_of(second) == ("ok", None)
    fleet.redis.stop()
    fleet.redis.start()
    again = [fleet.client().get_call(call.id) for call in (first, second)]
    assert [outcome_of(call) for call in again] == [("lost", "broker_reset")] * 2
    assert Tools(session).sh("cat runs") == "x"


@pytest.mark.usefixtures("short_leases")
def test_a_wipe_ends_every_wait_and_command_and_the_fleet_heals(fleet, sleeper):
    fleet.worker(profiles=ONE_AT_A_TIME)
    session = fleet.client().session("s", toolsets=["terminal"])
    before = session.submit("terminal", APPEND, idempotency_key="k")
    calls = [keep_busy(session, sleeper), session.submit("terminal", APPEND)]
    fleet.redis.admin.flushall()
    assert [outcome_of(call) for call in calls] == [("lost", "broker_reset")] * 2
    eventually(lambda: not sleeper.count(), "the command to die")
    result = Tools(session).terminal(command="cat runs")
    assert (result.value["output"], "the broker had lost it" in result.notices[0]) == ("x", True)
    assert session.call("read_file", {"path": "f"}).error.code == "unknown_tool"
    assert session.submit("terminal", APPEND, idempotency_key="k").id != before.id


def test_a_full_redis_refuses_new_calls_and_finishes_the_accepted_ones(fleet, sleeper):
    worker = fleet.worker(profiles={"default": {"limits": {"concurrent_calls": 2}}})
    client, redis = fleet.client(), fleet.redis.admin
    session, new = client.session("s"), client.session("new")
    running, cancelled = run_until(session, fleet.folder / "go", "echo out"), keep_busy(session, sleeper)
    queued = new.submit("terminal", APPEND, idempotency_key="k")
    without_events = new.submit("terminal", {"command": "echo only in the result"})
    leases = redis.zrange("hermes:leases", 0, -1)
    redis.config_set("maxmemory", 1)
    for new_work in (lambda: new.submit("terminal", APPEND), lambda: client.session("newer")):
        with pytest.raises(BrokerUnavailableError, match="is full"):
            new_work()
    assert client.session("new").submit("terminal", APPEND, idempotency_key="k").id == queued.id
    redis.client_kill_filter(user="hermes")  # Celery writes when it connects
    (fleet.folder / "go").touch()
    result = running.result(TIMEOUT)
    assert (result.value["output"], "live events were lost" in result.notices[0]) == ("in\nout", True)
    cancelled.cancel()
    assert [outcome_of(cancelled), outcome_of(queued)] == [("cancelled", "cancelled"), ("ok", None)]
    without_events.result(TIMEOUT)
    client.session("s").close()
    assert len(fleet.site.environments(fleet)) == 1
    # kombu shows a traceback if it renews its bindings meanwhile, and tries again.
    assert all("will retry" in it for it in re.findall(r"(?m)^(\d.*)\nTraceback", worker.log))
    redis.config_set("maxmemory", 0)
    assert (Tools(new).sh("cat runs"), redis.zrange("hermes:leases", 0, -1)) == ("x", leases)
    logs = fleet.command("logs", without_events.id)
    assert (logs.stdout, "live events were lost" in logs.stderr) == ("only in the result\n", True)


def test_a_user_that_may_not_ask_for_info_is_told_so(fleet):
    fleet.redis.admin.execute_command("ACL", "SETUSER", "hermes", "-info")
    with pytest.raises(BrokerUnavailableError, match="must be allowed the command INFO"):
        fleet.client().session("s")
