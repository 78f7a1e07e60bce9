"""A call's record: storing it, claiming it, reporting on it and cancelling it."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

from hermes_tasks.broker.messages import TASK_NAMES, build_revoke_message, control_channel
from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import StoreError
from hermes_tasks.model.result import Message, Result
from hermes_tasks.store.aborting import abort, abort_on_error
from hermes_tasks.store.archive import Archive, build_archive
from hermes_tasks.store.connection import ForbiddenError, Store, is_valid_id, make_digest
from hermes_tasks.store.limits import limit_error

RESULT_TTL = 3600
MAX_TIMEOUT = 24 * 3600
"""Both as in `lua/lib/common.lua`."""


@dataclass(frozen=True)
class NewCall:
    id: str
    session: str
    profile: str
    tool: str
    arguments: str
    operation: str = "tool"
    """A key of `OPERATIONS` in `execution/operations.py`."""
    is_audited: bool = True
    """The record has this because a call can end, and be audited, without ever reaching a worker."""
    timeout: float | None = None
    idempotency_key: str | None = None
    refusal: Result | None = None
    """For a call that is over before it is sent."""
    proposal: str = ""
    """The one that it applies."""
    gateway: str = ""
    """The channel of its client, if that has the session's gateway tools."""


class ProposedCall(NamedTuple):
    id: str
    tool: str
    arguments: bytes
    binding: str


class Report(NamedTuple):
    """An event or an audit entry. A call's reports are numbered in order, so that a repeat can be told."""

    number: int
    kind: str
    data: str | bytes


class ClaimedSession(Message):
    """A call's root session, which has the environment, with what is particular to the calling one."""

    key: str
    token: str
    name: str
    secret: str
    cwd: str | None = None
    image: str | None = None
    environment: str | None = None
    session_ref: str
    """The calling session's key and token."""
    selections: str
    """The calling session's, and those of all that it was delegated from."""
    last_environment: str | None = None
    """The environment that the calling session last used."""
    gateway_tools: str | None = None
    """The digest of their listings."""


class ClaimedCall(Message):
    id: str
    profile: str
    tool: str
    operation: str
    arguments: str
    large_arguments_size: int = 0
    """The size of arguments that are too large to come with the claim. `arguments` is then empty."""
    session: ClaimedSession
    caller: str
    """The calling session's name."""
    proposal: str | None = None
    binding: str | None = None
    cancel: str | None = None
    seconds_left: float | None = None
    waited_seconds: float = 0
    other_copies: list[str] = []
    """The workers that hold an older copy of the session's files, if it has yet to be told."""


class Submission(NamedTuple):
    outcome: Literal["sent", "known", "overloaded", "conflict", "no_session", "late"]
    id: str
    """Of the call that it concerns, which with an idempotency key may be an earlier one."""
    refusal: Result | None


def submit(store: Store, call: NewCall, waiter: str, not_after: int, unanswered_epoch: str) -> Submission:
    """`lua/scripts/submit.lua` explains the last two."""
    # No key of a caller's can be that of a proposal, which has more parts.
    key = ["proposal", call.proposal] if call.proposal else [call.idempotency_key or ""]
    keyed = bool(call.proposal) or call.idempotency_key is not None
    tool, refusal = shorten(call.tool, 200), call.refusal and build_archive(call.refusal)
    with abort_on_error(store, call.id):
        outcome, call_id, epoch, now, *past = store.run(
            "submit",
            call.id,
            call.session,
            call.tool if call.tool in TASK_NAMES else "call_tool",
            repr({"tool": tool, "profile": call.profile}),
            tool,
            call.operation,
            call.arguments,
            "" if call.timeout is None else math.ceil(call.timeout * 1000),
            make_digest(call.session, *key) if keyed else "",
            make_digest(call.tool, call.arguments) if keyed else "",
            refusal.outline if refusal else "",
            waiter,
            not_after,
            unanswered_epoch,
            call.proposal,
            call.gateway,
            refusal.packed if refusal else "",
            int(call.is_audited),
        )
    store.record_clock(epoch, now)
    return Submission(outcome, call_id, limit_error(json.loads(past[0])).result() if past else None)


def claim(
    store: Store, call_id: str, lease: str, attempt: str, notice_operations: Iterable[str]
) -> ClaimedCall | str:
    """Gives the call, or why it is not this worker's to run: its final status, or where it is."""
    try:
        outcome, *claimed = store.run("claim", call_id, lease, attempt, " ".join(notice_operations))
    except StoreError:
        return abort(store, call_id, lease) or "gone"
    if outcome != "claimed":
        return str(outcome)
    arguments, record = claimed
    return ClaimedCall(arguments=arguments, **json.loads(record))


def report(store: Store, call_id: str, lease: str, reports: Iterable[Report]) -> None:
    """Stores a running call's events and audit entries. It is safe to repeat."""
    store.run("report", call_id, lease, *chain(*reports))


def finish(
    store: Store,
    call_id: str,
    lease: str,
    result: Result | Archive,
    audited: dict[str, Any] | None = None,
    proposed: Iterable[ProposedCall] = (),
    reports: Sequence[Report] = (),
) -> bool:
    """`lua/scripts/finish.lua` explains it. Says whether the call was still this lease's."""
    archive = build_archive(result) if isinstance(result, Result) else result
    try:
        return bool(
            store.run(
                "finish",
                call_id,
                lease,
                archive.status,
                archive.outline,
                archive.packed,
                archive.message,
                json.dumps(audited) if audited else "",
                int(archive.has_all_output),
                len(reports),
                *chain(*reports, *proposed),
            )
        )
    except StoreError:
        abort(store, call_id, lease)
        return False


def call_for_proposal(store: Store, proposal_id: str, call_id: str) -> NewCall | str | None:
    """The call that would apply it, or the id of the one that has, or None if there is no such proposal."""
    if not is_valid_id(proposal_id) or (found := store.run("read_proposal", proposal_id)) is None:
        return None
    session, profile, tool, arguments, applied = found
    return applied or NewCall(call_id, session, profile, tool, arguments, proposal=proposal_id)


def cancel(store: Store, call_id: str, reason: str, *, revoke: bool = False) -> bool:
    """Whether the call was still unfinished. A `revoke` is only for Celery's own tools to see."""
    exchange = store.address.namespace
    broadcast = (
        (control_channel(store.address, exchange), build_revoke_message(exchange, call_id)) if revoke else ()
    )
    try:
        return bool(store.run("cancel", call_id, reason, *broadcast))
    except ForbiddenError:  # the call is sound, and this user may not end it
        raise
    except StoreError:
        if abort(store, call_id) is None:  # it is running, and may not have been told
            raise
        return True


def exists(store: Store, call_id: str) -> bool:
    with store.commands() as commands:
        return is_valid_id(call_id) and bool(commands.exists(store.key("call", call_id)))
