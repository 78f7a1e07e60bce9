"""The log through which the snapshot stores learn of deleted sessions."""

import pytest

from hermes_tasks.store import deletions, sessions

scripts = pytest.mark.scripts


def delete(broker, key, *, only_if_known=False):
    return sessions.delete_session(broker.store, key, key, "default", "last", only_if_known=only_if_known)


def pending(broker, key, deletion):
    return sessions.pending_removals(broker.store, key, "default", deletion._replace(places=[]))


def take(worker):
    return deletions.take(worker.store, worker.lease, worker.store_id)


@scripts("take_deletions", "finish_deletions")
def test_each_store_is_told_once_by_one_of_its_workers_even_if_it_comes_later(broker):
    first, second = (broker.worker(name, name, store_id="shared") for name in "ab")
    one, two = delete(broker, "one"), delete(broker, "two")
    assert (second.heartbeat().has_deletions, pending(broker, "one", one)) == (True, (1, 0, True))
    assert ([it.root for it in take(first)], take(second)) == (["one", "two"], [])

    deletions.finish(broker.store, "shared", one.log_entry, [])
    assert (pending(broker, "one", one), pending(broker, "two", two)) == ((0, 0, True), (1, 0, True))
    (left,) = take(second)
    assert (left.root, left.time) == ("two", deletions.read_time(broker.store, "two"))
    deletions.finish(broker.store, "shared", two.log_entry, [])
    deletions.finish(broker.store, "shared", one.log_entry, [])  # from a worker that was frozen
    assert (first.heartbeat().has_deletions, take(first)) == (False, [])

    assert len(take(broker.worker("late", "late", store_id="other"))) == 2


def test_nobody_waits_for_a_store_that_is_down_or_has_no_worker(broker, session):
    worker = broker.worker(store_id="shared")
    worker.create_environment(session)
    worker.heads.record_snapshots(session.key, "away", 60)
    deletion = delete(broker, session.key)
    assert "away" in take(worker)[0].stores
    assert pending(broker, session.key, deletion) == (1, 1, True)
    worker.heartbeat("down")
    assert pending(broker, session.key, deletion) == (0, 2, True)


def test_a_session_that_redis_does_not_know_counts_as_deleted_once_a_store_has_found_it(broker):
    worker = broker.worker(store_id="shared")
    asked = {key: delete(broker, key, only_if_known=True) for key in ("found", "misspelled")}
    found, misspelled = take(worker)
    assert (found.only_if_found, deletions.read_time(broker.store, "found")) == (True, None)
    deletions.finish(broker.store, "shared", misspelled.id, [found])
    assert [pending(broker, *it) for it in asked.items()] == [(0, 0, True), (0, 0, False)]


@scripts("record_store_move")
def test_a_move_renames_only_the_store_that_it_is_from(broker, worker, session):
    worker.create_environment(session)
    worker.heads.record_snapshots(session.key, "old", 60)
    worker.heads.record_move(session.key, "other", "wrong")
    worker.heads.record_move(session.key, "old", "new")
    worker.heads.record_move("deleted", "old", "new")
    assert (worker.heads.read(session.key).snapshots_store, worker.heads.read("deleted").exists) == (
        "new",
        False,
    )
