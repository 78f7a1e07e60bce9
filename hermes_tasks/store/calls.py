"""Submits, claims, reports on, finishes and cancels calls."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import Field

from hermes_tasks.broker.messages import TASK_NAMES, build_revoke_message, control_channel
from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import StoreError
from hermes_tasks.model.result import Message, Result
from hermes_tasks.store.aborting import abort, abort_on_error
from hermes_tasks.store.archive import Archive, build_archive
from hermes_tasks.store.connection import ForbiddenError, Store, is_valid_id, make_digest
from hermes_tasks.store.limits import limit_error

RESULT_TTL = 3600
"""As in `lua/lib/keys.lua`."""
MAX_TIMEOUT = 8 * 24 * 3600
"""An unfinished call's record expires after this long: `UNFINISHED_TTL` in `lua/lib/keys.lua`."""


@dataclass(frozen=True)
class NewCall:
    """A call that a client is about to submit."""

    id: str
    session: str
    """The calling session's key."""
    profile: str
    tool: str
    arguments: str
    """As JSON."""
    operation: str = "tool"
    """A key of `OPERATIONS` in `execution/operations.py`."""
    is_audited: bool = True
    """The record has this because a call can end, and be audited, without ever reaching a worker."""
    timeout: float | None = None
    idempotency_key: str | None = None
    refusal: Result | None = None
    """The result of a call that the client has already refused. Such a call is only stored and audited."""
    proposal: str = ""
    """The id of the proposal that the call applies."""
    gateway: str = ""
    """The client's channel, if the client has the session's gateway tools."""


class ProposedCall(NamedTuple):
    """A call that a program has proposed, to be stored with the program's result."""

    id: str
    tool: str
    arguments: bytes
    binding: str
    """What the gate compares when the proposal is applied, to see that it would still do the same."""
    rendered: bytes
    """The masked `arguments` and `text` that a person reviews, as JSON."""


class Report(NamedTuple):
    """An event or an audit entry of a running call. Reports are numbered so that repeats can be skipped."""

    number: int
    kind: str
    data: str | bytes


@dataclass
class CpuTime:
    """The CPU time that is stored with a call's result, for its session's usage."""

    environment_id: str | None = None
    environment_ms: int = 0
    """The environment's total, which includes its other calls and its background processes."""
    engine_ms: int = 0
    """What the call's JavaScript program has used on the worker."""


class ClaimedSession(Message):
    """The session of a claimed call.

    The fields are those of the root session, which has the environment, unless they say otherwise.
    """

    key: str
    token: str
    name: str
    secret: str
    cwd: str | None = None
    image: str | None = None
    env: str | None = Field(None, repr=False)
    """The session's own environment variables, as JSON."""
    environment: str | None = None
    """The id of the current environment."""
    session_ref: str
    """The calling session's key and token, joined by a dot."""
    selections: str
    """The tool selections of the calling session and its ancestors, for `parse_selections`."""
    last_environment: str | None = None
    """The environment that the calling session last used, or "forgotten" if its record was lost."""
    gateway_tools: str | None = None
    """The digest of the gateway tools' listings."""


class Takeover(Message):
    """What is known of a call that an earlier worker has begun. `lua/lib/recovery.lua` has the details."""

    first_attempt: str
    """The `attempt` of the claim that started the call."""
    reattach_seconds: float
    notices: list[str] = []
    unstarted_ids: list[str] = []
    """Nested calls that have certainly not started."""
    unstarted_after: int | None = None
    """No nested call with a higher number has started. It is None if that is not known."""


class Resumption(Message):
    """What is known of a call that was handed back to await approval, and has had its answer."""

    elapsed_seconds: float
    """The time since its first claim."""
    notices: list[str] = []


class ClaimedCall(Message):
    """A call that a worker has claimed and must now run."""

    id: str
    lease: str
    attempt: str
    """A random token that identifies this claim. No guest learns it."""
    environment: str | None = None
    """The environment that the call's record names. It must name any other before the call uses that."""
    takeover: Takeover | None = None
    resumption: Resumption | None = None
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
    """Why the call has been cancelled, if that happened before a repeated claim."""
    seconds_left: float | None = None
    waited_seconds: float = 0
    shows_notices: bool = True
    """Whether a model sees the notices of the call's result."""
    other_copies: list[str] = []
    """The workers that hold an older copy of the session's files, if the session has yet to be told."""
    restore_notice: str | None = None
    """What the session has yet to be told about a restore of its files."""


class Submission(NamedTuple):
    """What became of a submit.

    sent        The call is stored, and is queued or waits for a slot.
    known       The call was stored before, or has been stored as already finished.
    overloaded  A limit refused the call.
    conflict    The idempotency key stands for a call with another tool or other arguments.
    no_session  The session is not open. Nothing is stored.
    late        The submit reached Redis after `not_after`. Nothing is stored.
    """

    outcome: Literal["sent", "known", "overloaded", "conflict", "no_session", "late"]
    id: str
    """The id of the call. With an idempotency key it may be that of an earlier call."""
    refusal: Result | None
    """The result of an overloaded call."""


def submit(store: Store, call: NewCall, waiter: str, not_after: int, unanswered_epoch: str) -> Submission:
    """Store a call, and queue it if it gets a slot. This is safe to repeat.

    `waiter` is a channel to notify when the call finishes. `not_after` is the time, on Redis's clock, after
    which the call must not be stored. If an earlier attempt got no reply, `unanswered_epoch` is the epoch
    that it may have reached.
    """
    tool = shorten(call.tool, 200)
    refusal = build_archive(call.refusal) if call.refusal else None
    idempotency_key = _digest_idempotency_key(call)
    with abort_on_error(store, call.id):
        outcome, call_id, epoch, server_time, exceeded_limit = store.run(
            "submit",
            call_id=call.id,
            session_key=call.session,
            task=call.tool if call.tool in TASK_NAMES else "call_tool",
            label=repr({"tool": tool, "profile": call.profile}),
            tool=tool,
            operation=call.operation,
            is_audited_operation=call.is_audited,
            arguments=call.arguments,
            timeout_ms=None if call.timeout is None else math.ceil(call.timeout * 1000),
            idempotency_key=idempotency_key,
            content_digest=make_digest(call.tool, call.arguments) if idempotency_key else None,
            proposal_id=call.proposal,
            gateway_channel=call.gateway,
            waiter_channel=waiter,
            refusal_outline=refusal.outline if refusal else None,
            refusal_packed=refusal.packed if refusal else None,
            not_after=not_after,
            unanswered_epoch=unanswered_epoch,
        )
    store.record_clock(epoch, server_time)
    result = limit_error(json.loads(exceeded_limit)).result() if exceeded_limit else None
    return Submission(outcome, call_id, result)


def _digest_idempotency_key(call: NewCall) -> str | None:
    if call.proposal:  # this has one part more, so no caller's key can collide with it
        return make_digest(call.session, "proposal", call.proposal)
    if call.idempotency_key is not None:
        return make_digest(call.session, call.idempotency_key)
    return None


def claim(
    store: Store, call_id: str, lease: str, attempt: str, notice_operations: Iterable[str]
) -> ClaimedCall | str:
    """Claim a queued or orphaned call, or return why this worker may not. See `lua/scripts/claim.lua`."""
    try:
        outcome, *claimed = store.run(
            "claim",
            call_id=call_id,
            lease=lease,
            attempt=attempt,
            notice_operations=" ".join(notice_operations),
        )
    except StoreError:
        return abort(store, call_id, lease) or "gone"
    if outcome != "claimed":
        return str(outcome)
    arguments, record = claimed
    return ClaimedCall(lease=lease, attempt=attempt, arguments=arguments, **json.loads(record))


def report(store: Store, call_id: str, lease: str, reports: Iterable[Report]) -> bool:
    """Store a running call's events and audit entries. This is safe to repeat.

    Return False if Redis no longer has the lease.
    """
    return bool(store.run("report", call_id=call_id, lease=lease, reports=reports) != 0)


def finish(
    store: Store,
    call_id: str,
    lease: str,
    result: Result | Archive,
    audited: dict[str, Any] | None = None,
    proposed: Iterable[ProposedCall] = (),
    reports: Sequence[Report] = (),
    cpu_time: CpuTime | None = None,
) -> bool:
    """Store a call's result, its last audit entry, its proposals and its remaining reports.

    Return False if the call is no longer running under this lease, or if the script failed and the call
    was aborted.
    """
    archive = build_archive(result) if isinstance(result, Result) else result
    cpu_time = cpu_time or CpuTime()
    try:
        was_stored = store.run(
            "finish",
            call_id=call_id,
            lease=lease,
            status=archive.status,
            outline=archive.outline,
            packed=archive.packed,
            message=archive.message,
            audit_entry=json.dumps(audited) if audited else None,
            has_all_output=archive.has_all_output,
            environment_id=cpu_time.environment_id,
            environment_cpu_ms=cpu_time.environment_ms,
            engine_cpu_ms=cpu_time.engine_ms,
            reports=reports,
            proposals=proposed,
        )
    except StoreError:
        abort(store, call_id, lease)
        return False
    return bool(was_stored)


def call_for_proposal(store: Store, proposal_id: str, call_id: str) -> NewCall | str | None:
    """Return a new call that would apply a proposal.

    If the proposal has been applied, return the id of the call that did so. If there is no such proposal,
    return None.
    """
    if not is_valid_id(proposal_id):
        return None
    proposal = store.run("read_proposal", proposal_id=proposal_id)
    if proposal is None:
        return None
    session, profile, tool, arguments, applied_by = proposal
    return applied_by or NewCall(call_id, session, profile, tool, arguments, proposal=proposal_id)


def cancel(store: Store, call_id: str, reason: str, *, revoke: bool = False) -> bool:
    """Cancel a call, and return whether it was still unfinished.

    With `revoke`, also broadcast Celery's revoke. That stops nothing, and is only for Celery's tools to see.
    """
    exchange = store.address.namespace
    try:
        was_unfinished = store.run(
            "cancel",
            call_id=call_id,
            reason=reason,
            revoke_channel=control_channel(store.address, exchange) if revoke else None,
            revoke_message=build_revoke_message(exchange, call_id) if revoke else None,
        )
    except ForbiddenError:  # the call is not damaged, and this user may not end it
        raise
    except StoreError:
        if abort(store, call_id) is None:  # the call is running, and its worker may not have been told
            raise
        return True
    return bool(was_unfinished)


def exists(store: Store, call_id: str) -> bool:
    with store.commands() as commands:
        return is_valid_id(call_id) and bool(commands.exists(store.key("call", call_id)))
