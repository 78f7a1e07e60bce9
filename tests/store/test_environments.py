"""The records of environments, and the locks under which they change."""

import pytest

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store import sessions
from hermes_tasks.store.lifetimes import set_lifetimes
from hermes_tasks.store.locks import SessionLocks
from support.waiting import eventually

scripts = pytest.mark.scripts


def due(worker, *places):
    return [it.id for it in worker.environments.list_due(places)]


@scripts("reserve_environment", "activate_environment", "read_environment", "read_session_status")
def test_an_environment_is_reserved_and_then_becomes_its_sessions(broker, worker):
    session = broker.session(cwd="/project")
    worker.run(session)
    records, spec = worker.environments, worker.environment_spec(session)
    assert (records.read(spec.id), records.find_orphans([spec.id])) == (None, [spec.id])
    assert records.reserve(spec, worker.destination) > 0
    reserved = records.read(spec.id)
    assert (reserved.is_current, reserved.holder) == (False, worker.lease)
    assert records.find_orphans([spec.id]) == []
    assert records.activate(spec.id, worker.destination).secret
    status = records.read_session(session.key, session.token)
    assert (status.is_open, status.is_ours, status.was_deleted, status.cwd) == (True, True, False, "/project")
    assert (status.environment.id, status.environment.is_current) == (spec.id, True)
    assert not records.read_session(session.key, "").is_open


@pytest.mark.parametrize("change", ["closed", "new owner"])
def test_an_environment_is_not_activated_for_a_session_that_has_changed_hands(
    broker, worker, session, change
):
    worker.run(session)
    spec = worker.environment_spec(session)
    worker.environments.reserve(spec, worker.destination)
    if change == "closed":
        sessions.close_session(broker.store, session.key, "last")
    else:
        worker.publish(serves=False)
        broker.worker("other").run(session)
    assert not worker.environments.activate(spec.id, worker.destination).is_current


@scripts("retire_environment", "remove_environment")
@pytest.mark.parametrize("persistent", [True, False])
def test_the_next_environment_learns_how_the_last_one_ended(broker, worker, session, persistent):
    first = worker.create_environment(session, persistent=persistent)
    assert not worker.environments.retire(first.id, "settings").is_current
    assert due(worker) == [first.id]
    worker.environments.remove(first.id)
    assert (worker.environments.read(first.id), due(worker)) == (None, [])
    second = worker.create_environment(session, persistent=persistent)
    assert (second.reason, second.files_kept, second.has_moved) == ("settings", persistent, False)


def test_a_profile_has_a_limit_on_environments(broker, session):
    worker = broker.worker(limits={"environments": 1})
    first, other = worker.create_environment(session), broker.session("other")
    with pytest.raises(CallFailedError, match="limit of 1 environments"):
        worker.create_environment(other)
    worker.environments.retire(first.id, "expired")
    assert worker.create_environment(other).is_current


def test_an_environment_is_not_reserved_away_from_its_files(broker, worker, session):
    worker.create_environment(session)
    with pytest.raises(CallFailedError, match="No live worker reaches"):
        worker.environments.reserve(worker.environment_spec(session, place="there"), worker.destination)


@scripts("hold_environment", "list_due_environments")
def test_a_dead_workers_environment_is_due_for_workers_that_reach_it(broker, worker, session):
    environment, other = worker.create_environment(session), broker.worker("other")
    assert due(worker) == []
    first_token = worker.environments.hold(environment.id, 0, 60)
    assert (due(worker), due(other, "here")) == ([environment.id], [])
    worker.die()
    assert (due(other, "there"), due(other, "here")) == ([], [environment.id])
    assert other.environments.hold(environment.id, 600) > first_token
    assert (other.environments.read(environment.id).holder, due(other)) == (other.lease, [])


def test_an_environment_that_nobody_reaches_is_forgotten(broker, worker, session, timings):
    environment = worker.create_environment(session, lifetime_seconds=0)
    other = broker.worker("other", "there")
    worker.leave()
    timings(abandoned_after=0)
    eventually(lambda: not due(other, "there") and other.environments.read(environment.id) is None)
    assert other.environments.read_session(session.key, session.token).environment is None


@scripts("set_lifetimes")
def test_only_its_holder_changes_an_environments_lifetimes(broker, worker, session):
    environment = worker.create_environment(session)
    changed = environment.model_copy(update={"lifetime_seconds": 7})
    set_lifetimes(broker.store, broker.worker("other").lease, changed)
    assert worker.environments.read(environment.id).lifetime_seconds == 300
    set_lifetimes(broker.store, worker.lease, changed)
    assert worker.environments.read(environment.id).lifetime_seconds == 7
    assert due(worker) == [environment.id]


@scripts("mark_warm_environments")
def test_a_warm_environment_is_no_orphan(broker, worker):
    worker.environments.mark_warm(["ready", "starting"], 1)
    assert worker.environments.find_orphans(["ready", "starting", "other"]) == ["other"]
    assert broker.field("lease", worker.lease, "warm") == "1"
    worker.environments.unmark_warm("ready")
    assert worker.environments.find_orphans(["ready"]) == ["ready"]


def test_one_worker_scans_a_place_in_each_interval(broker, worker):
    assert worker.environments.try_start_scan("here", 600)
    assert not broker.worker("other").environments.try_start_scan("here", 600)
    assert worker.environments.try_start_scan("there", 600)


@scripts("acquire_lock")
def test_a_sessions_lock_has_one_holder(broker):
    ours, theirs = SessionLocks(broker.store), SessionLocks(broker.store)
    with ours.hold("a"), theirs.hold("a", wait=False) as same, theirs.hold("b", wait=False) as other:
        assert (same, other) == (False, True)
    with theirs.hold("a", wait=False) as afterwards:
        assert afterwards


@scripts("renew_lock")
def test_a_lock_is_renewed_and_released_only_by_its_holder(broker, timings):
    timings(lock_renewal_interval=0.01)
    key = broker.key("lock", "a")
    with SessionLocks(broker.store).hold("a"):
        broker.admin.expire(key, 100)
        eventually(lambda: broker.admin.ttl(key) > 100, "the lock to be renewed")
        broker.admin.set(key, "another worker", ex=100)
    assert (broker.admin.get(key), broker.admin.ttl(key) <= 100) == ("another worker", True)
