"""Workers' leases, reaping dead workers, and sending stuck calls again."""

import time

import pytest

from hermes_tasks.model.formats import FORMAT, NewerFormatError, OlderWorkersError
from hermes_tasks.store import diagnostics, fleet_status, workers
from support.waiting import eventually

scripts = pytest.mark.scripts


@scripts("join", "leave")
def test_a_worker_is_listed_from_when_it_joins_until_it_leaves(broker):
    assert workers.known_profiles(broker.store) is None
    worker = broker.worker()
    (row,) = fleet_status.status(broker.store)["workers"]
    assert (row["name"], row["alive"], row["profiles"], row["concurrency"]) == ("w", True, ["default"], 4)
    assert workers.live_queues(broker.store) == {"w": worker.queue}
    assert diagnostics.places_by_profile(broker.store) == {"default": {"w": "here"}}
    worker.leave()
    assert fleet_status.status(broker.store)["workers"] == []
    assert worker.heartbeat() is None


@scripts("heartbeat")
def test_a_heartbeat_renews_the_lease_and_lists_the_running_calls(broker, worker, session, timings):
    running, forgotten = worker.start(session), worker.start(session)
    broker.admin.delete(broker.key("call", forgotten))
    before = broker.admin.zscore(broker.key("leases"), worker.lease)
    timings(lease=1200)
    assert worker.heartbeat() == ({running: "", forgotten: "broker_reset"}, [], False)
    assert broker.admin.zscore(broker.key("leases"), worker.lease) >= before + 600_000


def test_reaping_loses_running_calls_and_sends_queued_ones_elsewhere(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 2})
    other = broker.worker("other", limits={"concurrent_calls": 2})
    running, queued, waiting = worker.start(session), broker.submit(session), broker.submit(session)
    worker.die()
    assert broker.queued_in(broker.shared_queue) == [running, queued, waiting]
    assert not broker.admin.exists(worker.queue)
    assert broker.outcome(running) == ("lost", "worker_lost")
    assert (other.claim(running), worker.finish(running), worker.heartbeat()) == ("lost", False, None)
    assert other.claim(queued).id == queued


def test_a_restart_replaces_the_earlier_lease_at_once(broker, worker, session):
    running = worker.start(session)
    namesake = broker.worker(worker_id="on another machine")
    assert broker.outcome(running) is None
    restarted = broker.worker()
    assert broker.outcome(running) == ("lost", "worker_lost")
    assert set(broker.admin.zrange(broker.key("leases"), 0, -1)) == {namesake.lease, restarted.lease}


def test_after_a_gap_in_service_a_lapsed_lease_is_not_reaped(broker, worker, session):
    running, pulse = worker.start(session), broker.key("pulse")
    broker.admin.zadd(broker.key("leases"), {worker.lease: 1})
    broker.admin.hset(pulse, mapping={"since": 1, "last": 1})
    broker.admin.hdel(pulse, "gaps")
    assert broker.outcome(running) is None
    broker.admin.hset(pulse, "since", 1)
    assert broker.outcome(running) == ("lost", "worker_lost")


def test_a_call_fails_when_no_worker_comes(broker, session, timings):
    call_id = broker.submit(session, idempotency_key="k")
    assert broker.outcome(call_id) is None
    timings(no_worker_timeout=0)
    assert broker.outcome(call_id) == ("error", "no_worker")
    assert broker.submit(session, idempotency_key="k") != call_id


def test_a_call_waits_for_the_successor_of_a_worker_that_left(broker, worker, session, timings):
    worker.leave()
    timings(no_worker_timeout=0)
    assert broker.outcome(broker.submit(session)) is None


def test_a_message_is_sent_again_only_if_it_has_gone_missing(broker, worker, session, timings):
    timings(resend_after=0, recheck_interval=0)
    call_id = broker.submit(session)
    worker.heartbeat()
    assert broker.queued_in(broker.shared_queue) == [call_id]
    broker.admin.delete(broker.shared_queue)
    worker.heartbeat()
    assert broker.queued_in(broker.shared_queue) == [call_id]


def test_a_damaged_call_does_not_stop_the_sweep(broker, worker, session, caplog):
    damaged, expired = broker.submit(session), broker.submit(session, timeout=0)
    broker.damage("call", damaged)
    worker.publish()
    assert broker.field("call", expired, "status") == "timeout"
    assert not broker.admin.exists(broker.key("queued"), broker.key("call", damaged))
    assert f"{damaged}: WRONGTYPE" in caplog.text


@scripts("request_sweeps", "wake")
def test_two_beats_send_a_worker_one_sweep(broker, worker):
    assert diagnostics.seconds_since_beat(broker.store) is None
    workers.request_sweeps(broker.store, 600)
    workers.request_sweeps(broker.store, 600)
    workers.wake(broker.store, worker.queue)
    assert [it["task"] for it in broker.messages(worker.queue)] == ["sweep", "wake"]
    assert diagnostics.seconds_since_beat(broker.store) >= 0
    eventually(lambda: workers.request_sweeps(broker.store, 0) or len(broker.messages(worker.queue)) > 2)


def test_a_record_of_a_newer_format_is_refused_and_left_alone(broker, worker, session):
    call_id = broker.submit(session, timeout=0)
    broker.admin.hset(broker.key("call", call_id), "format", FORMAT + 1)
    with pytest.raises(NewerFormatError):
        broker.result(call_id)
    assert worker.heartbeat() is not None
    assert broker.field("call", call_id, "state") == "queued"


def test_nobody_joins_while_a_worker_of_an_older_format_is_alive(broker, worker):
    broker.admin.hset(broker.key("lease", worker.lease), "format", FORMAT - 1)
    broker.admin.hdel(broker.key("broker"), "migrated")
    with pytest.raises(OlderWorkersError):
        broker.worker("new")
    with pytest.raises(OlderWorkersError):
        broker.session()


@scripts("may_replace_guest", "join")
def test_of_two_versions_only_one_replaces_the_others_guests(broker):
    def join(name, code):
        time.sleep(0.002)  # joins are ordered by the millisecond
        return broker.worker(name, code=code)

    def replaces(worker, code):
        return worker.environments.may_replace_guest(code)

    old, new = join("1", "old"), join("2", "new")
    assert (replaces(new, "old"), replaces(old, "new")) == (True, False)
    new.leave()  # it is being restarted
    assert not replaces(old, "new")
    new, restarted = join("2", "new"), join("3", "old")
    assert (replaces(new, "old"), replaces(restarted, "new")) == (True, False)
    new.leave()  # a rollback
    assert (replaces(old, "new"), replaces(restarted, "new")) == (True, True)
    assert (replaces(old, "unknown"), replaces(new, "old")) == (True, False)
