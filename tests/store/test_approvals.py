"""Approval requests, their answers, and grants."""

import json
from datetime import UTC, datetime

import pytest

from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.store import approvals, calls, fleet_status, recovery, sessions
from support.waiting import eventually

scripts = pytest.mark.scripts
WEEK = 7 * 24 * 3600


def ask(
    worker, request_id, rules=("rule",), timeout=600, *, opens=True, withdraw=False, attempt="first", **kept
):
    """Ask as a worker does. A top-level call is handed back, with `kept` as its `HandBack`."""
    request = ApprovalRequest(
        id=request_id,
        profile="default",
        session="s",
        tool="terminal",
        arguments={},
        reasons=[],
        text="May it?",
        expires=datetime.now(UTC),
    )
    call_id, is_nested, _ = request_id.partition(".")
    question = approvals.ApprovalQuestion(call_id, worker.lease, attempt, request_id, list(rules), timeout)
    new = approvals.NewRequest(request, "bound", None if is_nested else approvals.HandBack(**kept))
    return approvals.ask(worker.store, question, new if opens else None, withdraw=withdraw)


def hand_back(worker, session, rules=("rule",), timeout=600, **kept):
    call_id = worker.start(session)
    assert ask(worker, call_id, rules, timeout, **kept).choice == "handed_back"
    return call_id


def state(broker, call_id):
    return broker.field("call", call_id, "state")


# A nested call, which waits in its worker


@scripts("ask_approval", "answer_approval", "list_open_approvals")
def test_the_first_answer_to_a_request_counts(broker, worker, session):
    call_id, channel = worker.start(session), broker.key("client")
    nested = f"{call_id}.1"
    to_client, to_worker = broker.listen(channel), broker.listen(worker.queue)
    assert ask(worker, nested, opens=False).choice == "unasked"
    assert approvals.open_request_ids(broker.store, channel) == []
    assert [ask(worker, nested).choice for _ in range(2)] == ["waiting", "waiting"]
    assert to_client() == [approvals.topic(broker.store)]
    assert [it.text for it in approvals.open_requests(broker.store)] == ["May it?"]
    assert approvals.answer(broker.store, nested, "once", "first") is True
    assert approvals.answer(broker.store, nested, "deny", "second") is False
    assert approvals.answer(broker.store, "unknown", "once", "first") is None
    assert to_worker() == [f"{call_id} {approvals.ANSWERED}"]
    answer = ask(worker, nested)
    assert (answer.choice, answer.approver, answer.binding) == ("once", "first", "bound")
    assert (approvals.open_request_ids(broker.store), approvals.list_grants(broker.store)) == ([], [])
    assert [it.type for it in broker.events(call_id)][1:] == ["approval_requested", "approval_answered"]


def test_a_call_frees_its_slot_while_it_waits_for_an_answer(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 1})
    asking, waiting = worker.start(session), broker.submit(session)
    ask(worker, f"{asking}.1")
    assert (broker.is_admitted(asking), broker.queued_in(worker.queue)) == (False, [waiting])
    approvals.answer(broker.store, f"{asking}.1", "once", "")
    assert broker.is_admitted(asking)


def test_a_request_times_out(broker, worker, session):
    nested = f"{worker.start(session)}.1"
    ask(worker, nested, timeout=0)
    assert approvals.open_request_ids(broker.store) == []
    assert approvals.answer(broker.store, nested, "once", "late") is False
    assert ask(worker, nested).choice == "timeout"


@pytest.mark.parametrize("how", ["withdraw", "cancel", "finish", "leave"])
def test_a_request_is_withdrawn_when_its_call_stops_waiting(broker, worker, session, how):
    call_id = worker.start(session)
    nested = f"{call_id}.1"
    ask(worker, nested)
    {
        "withdraw": lambda: ask(worker, nested, withdraw=True),
        "cancel": lambda: calls.cancel(broker.store, call_id, "requested"),
        "finish": lambda: worker.finish(call_id),
        "leave": worker.leave,
    }[how]()
    assert approvals.open_request_ids(broker.store) == []
    assert approvals.answer(broker.store, nested, "always", "late") is False
    assert ask(worker, nested).choice == "withdrawn"
    assert broker.is_admitted(call_id) == (how in ("withdraw", "cancel"))


def test_the_audit_entry_in_redis_has_the_approval_before_the_tool_runs(broker, worker, session):
    call_id = worker.start(session)
    entry = {"id": f"{call_id}.1", "tool": "terminal", "decision": "ask"}
    approved = entry | {"decision": "approve", "approver": "model:small"}
    worker.report(call_id, (1, "audit", json.dumps(entry)), (2, "audit", json.dumps(approved)))
    assert recovery.read_audit_entries(broker.store, call_id) == {entry["id"]: approved}
    assert [it["phase"] for it in broker.audit()] == ["start"]


# A top-level call, which is handed back


def test_a_call_that_is_handed_back_outlives_its_worker_and_starts_once(broker, worker, session):
    call_id = worker.start(session, timeout=5)
    assert ask(worker, call_id, seconds_left=400, notices=["Noted."]).choice == "handed_back"
    assert (broker.is_admitted(call_id), worker.finish(call_id)) == (False, False)
    assert fleet_status.unfinished_calls(broker.store) == {call_id: "running"}
    assert [it["status"] for it in fleet_status.list_calls(broker.store, 10)] == ["running"]
    assert worker.claim(call_id, "duplicate message") == "gone"
    worker.die()
    broker.timings(no_worker_timeout=0)
    assert approvals.answer(broker.store, call_id, "once", "approver") is True
    assert broker.outcome(call_id) is None
    successor = broker.worker("successor")
    claimed = successor.claim(call_id, "second")
    assert (claimed.resumption.notices, claimed.seconds_left, claimed.takeover) == (["Noted."], 400, None)
    assert successor.claim(call_id, "third") == "gone"
    answer = ask(successor, call_id, [], opens=False, attempt="second")
    assert (answer.choice, answer.approver, answer.binding) == ("once", "approver", "bound")
    assert [it.type for it in broker.events(call_id)] == [
        "started",
        "approval_requested",
        "approval_answered",
    ]


def test_a_worker_that_missed_the_reply_leaves_a_second_claim_alone(broker, worker, session):
    call_id = hand_back(worker, session)
    approvals.answer(broker.store, call_id, "once", "")
    assert worker.claim(call_id, "second").id == call_id
    assert (ask(worker, call_id).choice, state(broker, call_id)) == ("handed_back", "running")


def test_the_queue_timeout_counts_from_the_answer(broker, session):
    worker = broker.worker(limits={"queue_timeout": 60})
    prompt, late = hand_back(worker, session), hand_back(worker, session)
    for call_id in (prompt, late):
        broker.admin.hincrby(broker.key("call", call_id), "created", -6 * 24 * 3600 * 1000)
        approvals.answer(broker.store, call_id, "once", "")
    broker.admin.hincrby(broker.key("call", late), "resumed", -61_000)
    assert worker.claim(prompt, "second").id == prompt
    result = broker.result(late)
    assert result.error.details == {"reason": "queue_timeout", "started": False}


@pytest.mark.parametrize(
    ("how", "status", "code"),
    [
        ("cancel", "cancelled", "cancelled"),
        ("close", "cancelled", "cancelled"),
        ("deny", "denied", "approval_denied"),
        ("time out", "denied", "approval_timeout"),
    ],
)
def test_an_awaiting_call_ends_without_a_worker(broker, worker, session, how, status, code):
    environment = worker.create_environment(session)
    kept = {"notices": ["Noted."], "failure_value": {"output": ""}, "environment": environment.id}
    call_id = hand_back(worker, session, timeout=0 if how == "time out" else 600, **kept)
    assert worker.environments.read(environment.id).has_awaiting_calls
    worker.die()
    broker.timings(no_worker_timeout=0)
    {
        "cancel": lambda: calls.cancel(broker.store, call_id, "requested"),
        "close": lambda: sessions.close_session(broker.store, session.key, "last"),
        "deny": lambda: approvals.answer(broker.store, call_id, "deny", "approver"),
        "time out": lambda: None,
    }[how]()
    result = eventually(lambda: broker.result(call_id), "the result")
    assert (result.status, result.error.code, result.error.details["started"]) == (status, code, False)
    assert (result.value["output"], result.notices) == ("", ["Noted."])
    assert approvals.answer(broker.store, call_id, "once", "late") is False
    assert [it["phase"] for it in broker.audit() if it["id"] == call_id] == ["start", "end"]
    assert broker.admin.keys(broker.key("*awaiting")) + broker.admin.keys(broker.key("approvals")) == []
    assert broker.admin.ttl(broker.key("approval", call_id)) <= calls.RESULT_TTL


def test_a_sweep_times_a_request_out_when_no_client_waits(broker, worker, session):
    call_id = hand_back(worker, session, timeout=0)
    worker.heartbeat()
    assert broker.queued_in(worker.queue) == [call_id]


@pytest.mark.parametrize("was_answered", [False, True])
def test_after_a_failover_an_awaiting_call_is_lost_since_it_may_have_run(
    broker, worker, session, was_answered
):
    call_id = hand_back(worker, session)
    if was_answered:
        approvals.answer(broker.store, call_id, "once", "")
    broker.start_new_epoch()
    assert approvals.answer(broker.store, call_id, "once", "") is False
    assert worker.claim(call_id, "second") == "lost"
    assert broker.result(call_id).error.details == {"reason": "broker_reset", "started": True}


def test_past_a_thousand_in_a_session_awaiting_calls_keep_their_slots(broker, session):
    worker = broker.worker(limits={"session": {"concurrent_calls": 1}})
    hand_back(worker, session)
    broker.admin.sadd(broker.key("session", session.key, "awaiting"), *range(998))
    last_free, first_held = hand_back(worker, session), hand_back(worker, session)
    waiting = broker.submit(session)
    assert list(map(broker.is_admitted, (last_free, first_held, waiting))) == [False, True, False]


@pytest.mark.parametrize("suffix", ["", ".1"])
def test_everything_that_a_waiting_call_needs_lasts_for_a_week(broker, worker, suffix):
    child = broker.session("child", root := broker.session())
    environment = worker.create_environment(root)
    call_id = worker.start(child, arguments=f'"{"x" * 20_000}"', idempotency_key="key")
    worker.report(call_id, (1, "audit", f'{{"id": "{call_id}", "tool": "terminal"}}'))
    needed = [
        broker.key(*it)
        for it in [
            ("call", call_id),
            ("call", call_id, "events"),
            ("call", call_id, "audited"),
            ("session", root.key),
            ("session", child.key),
            ("session", root.key, "children"),
            ("session", root.key, "calls"),
            ("session", root.key, "large"),
            ("profile", "default", "large"),
        ]
    ] + [broker.field("call", call_id, "idempotency")]
    for name in needed:  # as in a program that has already waited for a week
        assert broker.admin.expire(name, 60)
    before = set(broker.admin.keys(broker.key("*")))
    ask(worker, call_id + suffix, timeout=WEEK, environment=environment.id)
    created = set(broker.admin.keys(broker.key("*"))) - before
    worker.run(root)  # other calls write to the same keys
    assert [it for it in (*needed, *created) if broker.admin.ttl(it) < WEEK + 13 * 3600] == []
    assert broker.admin.ttl(broker.key("environment", environment.id)) > WEEK
    now = broker.admin.time()[0]
    assert broker.admin.zscore(broker.key("approvals"), call_id + suffix) / 1000 - now == pytest.approx(
        WEEK, 1e-4
    )
    for name in (f"call:{call_id}", f"approval:{call_id}{suffix}"):
        assert broker.admin.zscore(broker.key("results", root.key), name) / 1000 - now > WEEK


# Grants


@scripts("read_grants")
def test_a_sessions_grant_covers_its_children_and_ends_with_it(broker, worker, session):
    child, other = broker.session("child", session), broker.session("other")
    call_id, covered, of_other = (hand_back(worker, it) for it in (session, child, other))
    needs_more = hand_back(worker, child, ["rule", "another"])
    approvals.answer(broker.store, call_id, "session", "approver")
    assert [(it.rule, it.session) for it in approvals.list_grants(broker.store)] == [("rule", "s")]
    assert [state(broker, it) for it in (covered, of_other, needs_more)] == ["queued", "awaiting", "awaiting"]
    assert ask(worker, worker.start(child))[:2] == ("granted", "approver")
    sessions.close_session(broker.store, session.key, "last")
    hand_back(worker, broker.session())
    assert approvals.list_grants(broker.store) == []


def test_a_profiles_grant_answers_open_requests_until_it_is_withdrawn(broker, worker, session):
    first, nested = hand_back(worker, session), f"{worker.start(broker.session('other'))}.1"
    ask(worker, nested)
    approvals.answer(broker.store, first, "always", "approver")
    assert ask(worker, nested)[:2] == ("granted", "approver")
    (grant,) = approvals.list_grants(broker.store)
    assert grant.session is None
    assert approvals.withdraw_grant(broker.store, grant.id)
    hand_back(worker, session)


def test_an_answered_call_goes_on_at_once_and_those_that_its_grant_covers_take_turns(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 1})
    answered, covered = hand_back(worker, session), hand_back(worker, session)
    running, later = worker.start(session), broker.submit(session)
    approvals.answer(broker.store, answered, "always", "approver")
    assert list(map(broker.is_admitted, (answered, covered))) == [True, False]
    worker.claim(answered, "second")
    worker.finish(answered), worker.finish(running)
    assert list(map(broker.is_admitted, (covered, later))) == [True, False]


def test_heartbeats_apply_a_grant_to_the_calls_that_are_too_many_for_its_answer(broker, worker, session):
    answered, covered = hand_back(worker, session), hand_back(worker, session)
    broker.admin.sadd(broker.key("profile", "default", "awaiting"), *range(1000))
    approvals.answer(broker.store, answered, "always", "approver")
    assert broker.admin.scard(broker.key("approvals", "unchecked")) == 801
    for _ in range(5):
        worker.heartbeat()
    assert (state(broker, covered), broker.admin.exists(broker.key("approvals", "unchecked"))) == (
        "queued",
        0,
    )
