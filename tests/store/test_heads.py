"""Who may move a session's head, and where a session with saved files runs."""

import pytest

from hermes_tasks.store import recovery, workers, workspaces
from hermes_tasks.store.environments import Checkout
from hermes_tasks.store.heads import HeadSummary

scripts = pytest.mark.scripts
NEW = Checkout(store="shared", has_read_store=True, is_portable=True)


def summary(generation, place="here", **changes):
    fields = {"store": "shared", "time": 1000, "portable": "files", "profile": "default"}
    return HeadSummary(generation=str(generation), place=place, retention_seconds=3600, **fields | changes)


def save(worker, environment, **changes):
    root = environment.session
    began, generation = worker.heads.read(root).now, worker.heads.issue_generation(root, environment.id)
    assert worker.heads.record(root, summary(generation, worker.place, **changes), environment.id)
    return worker.heads.mark_saved(root, environment.id, began + 1)


@pytest.fixture
def first(broker):
    return broker.worker("first", "here", store_id="shared", reattach_seconds=60)


@pytest.fixture
def environment(first, session):
    return first.create_environment(session, NEW)


@pytest.fixture
def second(broker, environment):
    return broker.worker("second", "there", store_id="shared")


@scripts("issue_generation", "record_head", "read_head_state")
def test_only_the_latest_environment_moves_the_head(broker, session, first, environment, second):
    assert second.heads.issue_generation(session.key, environment.id) is None  # it is not the holder
    save(first, environment)
    late = first.heads.issue_generation(session.key, environment.id)
    first.leave()
    assert first.heads.issue_generation(session.key, environment.id) is None

    spec = second.environment_spec(session)
    second.run(session)
    second.environments.reserve(spec, second.destination)
    assert not first.heads.record(session.key, summary(late), environment.id)
    assert second.heads.read(session.key).live == "here"
    second.environments.activate(spec.id, second.destination, Checkout(store="shared", has_read_store=True))
    state = second.heads.read(session.key)
    assert (state.live, state.writer) == ("there", spec.id)
    assert state.head < late < state.generation
    assert not second.heads.record(session.key, summary(late), None)  # found in the store later


@scripts("mark_saved")
def test_a_session_counts_as_saved_only_if_no_call_overlapped_the_save(session, first, environment):
    def mark_saved(began, **options):
        return first.heads.mark_saved(session.key, environment.id, began, **options)

    began = first.heads.read(session.key).now
    call_id = first.start(session)
    assert not mark_saved(began + 100)
    first.finish(call_id)
    assert not mark_saved(began)
    assert not mark_saved(began + 100, is_complete=False, is_last=True)
    state = first.heads.read(session.key)
    assert state.used_at <= state.ended_at
    assert mark_saved(began + 100)
    assert first.heads.read(session.key).used_at is None


def test_a_session_stays_with_its_live_copy_until_that_is_gone(broker, session, first, environment, second):
    stranger = broker.worker("stranger", "elsewhere", store_id="other")
    save(first, environment)
    first.run(session)
    first.die()
    call_id = broker.submit(session)
    assert stranger.claim(call_id) == "passed_on"
    assert second.claim(call_id).id == call_id
    assert second.heads.read(session.key).used_at
    assert workspaces.find_stranded(broker.store) == []
    second.leave()
    assert [it["worker"] for it in workspaces.find_stranded(broker.store)] == ["first"]


def test_a_copy_that_was_never_saved_is_waited_for(broker, session, first):
    first.create_environment(session, Checkout(store="shared", has_read_store=True))
    broker.worker("second", "there", store_id="shared")
    first.die()
    assert broker.field("call", broker.submit(session), "queue") == ""


def test_a_session_leaves_a_stopping_worker_once_it_is_saved(broker, session, first, environment, second):
    first.run(session)
    workers.withdraw(broker.store, first.lease, "stopping")
    assert broker.field("call", broker.submit(session), "queue") == ""
    assert save(first, environment)
    assert broker.field("call", broker.submit(session), "queue") == second.queue


def test_a_session_does_not_leave_while_a_call_can_be_taken_over(broker, session, first, environment, second):
    save(first, environment)
    orphan = first.start(session)
    first.die()
    assert broker.field("call", broker.submit(session), "queue") == ""
    successor = broker.worker("successor", "here", store_id="shared")
    assert successor.claim(orphan, "second").takeover


@scripts("update_checkout")
def test_a_loss_is_remembered_until_the_session_has_been_told(broker, session, first):
    environment = first.create_environment(
        session, Checkout(store="shared", has_read_store=True, missing_since=0, shells="pending")
    )
    assert first.heads.read(session.key).untold_loss_at == 0
    call = first.claim(broker.submit(session))
    recovery.record_environment(broker.store, call, environment.id, [], is_told=False)
    assert first.heads.read(session.key).untold_loss_at == 0
    recovery.record_environment(broker.store, call, environment.id, [], is_told=True)
    first.finish(call.id)
    assert first.heads.read(session.key).untold_loss_at is None
    first.environments.update_checkout(environment.id, Checkout(shells="older"))
    assert first.environments.read(environment.id).checkout == Checkout(shells="older")


@scripts("record_snapshots", "forget_head")
def test_a_record_lasts_as_long_as_the_store_has_something(broker, session, first, environment):
    save(first, environment)
    first.heads.record_snapshots(session.key, "older", 3600)
    broker.workspaces.forget("here", session.key)
    assert first.heads.read(session.key).live == ""
    first.heads.forget(session.key, "shared")
    state = first.heads.read(session.key)
    assert (state.exists, state.head, state.snapshots_store) == (True, 0, "older")
    first.heads.forget(session.key, "older")
    assert not first.heads.read(session.key).exists


def test_a_fork_goes_to_the_store_that_has_it(broker, session, first):
    other = broker.worker("other", "there", store_id="other")
    generation = other.heads.issue_generation(session.key, "", is_new=True)
    assert other.heads.record(session.key, summary(generation, "", store="other"), "")
    assert other.heads.issue_generation(session.key, "", is_new=True) is None
    assert broker.field("call", broker.submit(session), "queue") == other.queue


def test_a_deleted_session_gets_no_head_from_before(broker, session, first, environment):
    late = first.heads.issue_generation(session.key, environment.id)
    broker.admin.set(broker.key("deleted", session.key), late // 1000 + 1, ex=60)
    broker.admin.delete(broker.key("workspace", session.key))
    assert first.heads.issue_generation(session.key, environment.id) is None
    assert not first.heads.record(session.key, summary(late), None)
    assert not first.heads.read(session.key).exists


def test_a_save_in_a_borrowed_folder_leaves_the_workspace_unsaved(session, first, environment):
    save(first, environment)
    for borrowed in ("folder", None):
        later = first.create_environment(session, NEW, borrowed=borrowed)
        assert save(first, later)
        assert bool(first.heads.read(session.key).used_at) == bool(borrowed)
