"""Approval requests, their answers, and grants."""

import json
from typing import Literal, NamedTuple

from hermes_tasks.model.approvals import ApprovalRequest, Choice, Grant
from hermes_tasks.store.connection import Store, is_valid_id
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.records import read_records

ANSWERED = "answered"
"""What a worker hears after a call's id, in place of a reason to cancel it."""


class ApprovalQuestion(NamedTuple):
    parent: str
    """The top-level call, which may be the one that asks."""
    lease: str
    id: str
    rules: list[str]
    seconds: float


class ApprovalAnswer(NamedTuple):
    choice: Choice | Literal["granted", "timeout", "withdrawn", "waiting", "unasked"]
    approver: str = ""
    selections: str = ""


def ask(
    store: Store, question: ApprovalQuestion, request: ApprovalRequest | None, *, withdraws: bool
) -> ApprovalAnswer:
    """`lua/scripts/ask_approval.lua` explains it."""
    text = request.model_dump_json() if request else ""
    parent, lease, request_id, rules, seconds = question
    reply = store.run(
        "ask_approval",
        parent,
        lease,
        request_id,
        json.dumps(rules),
        text,
        int(seconds * 1000),
        int(withdraws),
    )
    if reply[0] == "overloaded":
        raise limit_error(json.loads(reply[1]))
    return ApprovalAnswer(*reply)


def answer(store: Store, request_id: str, choice: Choice | Literal["timeout"], approver: str) -> bool | None:
    """Whether it was the first, or None if there is no such request."""
    was_first = (
        store.run("answer_approval", request_id, choice, approver) if is_valid_id(request_id) else None
    )
    return None if was_first is None else bool(was_first)


def topic(store: Store) -> str:
    return store.key("approvals")


def open_request_ids(store: Store, channel: str = "") -> list[str]:
    return list(store.run("list_open_approvals", channel))


def open_requests(store: Store, ids: list[str] | None = None) -> list[ApprovalRequest]:
    records = read_records(store, "approval", open_request_ids(store) if ids is None else ids, "request")
    return [ApprovalRequest.model_validate_json(it["request"]) for it in records.values()]


def requesting_sessions(store: Store, ids: list[str]) -> dict[str, list[str]]:
    """For each request, the keys of its session and of those above it."""
    return {key: it["members"].split() for key, it in read_records(store, "approval", ids, "members").items()}


def list_grants(store: Store) -> list[Grant]:
    return sorted(map(Grant.model_validate_json, store.run("read_grants")), key=lambda it: it.time)


def withdraw_grant(store: Store, grant_id: str) -> bool:
    with store.commands() as commands:
        return is_valid_id(grant_id) and bool(commands.hdel(store.key("grants"), grant_id))
