"""The limits on a session's and a profile's calls, and the order in which waiting calls are admitted."""

import json

import pytest

from hermes_tasks.store import calls, sessions
from support.waiting import eventually

ONE_AT_A_TIME = {"concurrent_calls": 1}


def at_level(level, **limits):
    return {"session": limits} if level == "limits.session" else limits


def refusing_limit(submission):
    assert submission.outcome == "overloaded"
    assert submission.refusal.error.details["retry_after"] >= 1
    return submission.refusal.error.details["limit"]


@pytest.mark.parametrize("level", ["limits", "limits.session"])
def test_a_call_past_the_concurrency_limit_has_no_message_until_a_slot_is_free(broker, session, level):
    worker = broker.worker(limits=at_level(level, concurrent_calls=1))
    running = worker.start(session)
    second, third = broker.submit(session), broker.submit(session)
    assert (broker.queued_in(worker.queue), worker.claim(second)) == ([], "waiting")
    worker.finish(running)
    assert broker.queued_in(worker.queue) == [second]
    assert not broker.is_admitted(third)


def test_sessions_share_a_profiles_slots_in_rotation(broker):
    worker = broker.worker(limits=ONE_AT_A_TIME)
    flood, quiet = broker.session("flood"), broker.session("quiet")
    running = worker.start(flood)
    first, second, third = (broker.submit(flood) for _ in range(3))
    of_quiet = broker.submit(quiet)
    for expected in (first, of_quiet, second, third):
        worker.finish(running)
        running = worker.claim(expected).id


@pytest.mark.parametrize("how", ["cancel", "claim", "read_result", "read_call_events", "close", "delete"])
def test_every_way_to_end_a_call_admits_the_next(broker, session, how):
    worker = broker.worker(limits=ONE_AT_A_TIME)
    first = broker.submit(session, timeout=0 if how in ("claim", "read_result", "read_call_events") else None)
    waiting = broker.submit(broker.session("other"))
    assert not broker.is_admitted(waiting)
    {
        "cancel": lambda: calls.cancel(broker.store, first, "requested"),
        "claim": lambda: worker.claim(first),
        "read_result": lambda: broker.result(first),
        "read_call_events": lambda: broker.events(first),
        "close": lambda: sessions.close_session(broker.store, session.key, "last"),
        "delete": lambda: sessions.delete_session(
            broker.store, session.key, session.key, "default", "last", only_if_known=False
        ),
    }[how]()
    assert broker.queued_in(broker.shared_queue) == [first, waiting]


def test_closing_a_session_admits_none_of_the_calls_that_it_cancels(broker, session):
    broker.worker(limits=ONE_AT_A_TIME)
    first, *waiting = (broker.submit(session) for _ in range(5))
    sessions.close_session(broker.store, session.key, "last")
    assert broker.queued_in(broker.shared_queue) == [first]
    assert {broker.outcome(it) for it in waiting} == {("cancelled", "session_closed")}


@pytest.mark.scripts("publish_manifest")
def test_calls_wait_for_the_first_worker_and_for_a_higher_limit(broker, session):
    first, second = broker.submit(session), broker.submit(session)
    assert not broker.is_admitted(first)
    worker = broker.worker(limits=ONE_AT_A_TIME)
    assert broker.queued_in(broker.shared_queue) == [first]
    worker.publish({"concurrent_calls": 2})
    assert broker.queued_in(broker.shared_queue) == [first, second]


@pytest.mark.parametrize("level", ["limits", "limits.session"])
def test_a_full_line_refuses_a_call_and_frees_its_idempotency_key(broker, session, level):
    worker = broker.worker(limits=at_level(level, concurrent_calls=1, queued_calls=1))
    running, _ = worker.start(session), broker.submit(session)
    refused = broker.send(broker.new_call(session, idempotency_key="k"))
    assert refusing_limit(refused) == f"{level}.queued_calls"
    assert broker.result(refused.id).error == refused.refusal.error
    worker.finish(running)
    assert broker.submit(session, idempotency_key="k") != refused.id


@pytest.mark.parametrize("level", ["limits", "limits.session"])
def test_a_rate_limit_counts_finished_calls_too(broker, session, level):
    worker = broker.worker(limits=at_level(level, calls_per_minute=2))
    worker.run(session)
    worker.run(session)
    assert refusing_limit(broker.send(broker.new_call(session))) == f"{level}.calls_per_minute"


def test_large_arguments_count_until_their_call_ends(broker, session):
    worker = broker.worker(limits={"session": {"argument_megabytes": 1}})
    large = json.dumps("x" * 600_000)
    running = worker.start(session, arguments=large)
    assert refusing_limit(broker.send(broker.new_call(session, large))) == "limits.session.argument_megabytes"
    assert broker.is_admitted(broker.submit(session))
    worker.finish(running)
    assert broker.is_admitted(broker.submit(session, large))


def test_a_call_that_waits_too_long_times_out(broker, session):
    worker = broker.worker(limits=ONE_AT_A_TIME)
    worker.start(session)
    waiting = broker.submit(session)
    worker.publish({**ONE_AT_A_TIME, "queue_timeout": 0.001})
    assert eventually(lambda: broker.outcome(waiting)) == ("timeout", "queue_timeout")


def test_a_call_whose_record_expired_does_not_hold_its_slot(broker, session):
    broker.worker(limits=ONE_AT_A_TIME)
    broker.admin.delete(broker.key("call", broker.submit(session)))
    assert broker.is_admitted(broker.submit(session))
