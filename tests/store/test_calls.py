"""Submitting, claiming, reporting on, finishing and cancelling a call."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks.broker.messages import control_channel, parse_revoked_ids
from hermes_tasks.model.errors import BrokerUnavailableError, StoreError
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.store import calls, events, sessions
from hermes_tasks.store.archive import GAP_NOTICE, build_archive, encode_output_event
from hermes_tasks.store.arguments import fetch_arguments
from support.store import session_ref

scripts = pytest.mark.scripts


def progress(number, message):
    return calls.Report(number, "progress", json.dumps({"message": message}))


@scripts("submit")
def test_a_submit_stores_the_record_and_sends_one_message_however_often_it_is_repeated(
    broker, worker, session
):
    call = broker.new_call(session, '{"command": "true"}')
    assert [broker.send(call).outcome for _ in range(2)] == ["sent", "known"]
    (message,) = broker.messages(broker.shared_queue)
    assert (message["id"], message["task"], message["profile"]) == (call.id, "call_tool", "default")
    record = broker.admin.hgetall(broker.key("call", call.id))
    assert (record["state"], record["arguments"], record["name"]) == ("queued", call.arguments, "s")
    assert not {"deadline", "idempotency", "digest", "proposal", "gateway"} & set(record)


def test_an_idempotency_key_stands_for_its_first_call_in_one_session(broker, worker, session):
    first = broker.submit(session, idempotency_key="k")
    assert broker.send(broker.new_call(session, idempotency_key="k"))[:2] == ("known", first)
    assert broker.send(broker.new_call(session, '{"a": 1}', idempotency_key="k"))[:2] == ("conflict", first)
    other = broker.submit(broker.session("other"), idempotency_key="k")
    assert broker.queued_in(broker.shared_queue) == [first, other]
    worker.claim(first)
    worker.finish(first)
    assert broker.send(broker.new_call(session, idempotency_key="k"))[:2] == ("known", first)


@pytest.mark.parametrize("outcome", ["late", "no_session"])
def test_a_late_call_and_one_of_a_closed_session_are_not_stored(broker, worker, session, outcome):
    if outcome == "no_session":
        sessions.close_session(broker.store, session.key, "last")
    call = broker.new_call(session)
    submission = broker.send(call, not_after=1) if outcome == "late" else broker.send(call)
    assert submission.outcome == outcome
    assert not calls.exists(broker.store, call.id)


def test_a_call_that_the_client_refused_is_stored_as_finished_and_audited(broker, worker, session):
    refusal = CallFailedError("tool_unavailable", "No such tool.").result()
    submission = broker.send(broker.new_call(session, refusal=refusal))
    assert broker.result(submission.id) == refusal
    assert broker.queued_in(broker.shared_queue) == []
    assert [(it["phase"], it["decision"]) for it in broker.audit()] == [("start", "deny"), ("end", "deny")]


@scripts("claim")
def test_a_claim_returns_the_call_with_its_session(broker, worker):
    root = broker.session(cwd="/project")
    child = broker.session("child", root)
    claimed = worker.claim(broker.submit(child, '{"é": 1}', timeout=500))
    assert (claimed.tool, claimed.operation, claimed.arguments) == ("terminal", "tool", '{"é": 1}')
    assert (claimed.caller, claimed.session.session_ref) == ("child", session_ref(child))
    assert (claimed.session.key, claimed.session.cwd) == (root.key, "/project")
    assert 400 < claimed.seconds_left <= 500
    assert [(it.type, it.worker) for it in broker.events(claimed.id)] == [("started", "w")]


def test_only_one_of_many_claims_succeeds(broker, session):
    rivals = [broker.worker(f"w{number}") for number in range(4)]
    call_id = broker.submit(session)
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda it: rivals[it % 4].claim(call_id, f"attempt{it}"), range(8)))
    assert replies.count("gone") == 7
    assert [it.type for it in broker.events(call_id)] == ["started"]


def test_a_worker_that_missed_the_reply_can_repeat_its_claim(broker, worker, session):
    call_id = worker.start(session)
    assert worker.claim(call_id, "first").id == call_id
    assert worker.claim(call_id, "second") == "gone"
    worker.finish(call_id)
    assert worker.claim(call_id, "first") == "ok"
    assert [it.type for it in broker.events(call_id)] == ["started", "finished"]


def test_a_call_past_its_deadline_does_not_start(broker, worker, session):
    call_id = broker.submit(session, timeout=0)
    assert worker.claim(call_id) == "timeout"
    assert broker.outcome(call_id) == ("timeout", "deadline")


def test_large_arguments_stay_in_redis_until_they_are_fetched(broker, worker, session):
    arguments = json.dumps({"content": "x" * 100_000})
    claimed = worker.claim(broker.submit(session, arguments))
    assert (claimed.arguments, claimed.large_arguments_size) == ("", len(arguments))
    assert fetch_arguments(broker.store, claimed.id).text() == arguments
    worker.finish(claimed.id)
    assert fetch_arguments(broker.store, claimed.id) is None


@scripts("report", "read_call_events")
def test_reports_are_stored_once_and_in_order(broker, worker, session):
    call_id = worker.start(session)
    output = (2, "stdout", encode_output_event(0, "é" * 1000, with_text=True))
    worker.report(call_id, progress(1, "a"), output)
    worker.report(call_id, output, progress(3, "b"))
    broker.worker("other").report(call_id, progress(4, "not its call"))
    started, first, printed, last = broker.events(call_id)
    assert (first.message, printed.text, last.message) == ("a", "é" * 1000, "b")
    assert broker.events(call_id, started.cursor) == [first, printed, last]


def test_a_reader_that_found_no_event_is_notified_once(broker, worker, session):
    call_id, channel = worker.start(session), broker.key("client")
    received = broker.listen(channel)
    (started,) = broker.events(call_id)
    assert events.read_call_events(broker.store, call_id, channel, started.cursor).events == []
    worker.report(call_id, progress(1, "a"))
    worker.report(call_id, progress(2, "b"))
    assert received() == [events.call_topic(broker.store, call_id)]


@scripts("finish", "read_result")
def test_a_finish_stores_the_result_and_sends_it_to_the_waiter(broker, worker, session):
    channel = broker.key("client")
    received = broker.listen(channel)
    call_id = broker.send(broker.new_call(session), channel).id
    worker.claim(call_id)
    assert events.read_result(broker.store, call_id, channel).state == "unfinished"
    assert worker.finish(call_id, {"answer": 42})
    (message,) = received()
    topic, _, text = message.partition(" ")
    assert topic == events.result_topic(broker.store, call_id)
    assert Result.model_validate_json(text).value == broker.result(call_id).value == {"answer": 42}
    assert worker.heartbeat().running == {}
    assert broker.field("call", call_id, "arguments") is None
    assert events.read_result(broker.store, "unknown", channel).state == "gone"


def test_only_the_first_finish_of_the_claiming_worker_counts(broker, worker, session):
    call_id = worker.start(session)
    assert not broker.worker("other").finish(call_id, "wrong worker")
    assert worker.finish(call_id, "first")
    assert not worker.finish(call_id, "second")
    assert broker.result(call_id).value == "first"


def test_events_keep_their_cursors_when_they_move_into_the_result(broker, worker, session):
    call_id = worker.start(session)
    worker.report(call_id, (1, "stdout", encode_output_event(0, "one", with_text=True)))
    before = broker.events(call_id)
    archive = build_archive(Result(status="ok"), {"stdout": ["one", "two"]}, has_all_output=True)
    last = [calls.Report(2, "stdout", encode_output_event(3, "two", with_text=False))]
    calls.finish(broker.store, call_id, worker.lease, archive, reports=last)
    *same, printed, finished = broker.events(call_id)
    assert (same, printed.text, finished.type) == (before, "two", "finished")
    assert not broker.admin.exists(broker.key("call", call_id, "events"))


@scripts("cancel")
def test_a_cancel_ends_a_queued_call(broker, worker, session):
    call_id = broker.submit(session)
    assert calls.cancel(broker.store, call_id, "requested")
    assert worker.claim(call_id) == "cancelled"
    assert broker.result(call_id).error.details == {"reason": "requested", "started": False}


def test_a_cancel_of_a_running_call_tells_its_worker_the_first_reason(broker, worker, session):
    call_id, received = worker.start(session), broker.listen(worker.queue)
    assert calls.cancel(broker.store, call_id, "requested")
    assert calls.cancel(broker.store, call_id, "revoked")
    assert received() == [f"{call_id} requested"]
    assert worker.heartbeat().running == {call_id: "requested"}
    assert broker.result(call_id) is None


def test_a_revoke_is_broadcast_only_for_an_unfinished_call(broker, worker, session):
    received = broker.listen(control_channel(broker.store.address, broker.namespace))
    finished, queued = worker.run(session), broker.submit(session)
    assert not calls.cancel(broker.store, finished, "requested", revoke=True)
    assert calls.cancel(broker.store, queued, "requested", revoke=True)
    assert list(map(parse_revoked_ids, received())) == [[queued]]


@scripts("abort")
def test_a_call_on_which_a_script_fails_is_lost_and_frees_its_slot(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 1})
    running, waiting = worker.start(session), broker.submit(session)
    broker.damage("audit", "default")
    assert not worker.finish(running)
    assert broker.outcome(running) == ("lost", "store_error")
    assert broker.queued_in(worker.queue) == [waiting]


def test_a_submit_that_fails_frees_its_idempotency_key(broker, worker, session):
    broker.damage("recent")
    with pytest.raises(StoreError, match="WRONGTYPE"):
        broker.submit(session, idempotency_key="k")
    broker.admin.delete(broker.key("recent"))
    call_id = broker.submit(session, idempotency_key="k")
    assert broker.queued_in(broker.shared_queue) == [call_id]


def test_a_full_redis_refuses_new_work_and_finishes_accepted_work(broker, worker, session):
    call_id = broker.submit(session)
    broker.admin.config_set("maxmemory", 1)
    try:
        with pytest.raises(BrokerUnavailableError, match="is full"):
            broker.submit(session)
        with pytest.raises(BrokerUnavailableError, match="is full"):
            broker.session("new")
        worker.claim(call_id)
        worker.report(call_id, progress(1, "left out"))
        assert worker.finish(call_id)
    finally:
        broker.admin.config_set("maxmemory", "2gb")
    result = broker.result(call_id)
    assert (result.value, result.notices) == ("done", [GAP_NOTICE])
