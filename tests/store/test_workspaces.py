"""What workers report of the workspaces at their places, and which copy a session then uses."""

import time

import pytest

from hermes_tasks.store import sessions, workspaces

scripts = pytest.mark.scripts


@scripts("report_workspaces", "end_workspace_listing")
def test_a_call_waits_for_the_listings_and_then_goes_to_its_files(broker, worker, session):
    other = broker.worker("other", "there", workspaces=None)
    assert other.heartbeat().places == ["there"]
    assert broker.workspaces.pending_work("there").must_list
    call_id = broker.submit(session)
    assert broker.field("call", call_id, "queue") == ""
    other.report_workspaces(session.key)
    assert broker.queued_in(other.queue) == [call_id]
    assert other.heartbeat().places == []


def test_a_failed_listing_lets_calls_go_on_and_is_tried_again(broker, worker, session):
    broker.worker("other", "there", workspaces=None)
    call_id = broker.submit(session)
    broker.workspaces.record_listing_failure("there")
    assert broker.queued_in(broker.shared_queue) == [call_id]
    assert broker.workspaces.pending_work("there").must_list


def test_places_are_listed_again_in_a_new_epoch(broker, worker):
    assert not broker.workspaces.pending_work("here").must_list
    broker.start_new_epoch()
    assert worker.heartbeat().places == ["here"]


@scripts("take_workspace_work", "record_workspace_modified")
def test_of_two_copies_the_newer_is_used_and_the_session_is_told_once(broker, session):
    broker.worker("older", "here", workspaces=[session.key])
    newer = broker.worker("newer", "there", workspaces=[session.key])
    call_id = broker.submit(session)
    assert broker.workspaces.pending_work("here").urgent == {session.key: False}
    broker.workspaces.record_modified("here", session.key, 1000)
    assert broker.field("call", call_id, "queue") == ""
    broker.workspaces.record_modified("there", session.key, 2000)
    assert broker.queued_in(newer.queue) == [call_id]
    assert broker.workspaces.pending_work("there") == (False, {}, {})
    assert newer.claim(call_id).other_copies == ["older"]
    assert newer.claim(broker.submit(session)).other_copies == []


@pytest.mark.parametrize(("age", "work"), [(100, True), (-100, None)])
def test_files_from_before_a_deletion_are_removed_when_their_place_appears(
    broker, worker, session, age, work
):
    sessions.delete_session(broker.store, session.key, session.key, "default", "last", only_if_known=False)
    broker.worker("late", "there", workspaces=[session.key])
    broker.workspaces.record_modified("there", session.key, time.time() - age)
    assert broker.workspaces.pending_work("there").other.get(session.key) == work


@scripts("is_workspace_overdue", "forget_workspace")
def test_a_workspaces_retention_starts_when_its_environment_ends(broker, worker, session):
    environment = worker.create_environment(session, retention_seconds=0)
    assert not broker.workspaces.is_overdue(session.key)
    worker.environments.retire(environment.id, "expired")
    worker.environments.remove(environment.id)
    assert broker.workspaces.is_overdue(session.key)
    assert worker.report_workspaces(session.key, "abc") == [session.key]
    broker.workspaces.forget("here", session.key)
    assert broker.admin.zrange(broker.key("workspaces"), 0, -1) == ["abc"]
    assert not broker.admin.exists(broker.key("workspace", session.key))


@scripts("record_workspace_has_files")
@pytest.mark.parametrize("has_files", [True, False])
def test_the_next_environment_learns_whether_the_workspace_had_files(broker, worker, session, has_files):
    worker.create_environment(session)
    broker.workspaces.record_has_files("here", session.key, has_files)
    assert worker.create_environment(session).had_files == has_files


@scripts("find_stranded")
def test_sessions_whose_files_no_live_worker_reaches_are_listed(broker, session):
    worker = broker.worker(workspaces=["abc"])
    worker.create_environment(session)
    assert workspaces.find_stranded(broker.store) == []
    worker.leave()
    assert workspaces.find_stranded(broker.store) == [
        {"session": "s", "profile": "default", "worker": "w", "workspace": session.key},
        {"session": None, "profile": None, "worker": "w", "workspace": "abc"},
    ]


def test_a_place_that_gets_a_new_id_keeps_its_workspaces(broker, worker, session):
    worker.create_environment(session)
    worker.place = "renamed"
    worker.publish()
    worker.report_workspaces(session.key)
    assert broker.workspaces.pending_work("renamed").other == {}
    assert worker.create_environment(session).files_kept
