"""Copies that have no environment, and how calls wait while a worker saves them or drains."""

import pytest

from hermes_tasks.store import drains, workers
from hermes_tasks.store.copies import CopyRecords
from hermes_tasks.store.environments import Checkout
from hermes_tasks.store.heads import HeadSummary

scripts = pytest.mark.scripts


def publish(worker, saves_at):
    manifest = worker._manifest(None, None).model_copy(update={"saves_at": saves_at})
    workers.publish(worker.store, worker.lease, manifest)


def end(worker, environment):
    worker.environments.retire(environment.id, "lost")
    worker.environments.remove(environment.id)


def move_head(worker, environment, place):
    generation = worker.heads.issue_generation(environment.session, environment.id)
    fields = {"store": "shared", "time": 1000, "portable": "files", "profile": "default"}
    summary = HeadSummary(generation=str(generation), place=place, retention_seconds=3600, **fields)
    assert worker.heads.record(environment.session, summary, environment.id)


@pytest.fixture
def first(broker):
    worker = broker.worker("first", "here", store_id="shared")
    publish(worker, "here")
    return worker


@pytest.fixture
def copies(broker, first):
    return CopyRecords(broker.store, lambda: first.lease)


@pytest.fixture
def environment(first, session):
    environment = first.create_environment(session, Checkout(store="shared", is_portable=True))
    first.run(session)
    return environment


@scripts("describe_copies", "record_copy_saved", "list_environments_at")
def test_a_copy_goes_from_in_use_to_stale(broker, session, first, copies, environment):
    def kinds(*roots, store_id="shared"):
        return [it.kind for it in copies.describe("here", store_id, roots or [session.key])]

    assert (kinds(), [it.id for it in copies.list_environments(["here"])]) == (["in_use"], [environment.id])
    assert copies.list_environments(["there"]) == []
    end(first, environment)
    move_head(first, environment, "here")
    copies.record_saved("here", session.key, "another writer")
    assert kinds() == ["unsaved"]
    copies.record_saved("here", session.key, environment.id)
    assert (kinds(), kinds(store_id="other")) == (["saved"], ["unsaved"])
    move_head(first, environment, "")
    assert kinds() == ["stale"]

    borrowing = broker.session("borrowing")
    end(first, first.create_environment(borrowing, borrowed="folder"))
    first.environments.mark_warm(["a" * 32], 1)
    assert kinds(borrowing.key, "a" * 32, "b" * 32) == ["borrowed", "unrecorded"]


@scripts("claim_copy")
def test_a_claim_keeps_other_workers_and_sweeps_off_but_not_the_session(session, first, copies, environment):
    def claim(guest_id, is_renewal=False):
        return copies.claim("here", session.key, guest_id, is_renewal=is_renewal)

    first.environments.retire(environment.id, "age")
    assert claim("mine") is None  # a retired environment may still have a call
    first.environments.remove(environment.id)
    assert (claim("mine"), claim("other")) == (environment.id, None)
    assert first.environments.find_orphans(["mine", "other"]) == ["other"]

    successor = first.create_environment(session)
    assert claim("mine", is_renewal=True) == successor.id
    copies.give_up_claim("here", session.key, "mine")
    end(first, successor)
    assert claim("mine", is_renewal=True) is None


@scripts("withdraw", "report_drain")
def test_calls_wait_for_a_draining_worker_even_if_all_is_saved(broker, session, first, copies, environment):
    end(first, environment)
    move_head(first, environment, "here")
    copies.record_saved("here", session.key, environment.id)
    second = broker.worker("second", "there", store_id="shared")
    workers.withdraw(broker.store, first.lease, "draining")
    call_id = broker.submit(session)
    assert broker.field("call", call_id, "queue") == ""

    report = drains.DrainReport(requests=["r"], workspaces=1)
    drains.report(broker.store, first.lease, report)
    found = {it.name: (it.withdrawal, it.report) for it in drains.list_live_workers(broker.store)}
    assert found == {"first": ("draining", report), "second": (None, None)}

    workers.withdraw(broker.store, first.lease, None)
    publish(first, "here")
    assert (broker.queued_in(first.queue)[-1], broker.queued_in(second.queue)) == (call_id, [])


def test_a_draining_worker_gets_the_calls_of_a_session_with_jobs_until_its_timeout(
    broker, session, first, environment
):
    broker.admin.hset(broker.key("processes", environment.id), "job", "{}")
    broker.admin.expire(broker.key("processes", environment.id), 600)
    workers.withdraw(broker.store, first.lease, "draining")
    drains.report(broker.store, first.lease, drains.DrainReport(requests=["r"], seconds_left=1))
    first.run(session)
    late = broker.submit(session)
    drains.report(broker.store, first.lease, drains.DrainReport(requests=["r"], seconds_left=0))
    first.claim(late)
    assert (broker.field("call", late, "state"), broker.field("call", late, "queue")) == ("queued", "")


@scripts("leave_environment")
def test_an_environment_that_is_left_goes_to_the_next_sweep(broker, first, environment):
    second = broker.worker("second", "here")
    drains.leave_environment(broker.store, second.lease, environment.id)
    assert second.environments.list_due(["here"]) == []
    drains.leave_environment(broker.store, first.lease, environment.id)
    assert [(it.id, it.is_held) for it in second.environments.list_due(["here"])] == [(environment.id, False)]


@scripts("stop_awaiting_copy")
def test_calls_wait_for_one_attempt_to_save_what_a_profile_has_left(
    broker, session, first, copies, environment
):
    end(first, environment)
    first.place, first.destination = "there", "to-there"
    publish(first, "here there")
    broker.admin.hdel(broker.key("place", "there"), "replaces")
    broker.admin.hdel(broker.key("session", session.key), "owner")
    first.report_workspaces()
    received = broker.listen(first.queue)
    call_id = broker.submit(session)
    assert (broker.field("call", call_id, "queue"), received()) == ("", [f"{session.key} wanted here"])
    copies.stop_awaiting("here", session.key)
    assert broker.field("call", broker.submit(session), "queue") == first.queue
