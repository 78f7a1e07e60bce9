"""Approval requests, their answers, and grants."""

from datetime import UTC, datetime

import pytest

from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.store import approvals, calls, sessions

scripts = pytest.mark.scripts


def ask(worker, call_id, rules=("rule",), timeout=600, *, opens=True, withdraw=False):
    request = ApprovalRequest(
        id=call_id,
        profile="default",
        session="s",
        tool="terminal",
        arguments={},
        reasons=[],
        text="May it?",
        expires=datetime.now(UTC),
    )
    question = approvals.ApprovalQuestion(call_id, worker.lease, call_id, list(rules), timeout)
    return approvals.ask(worker.store, question, request if opens else None, withdraw=withdraw)


@scripts("ask_approval", "answer_approval", "list_open_approvals")
def test_the_first_answer_to_a_request_counts(broker, worker, session):
    call_id, channel = worker.start(session), broker.key("client")
    to_client, to_worker = broker.listen(channel), broker.listen(worker.queue)
    assert ask(worker, call_id, opens=False).choice == "unasked"
    assert approvals.open_request_ids(broker.store, channel) == []
    assert [ask(worker, call_id).choice for _ in range(2)] == ["waiting", "waiting"]
    assert to_client() == [approvals.topic(broker.store)]
    assert [it.text for it in approvals.open_requests(broker.store)] == ["May it?"]
    assert approvals.answer(broker.store, call_id, "once", "first") is True
    assert approvals.answer(broker.store, call_id, "deny", "second") is False
    assert approvals.answer(broker.store, "unknown", "once", "first") is None
    assert to_worker() == [f"{call_id} {approvals.ANSWERED}"]
    assert ask(worker, call_id)[:2] == ("once", "first")
    assert (approvals.open_request_ids(broker.store), approvals.list_grants(broker.store)) == ([], [])
    assert [it.type for it in broker.events(call_id)][1:] == ["approval_requested", "approval_answered"]


def test_a_call_frees_its_slot_while_it_waits_for_an_answer(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 1})
    asking, waiting = worker.start(session), broker.submit(session)
    ask(worker, asking)
    assert (broker.is_admitted(asking), broker.queued_in(worker.queue)) == (False, [waiting])
    approvals.answer(broker.store, asking, "once", "")
    assert broker.is_admitted(asking)


def test_a_request_times_out(broker, worker, session):
    call_id = worker.start(session)
    ask(worker, call_id, timeout=0)
    assert approvals.open_request_ids(broker.store) == []
    assert approvals.answer(broker.store, call_id, "once", "late") is False
    assert ask(worker, call_id).choice == "timeout"


@pytest.mark.parametrize("how", ["withdraw", "cancel", "finish", "leave"])
def test_a_request_is_withdrawn_when_its_call_stops_waiting(broker, worker, session, how):
    call_id = worker.start(session)
    ask(worker, call_id)
    {
        "withdraw": lambda: ask(worker, call_id, withdraw=True),
        "cancel": lambda: calls.cancel(broker.store, call_id, "requested"),
        "finish": lambda: worker.finish(call_id),
        "leave": worker.leave,
    }[how]()
    assert approvals.open_request_ids(broker.store) == []
    assert approvals.answer(broker.store, call_id, "always", "late") is False
    assert ask(worker, call_id).choice == "withdrawn"
    assert broker.is_admitted(call_id) == (how in ("withdraw", "cancel"))


@scripts("read_grants")
def test_a_sessions_grant_covers_its_children_and_ends_with_it(broker, worker, session):
    call_id = worker.start(session)
    ask(worker, call_id)
    approvals.answer(broker.store, call_id, "session", "approver")
    assert [(it.rule, it.session) for it in approvals.list_grants(broker.store)] == [("rule", "s")]
    of_child = worker.start(broker.session("child", session))
    assert ask(worker, of_child)[:2] == ("granted", "approver")
    assert ask(worker, of_child, ["rule", "another"]).choice == "waiting"
    assert ask(worker, worker.start(broker.session("other"))).choice == "waiting"
    sessions.close_session(broker.store, session.key, "last")
    assert ask(worker, worker.start(broker.session())).choice == "waiting"
    assert approvals.list_grants(broker.store) == []


def test_a_profiles_grant_answers_open_requests_until_it_is_withdrawn(broker, worker, session):
    first, second = worker.start(session), worker.start(broker.session("other"))
    ask(worker, first)
    ask(worker, second)
    approvals.answer(broker.store, first, "always", "approver")
    assert ask(worker, second)[:2] == ("granted", "approver")
    (grant,) = approvals.list_grants(broker.store)
    assert grant.session is None
    assert approvals.withdraw_grant(broker.store, grant.id)
    assert ask(worker, worker.start(session)).choice == "waiting"
