"""Who prunes a snapshot store, and what becomes of the sessions in it."""

import pytest

from hermes_tasks.store import fleet_status, metrics, pruning
from hermes_tasks.store.environments import Checkout
from hermes_tasks.store.pruning import PruningReport, Retention, SessionFacts

scripts = pytest.mark.scripts
RETENTIONS = {"default": Retention(workspaces=100, snapshots=7)}


def claim(worker, store_id="shared"):
    return pruning.claim(worker.store, store_id, worker.lease, RETENTIONS)


def finish(worker, outcome=PruningReport()):  # noqa: B008
    pruning.finish(worker.store, "shared", worker.lease, outcome)


@scripts("claim_pruning", "finish_pruning")
def test_one_live_worker_prunes_a_store_at_a_time(broker):
    first, second = broker.worker("first"), broker.worker("second", store_id="shared")
    assert pruning.read_status(broker.store, "shared") == (PruningReport(), 0, None)
    assert claim(first)
    assert not claim(second)
    assert claim(second, "another")
    first.die()
    broker.timings(pruning_interval=0)
    assert claim(second)
    finish(first, "It woke up late")
    assert pruning.read_status(broker.store, "shared").failure is None

    report = PruningReport(damaged=["The object is missing"], is_blocked=True)
    finish(second, report)
    assert claim(second)
    broker.timings(pruning_interval=600)
    finish(second, "The store is full")
    status = pruning.read_status(broker.store, "shared")
    assert (status.report, status.failure) == (report, "The store is full")
    assert metrics.read(broker.store, second.queue, {}, []).pruning.report == report
    second.heartbeat()
    (row,) = fleet_status.status(broker.store)["stores"]
    assert row["problems"][::2] == [
        "The object is missing.",
        "The store could not be pruned. The store is full.",
    ]
    assert not claim(second)
    broker.start_new_epoch()  # Redis may have lost sessions
    assert claim(second)


def review(broker, root, *, age=1000, generation=None):
    now = broker.admin.time()[0]
    facts = SessionFacts(root, "default", generation, now - age, None, has_snapshots=True)
    (found,) = pruning.review_sessions(broker.store, "shared", [facts], default_retention=5000)
    return found


def end_retention(broker, root):
    broker.admin.zadd(broker.key("workspaces"), {root: 1}, xx=True)
    if broker.admin.exists(broker.key("summary", root)):
        broker.admin.hset(broker.key("summary", root), "used", 1)


@scripts("review_stored_sessions")
def test_a_session_that_redis_does_not_know_gets_a_whole_retention(broker, worker):
    assert review(broker, "a" * 32, age=10**6, generation=5).verdict == "unregistered"
    assert review(broker, "b" * 32, age=10**6) == ("unlisted", None, None)
    left = broker.admin.zscore(broker.key("workspaces"), "b" * 32) / 1000 - broker.admin.time()[0]
    assert 4000 < left < 5002
    assert worker.heads.read("b" * 32).snapshots_store == "shared"
    claim(worker)
    assert review(broker, "b" * 32, age=10**6) == ("unlisted", None, 7)


def test_a_session_ends_with_its_retention_and_then_counts_as_deleted(broker, worker, session):
    claim(worker)
    assert review(broker, session.key).verdict == "kept"
    end_retention(broker, session.key)
    assert review(broker, session.key, age=10).verdict == "kept"  # the store shows a later use than Redis
    assert review(broker, session.key).verdict == "kept"
    end_retention(broker, session.key)
    assert review(broker, session.key).verdict == "ended"
    state = worker.heads.read(session.key)
    assert not state.exists
    assert review(broker, session.key)[:2] == ("deleted", state.deleted_at)


def test_a_session_does_not_end_while_it_has_a_call_or_an_environment(broker, worker, session):
    claim(worker)
    review(broker, session.key)
    call_id = worker.start(session)
    end_retention(broker, session.key)
    assert review(broker, session.key).verdict == "kept"
    worker.finish(call_id)
    spec = worker.environment_spec(session, persistent=False)
    worker.environments.reserve(spec, worker.destination)
    end_retention(broker, session.key)
    assert review(broker, session.key).verdict == "kept"
    worker.environments.activate(spec.id, worker.destination, Checkout(store="shared"))
    end_retention(broker, session.key)
    assert review(broker, session.key).verdict == "kept"
