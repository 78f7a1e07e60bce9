"""The storage budgets of a session and of a profile."""

import base64
import random

import pytest

from hermes_tasks.model.result import DROPPED_NOTICE
from hermes_tasks.store import sessions

# It compresses to about 600 kB, so that two are past a budget of 1 MiB.
LARGE = base64.b64encode(random.Random(1).randbytes(600_000)).decode()


def stored(broker, member="*"):
    return broker.admin.zscore(broker.key("stored", "default"), member) or 0


def is_dropped(broker, call_id):
    result = broker.result(call_id)
    assert result.status == "ok"
    return result.notices == [DROPPED_NOTICE]


def test_the_totals_are_the_sum_of_the_ledgers_and_fall_with_a_deletion(broker, worker, session):
    other = broker.session("other")
    worker.run(session, LARGE)
    worker.run(broker.session("child", session))
    worker.run(other)
    sizes = broker.admin.hvals(broker.key("results", session.key, "bytes"))
    assert (len(sizes), sum(map(int, sizes))) == (2, stored(broker, session.key))
    assert 600_000 < stored(broker) == stored(broker, session.key) + stored(broker, other.key)
    sessions.delete_session(broker.store, session.key, session.key, "default", "last", only_if_known=True)
    assert stored(broker) == stored(broker, other.key)


def test_a_sweep_takes_expired_entries_out_of_the_totals(broker, worker, session):
    expired, kept = worker.run(session), worker.run(session)
    before = stored(broker)
    broker.admin.zadd(broker.key("results", session.key), {f"call:{expired}": 1})
    broker.admin.zadd(broker.key("expiring"), {f"default {session.key}": 1})
    worker.heartbeat()
    assert broker.admin.hkeys(broker.key("results", session.key, "bytes")) == [f"call:{kept}"]
    assert stored(broker) == before / 2


@pytest.mark.parametrize("level", ["limits", "limits.session"])
def test_unread_results_refuse_new_calls_and_read_ones_are_dropped(broker, session, level):
    budget = {"stored_megabytes": 1}
    worker = broker.worker(limits=budget if level == "limits" else {"session": budget})
    first, second = worker.run(session, LARGE), worker.run(session, LARGE)
    refused = broker.send(broker.new_call(session))
    assert refused.refusal.error.details["limit"] == f"{level}.stored_megabytes"
    worker.run(broker.session("small"))
    assert broker.result(first).value == LARGE
    broker.submit(session)
    assert (is_dropped(broker, first), is_dropped(broker, second)) == (True, False)


def test_a_waiting_call_is_admitted_when_reading_a_result_makes_room(broker, session):
    worker = broker.worker(limits={"session": {"stored_megabytes": 1, "concurrent_calls": 1}})
    first = worker.run(session, LARGE)
    second, waiting = worker.start(session), broker.submit(session)
    worker.finish(second, LARGE)
    assert not broker.is_admitted(waiting)
    broker.result(first)
    assert broker.is_admitted(waiting)


def test_a_large_result_is_not_stored_past_the_ceiling(broker, session):
    worker = broker.worker(limits={"session": {"stored_megabytes": 1}})
    large, small = worker.start(session), worker.start(session)
    worker.run(session)
    broker.admin.zincrby(broker.key("stored", "default"), 20 * 2**20, session.key)
    worker.finish(large, LARGE)
    worker.finish(small)
    assert (is_dropped(broker, large), is_dropped(broker, small)) == (True, False)
