"""Opens, answers and lists approval requests, and lists and withdraws grants."""

import json
from typing import Any, Literal, NamedTuple

from hermes_tasks.model.approvals import ApprovalRequest, Choice, Grant
from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store, is_valid_id
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.records import read_records

ANSWERED = "answered"
"""Follows a call's id in a message to its worker, where a reason to cancel the call would otherwise be."""


class ApprovalQuestion(NamedTuple):
    """Identifies a call that needs an approval, and says which rules ask for it."""

    parent: str
    """The id of the top-level call, which may be the call that needs the approval."""
    lease: str
    attempt: str
    id: str
    rules: list[str]
    timeout: float


class HandBack(Message):
    """What Redis keeps of a top-level call that awaits approval, to go on with it or to end it."""

    seconds_left: float | None = None
    """How much of the call's timeout is left."""
    environment: str = ""
    """The id of the environment to keep from expiring."""
    notices: list[str] = []
    failure_value: dict[str, Any] = {}
    denial_value: dict[str, Any] = {}
    reasons: str = ""


class NewRequest(NamedTuple):
    """A request to open, with what is stored beside it."""

    request: ApprovalRequest
    binding: str
    """What the gate compares after the answer, to see that the call would still do the same."""
    hand_back: HandBack | None
    """None for a nested call, which waits in its worker."""


class ApprovalAnswer(NamedTuple):
    """The state of a request. `lua/scripts/ask_approval.lua` explains the choices.

    A worker that has had no reply from Redis uses "unknown".
    """

    choice: (
        Choice | Literal["granted", "timeout", "withdrawn", "waiting", "handed_back", "unasked", "unknown"]
    )
    approver: str = ""
    selections: str = ""
    """The session's tool selections, which may have narrowed while the call waited."""
    binding: str = ""
    seconds_left: float = 0
    waited_seconds: float = 0


def ask(
    store: Store, question: ApprovalQuestion, new: NewRequest | None, *, withdraw: bool
) -> ApprovalAnswer:
    """Check the grants, and open, poll or withdraw a request. This is safe to repeat.

    Without `new`, none is opened. Raise `CallFailedError` if the session has no room for the request.
    """
    choice, *details = store.run(
        "ask_approval",
        parent_id=question.parent,
        lease=question.lease,
        attempt=question.attempt,
        request_id=question.id,
        rules=json.dumps(question.rules),
        request=new.request.model_dump_json() if new else None,
        binding=new.binding if new else None,
        hand_back=new.hand_back.model_dump_json() if new and new.hand_back else None,
        timeout_ms=int(question.timeout * 1000),
        withdraw=withdraw,
    )
    if choice == "overloaded":
        raise limit_error(json.loads(details[0]))
    return ApprovalAnswer(choice, *details[:3], *(it / 1000 for it in details[3:]))


def answer(store: Store, request_id: str, choice: Choice | Literal["timeout"], approver: str) -> bool | None:
    """Answer a request. Return whether the answer counted, or None if there is no such request."""
    if not is_valid_id(request_id):
        return None
    was_first = store.run("answer_approval", request_id=request_id, choice=choice, approver=approver)
    return None if was_first is None else bool(was_first)


def topic(store: Store) -> str:
    """Return the message that a client receives when a request is opened."""
    return store.key("approvals")


def open_request_ids(store: Store, channel: str = "") -> list[str]:
    """Return the ids of the open requests. A `channel` is notified when the next one is opened."""
    return list(store.run("list_open_approvals", channel=channel))


def open_requests(store: Store, ids: list[str] | None = None) -> list[ApprovalRequest]:
    """Return the open requests, or those among `ids` that are still unanswered."""
    records = read_records(store, "approval", open_request_ids(store) if ids is None else ids, "request")
    return [ApprovalRequest.model_validate_json(record["request"]) for record in records.values()]


def requesting_sessions(store: Store, ids: list[str]) -> dict[str, list[str]]:
    """Return for each request the keys of its session and of that session's ancestors."""
    records = read_records(store, "approval", ids, "members")
    return {request_id: record["members"].split() for request_id, record in records.items()}


def list_grants(store: Store) -> list[Grant]:
    """Return all grants, oldest first."""
    return sorted(map(Grant.model_validate_json, store.run("read_grants")), key=lambda grant: grant.time)


def withdraw_grant(store: Store, grant_id: str) -> bool:
    """Remove a grant, and return whether it existed."""
    with store.commands() as commands:
        return is_valid_id(grant_id) and bool(commands.hdel(store.key("grants"), grant_id))
