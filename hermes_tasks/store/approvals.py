"""Opens, answers and lists approval requests, and lists and withdraws grants."""

import json
from typing import Literal, NamedTuple

from hermes_tasks.model.approvals import ApprovalRequest, Choice, Grant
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
    id: str
    rules: list[str]
    timeout: float


class ApprovalAnswer(NamedTuple):
    """The state of a request. `lua/scripts/ask_approval.lua` explains the choices."""

    choice: Choice | Literal["granted", "timeout", "withdrawn", "waiting", "unasked"]
    approver: str = ""
    selections: str = ""
    """The session's tool selections, which may have narrowed while the call waited."""


def ask(
    store: Store, question: ApprovalQuestion, request: ApprovalRequest | None, *, withdraw: bool
) -> ApprovalAnswer:
    """Check the grants, and open, poll or withdraw a request. This is safe to repeat.

    Without `request`, none is opened. Raise `CallFailedError` if the session has no room for the request.
    """
    choice, *details = store.run(
        "ask_approval",
        parent_id=question.parent,
        lease=question.lease,
        request_id=question.id,
        rules=json.dumps(question.rules),
        request=request.model_dump_json() if request else None,
        timeout_ms=int(question.timeout * 1000),
        withdraw=withdraw,
    )
    if choice == "overloaded":
        raise limit_error(json.loads(details[0]))
    return ApprovalAnswer(choice, *details)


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
