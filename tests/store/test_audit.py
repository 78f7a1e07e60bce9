"""The audit trail, and the counts and the feed that are read from it."""

import json
from datetime import UTC, datetime

import pytest

from hermes_tasks.store import calls, metrics, sessions
from hermes_tasks.store.feed import CallFeed


def entry(number, call_id, **fields):
    return number, "audit", json.dumps({"id": call_id, "tool": "terminal", "summary": "ls", **fields})


def trail(broker, *fields):
    return [tuple(it[name] for name in fields) for it in broker.audit()]


def test_a_call_has_one_start_and_one_end(broker, worker, session):
    call_id = worker.start(session)
    worker.report(call_id, entry(1, call_id, decision="allow"), entry(2, call_id, decision="allow"))
    worker.finish(call_id, audited={"summary": "ls", "decision": "approve", "approver": "approver"})
    assert trail(broker, "phase", "id", "session", "worker", "decision", "approver", "status") == [
        ("start", call_id, "s", "w", "allow", None, None),
        ("end", call_id, "s", "w", "approve", "approver", "ok"),
    ]


def test_a_call_that_never_ran_is_audited_and_a_sessions_last_call_is_not(broker, worker, session):
    calls.cancel(broker.store, broker.submit(session), "requested")
    assert trail(broker, "phase", "worker", "status") == [("start", None, None), ("end", None, "cancelled")]
    worker.run(session)
    sessions.close_session(broker.store, session.key, "last")
    worker.claim("last")
    assert worker.finish("last")
    assert len(broker.audit()) == 4


def test_nested_calls_are_audited_and_announced_and_are_lost_with_their_worker(broker, worker, session):
    parent = worker.start(session)
    done, unfinished = f"{parent}.1", f"{parent}.2"
    worker.report(parent, entry(1, parent), entry(2, done, status="ok", duration=0.5), entry(3, unfinished))
    worker.leave()
    assert [it for it in trail(broker, "id", "parent_id", "status", "code") if it[2]] == [
        (done, parent, "ok", None),
        (unfinished, parent, "lost", "worker_lost"),
        (parent, None, "lost", "worker_lost"),
    ]
    assert [(it.type, it.call_id) for it in broker.events(parent)[1:-1]] == [
        ("nested_started", done),
        ("nested_finished", done),
        ("nested_started", unfinished),
    ]


@pytest.mark.scripts("count_failures")
def test_failures_are_counted_once_from_the_first_reading_on(broker, worker, session):
    def failures():
        counts = metrics.read(broker.store, worker.queue, {"default": "local"}, []).failures
        return {code: count for (_, code), count in counts.items() if count}

    broker.result(broker.submit(session, timeout=0))
    assert failures() == {}
    broker.result(broker.submit(session, timeout=0))
    parent = worker.start(session)
    worker.report(parent, entry(1, f"{parent}.1"))
    worker.leave()
    assert failures() == failures() == {"queue_timeout": 1, "worker_lost": 1}


def test_the_feed_has_each_change_of_state_once(broker, worker, session):
    feed, call_id = CallFeed(broker.store, datetime.fromtimestamp(0, UTC)), broker.submit(session)
    for status, advance in [("queued", worker.claim), ("running", worker.finish), ("ok", broker.result)]:
        assert [(it.id, it.status) for it in feed.read()] == [(call_id, status)]
        assert list(feed.read()) == []
        advance(call_id)
