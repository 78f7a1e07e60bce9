"""Orphaned calls, and their takeover."""

import json

import pytest

from hermes_tasks.store import calls, recovery, workers
from hermes_tasks.store.archive import encode_output_event
from support.waiting import eventually

scripts = pytest.mark.scripts


@pytest.fixture
def first(broker):
    return broker.worker("first", reattach_seconds=60)


@pytest.fixture
def environment(first, session):
    return first.create_environment(session)


def output(number, stream, start, text):
    return number, stream, encode_output_event(start, text, with_text=True)


@scripts("claim", "read_output_lengths")
def test_a_dead_workers_call_is_taken_over_once(broker, session, first, environment):
    call_id = first.start(session)
    first.report(call_id, output(1, "stdout", 0, "né"), output(2, "stdout", 2, "abc"))
    elsewhere, second, third = broker.worker("far", "far"), broker.worker("second"), broker.worker("third")
    first.die()
    assert broker.outcome(call_id) is None
    chosen, other = (second, third) if call_id in broker.queued_in(second.queue) else (third, second)
    assert elsewhere.claim(call_id) == other.claim(call_id) == first.claim(call_id) == "passed_on"

    claimed = chosen.claim(call_id, "second attempt")
    assert (claimed.environment, claimed.takeover.first_attempt) == (environment.id, "first")
    assert claimed.takeover.unstarted_after is None
    assert chosen.claim(call_id, "second attempt").takeover == claimed.takeover
    assert other.claim(call_id, "third attempt") == "gone"
    assert recovery.read_output_lengths(broker.store, call_id) == {"stdout": 5, "stderr": 0}

    first.report(call_id, output(3, "stdout", 5, "stale"))
    assert not first.finish(call_id, "stale")
    chosen.report(call_id, output(1, "stdout", 5, "def"))
    assert chosen.finish(call_id)
    assert [(it.type, getattr(it, "text", None)) for it in broker.events(call_id)] == [
        ("started", None), ("output", "né"), ("output", "abc"), ("output", "def"), ("finished", None),
    ]  # fmt: skip


def test_an_orphan_is_lost_when_no_worker_comes(broker, session):
    worker = broker.worker(reattach_seconds=0.2)
    worker.create_environment(session)
    call_id = worker.start(session)
    worker.leave()
    assert eventually(lambda: broker.outcome(call_id), "the call to end") == ("lost", "worker_lost")
    assert not broker.admin.exists(broker.key("queued"))


def test_an_orphan_does_not_outlast_its_callers_timeout(broker, session, first, environment):
    call_id = first.start(session, timeout=1)
    first.leave()
    assert eventually(lambda: broker.outcome(call_id), "the call to end") == ("lost", "worker_lost")


@pytest.mark.parametrize("change", [{"tool": "run_code"}, {"tool": "upload"}, {"tool": "terminal upload"}])
def test_a_call_that_is_not_recoverable_is_lost_at_once(broker, session, first, environment, change):
    call = calls.NewCall("a" * 32, session.key, "default", arguments="{}", **change)
    broker.send(call)
    first.claim(call.id)
    first.leave()
    assert broker.outcome(call.id) == ("lost", "worker_lost")


def test_no_takeover_crosses_an_epoch(broker, session, first, environment):
    call_id = first.start(session)
    first.leave()
    second = broker.worker("second")
    broker.start_new_epoch()
    assert second.claim(call_id) == "lost"


def test_a_cancel_waits_for_the_takeover(broker, session, first, environment):
    call_id = first.start(session)
    first.leave()
    assert calls.cancel(broker.store, call_id, "requested")
    assert broker.outcome(call_id) is None
    assert broker.worker("second").claim(call_id).cancel == "requested"


def test_a_closed_sessions_orphan_ends_when_its_work_has_been_stopped(broker, session, first, environment):
    call_id = first.start(session)
    first.leave()
    second = broker.worker("second")
    assert broker.store.run("close_session", session_key=session.key, last_call_id="last")
    assert second.claim(call_id) == "passed_on"
    assert broker.outcome(call_id) is None
    second.claim("last")
    second.finish("last")
    assert broker.outcome(call_id) == ("cancelled", "session_closed")


@pytest.mark.parametrize("closed", ["root", "child"])
def test_a_close_waits_for_a_worker_as_long_as_the_orphans_do(broker, session, first, environment, closed):
    closing = session if closed == "root" else broker.session("child", session)
    call_id = first.start(closing)
    first.die()
    broker.store.run("close_session", session_key=closing.key, last_call_id="last")
    broker.timings(no_worker_timeout=0)
    assert (broker.outcome(call_id), broker.outcome("last")) == (None, None)
    broker.admin.hset(broker.key("call", call_id), "lost_at", 0)
    assert broker.outcome(call_id) == ("lost", "worker_lost")
    assert broker.outcome("last") == ("error", "no_worker")


@scripts("record_call_environment")
def test_only_the_calls_worker_records_its_environment(broker, session, first, environment):
    claimed = first.claim(broker.submit(session))
    assert recovery.record_environment(broker.store, claimed, "new", ["It was restarted."])
    unused = first.claim(broker.submit(session))
    assert unused.session.last_environment == "new"
    assert recovery.record_environment(broker.store, unused, None)
    first.leave()
    assert not recovery.record_environment(broker.store, unused, "late")

    second = broker.worker("second")
    taken = second.claim(claimed.id)
    assert (taken.environment, taken.takeover.notices) == ("new", ["It was restarted."])
    assert second.claim(unused.id).environment is None


def test_a_retired_environment_stays_for_its_orphan(broker, session, first, environment):
    call_id = first.start(session)
    first.environments.retire(environment.id, "settings")
    second = broker.worker("second")
    workers.withdraw(broker.store, first.lease, "stopping")
    recovery.hand_over(broker.store, first.lease, {call_id: 0})
    second.claim(call_id)
    record = second.environments.read(environment.id)
    assert (record.has_orphaned_calls, record.is_ours, record.secret) == (True, True, environment.secret)
    assert recovery.find_ended(broker.store, [call_id, "unknown"]) == ["unknown"]
    second.finish(call_id)
    assert not second.environments.read(environment.id).has_orphaned_calls


def test_an_orphan_leaves_no_key_for_an_environment_that_is_gone(broker, session, first, environment):
    call_id = first.start(session)
    first.environments.remove(environment.id)
    first.die()
    assert broker.outcome(call_id) is None
    assert broker.admin.keys(broker.key("environment", "*")) == []


@scripts("list_movable_calls", "hand_over")
def test_a_stopping_worker_hands_whole_sessions_over(broker, session, first, environment):
    bound = broker.session("bound")
    first.create_environment(bound)
    movable = {first.start(session), first.start(session)}
    first.start(bound)
    broker.send(calls.NewCall("b" * 32, bound.key, "default", "run_code", "{}"))
    first.claim("b" * 32)
    broker.worker("far", "far")
    workers.withdraw(broker.store, first.lease, "stopping")
    assert recovery.list_movable(broker.store, first.lease) == []

    second = broker.worker("second")
    assert list(map(set, recovery.list_movable(broker.store, first.lease))) == [movable]
    offers = dict.fromkeys([*movable, "b" * 32], 3)
    for _ in range(2):
        assert set(recovery.hand_over(broker.store, first.lease, offers)) == movable
    assert sorted(broker.queued_in(second.queue)) == sorted(movable)
    assert [second.claim(it).takeover.unstarted_after for it in movable] == [3, 3]


def test_the_audit_entries_of_nested_calls_are_kept_for_a_takeover(broker, session, first):
    call_id = first.start(session)
    started = {"id": f"{call_id}.1", "tool": "patch", "decision": "allow"}
    ended = {"id": f"{call_id}.2", "tool": "patch", "status": "ok"}
    first.report(call_id, (1, "audit", json.dumps(started)), (2, "audit", json.dumps(ended)))
    first.leave()
    assert recovery.read_audit_entries(broker.store, call_id) == {started["id"]: started, ended["id"]: {}}


def test_a_claim_names_the_environment_only_for_its_holder(broker, session, first, environment):
    assert first.claim(broker.submit(session)).environment == environment.id
    first.leave()
    second = broker.worker("second", reattach_seconds=60)
    claimed = second.claim(broker.submit(session))
    assert (claimed.session.environment, claimed.environment) == (environment.id, None)
    second.leave()
    assert broker.worker("third").claim(claimed.id).environment is None
