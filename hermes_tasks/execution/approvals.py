"""Gets a call approved: by an earlier grant, by a model, or by a person."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.call_state import CallState, unique_reasons
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.masking.secret_assignments import make_approval_finder
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.policy import descriptions, smart
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.findings import Finding
from hermes_tasks.store import approvals
from hermes_tasks.store.approvals import ApprovalAnswer, ApprovalQuestion
from hermes_tasks.store.connection import Store
from hermes_tasks.tools.context import ToolContext

NO_WAY_AROUND = "Do not try to get the same effect in another way."
_MEMORY_PER_RENDERED_BYTE = 20
_BuildRequest = Callable[[], AbstractContextManager[ApprovalRequest]]
"""A request can be large, so it is built each time that it is sent, and is not kept during the wait."""


class ApprovalWaiter:
    """Asks for approval on behalf of one top-level call and the calls nested in it."""

    def __init__(self, store: Store, active_calls: ActiveCalls, recorder: CallRecorder) -> None:
        self._store = store
        self._active_calls = active_calls
        self._call_id = recorder.call_id
        self._lease_id = recorder.lease_id

    def ask(
        self, state: CallState, tool: Tool[ToolContext], accepted: AcceptedCall, findings: list[Finding]
    ) -> ApprovalAnswer:
        """Return the answer of a grant, of the approval model or of a person, trying them in that order.

        While it waits, the call's deadlines are paused and the call uses no concurrency slot.
        """
        context = state.context
        timeout = context.profile.approvals.timeout
        rules = [it.rule for it in findings]
        question = ApprovalQuestion(self._call_id, self._lease_id, context.id, rules, timeout)
        answer = self._poll(context, question)
        if answer.choice == "granted":
            return answer
        with context.cancel_scope.pause_deadlines(), context.suspension.suspended():
            rendered = state.render(tool, accepted, findings, can_grant=True)
            if _may_ask_model(context, accepted, findings):
                model = context.profile.auxiliary.approval
                choice = smart.ask_model(model, json.loads(rendered.read())["text"], context.cancel_scope)
                # The call may have been cancelled or granted while the model decided, so check again.
                if choice and (answer := self._poll(context, question)).choice == "unasked":
                    return answer._replace(choice=choice, approver=f"model:{model.model}")
            expires = datetime.now(UTC) + timedelta(seconds=timeout)
            build_request = partial(_build_request, context, accepted, findings, rendered, expires)
            return self._wait_for_person(context, question, build_request)

    def _wait_for_person(
        self, context: ToolContext, question: ApprovalQuestion, build_request: _BuildRequest
    ) -> ApprovalAnswer:
        expires_at = time.monotonic() + context.profile.approvals.timeout
        woken = threading.Event()
        answer = self._poll(context, question, build_request)
        with (
            self._active_calls.wake_on_answer(self._call_id, woken),
            context.cancel_scope.on_cancel(lambda _: woken.set()),
        ):
            while answer.choice in ("waiting", "unasked"):
                woken.clear()
                was_cancelled = context.cancel_scope.reason
                # "unasked" means that Redis does not have the request, for example after a failover.
                answer = self._poll(context, question, build_request if answer.choice == "unasked" else None)
                if was_cancelled:
                    return ApprovalAnswer("withdrawn")
                # Redis normally reports the timeout. This limit is for a Redis that stays unavailable.
                remaining = expires_at - time.monotonic()
                if remaining < -TIMINGS.outage_timeout:
                    return ApprovalAnswer("timeout")
                if answer.choice == "waiting":
                    # An answer wakes this thread at once. Polling is for the timeout and for missed wake-ups.
                    interval = TIMINGS.approval_poll_interval
                    woken.wait(min(interval, remaining + 0.01) if remaining > 0 else interval)
        return answer

    def _poll(
        self, context: ToolContext, question: ApprovalQuestion, build_request: _BuildRequest | None = None
    ) -> ApprovalAnswer:
        """Return the question's state. Also store the request if given, or withdraw it if cancelled."""
        try:
            with build_request() if build_request else nullcontext() as request:
                is_cancelled = bool(context.cancel_scope.reason)
                return approvals.ask(self._store, question, request, withdraw=is_cancelled)
        except BrokerUnavailableError:
            return ApprovalAnswer("waiting")


def apply_answer(state: CallState, answer: ApprovalAnswer, findings: list[Finding]) -> None:
    """Put an answer in the call's audit entry. Raise `CallFailedError` unless it approves the call."""
    if answer.choice == "withdrawn":
        raise call_error(state.context.cancel_scope.reason or "requested", started=False)
    is_grant = answer.choice == "granted"
    state.audit_entry["approver"] = f"grant:{answer.approver}" if is_grant else answer.approver
    why = f"It needs approval: {' '.join(unique_reasons(findings))}"
    if answer.choice == "timeout":
        message = f"Nobody answered the request for approval, so the call did not run. {why} {NO_WAY_AROUND}"
        raise CallFailedError("approval_timeout", message, started=False)
    if answer.choice == "deny":
        message = f"Approval was denied, so the call did not run. {why} {NO_WAY_AROUND}"
        raise CallFailedError("approval_denied", message, started=False)
    state.audit_entry["decision"] = "approve"


def _may_ask_model(context: ToolContext, accepted: AcceptedCall, findings: list[Finding]) -> bool:
    """Return whether a model may decide: only on built-in rules, and only if it sees all the arguments."""
    return (
        context.profile.approvals.mode == "smart"
        and all(it.is_built_in for it in findings)
        and accepted.apply(descriptions.is_shown_whole, context.cancel_scope)
    )


@contextmanager
def _build_request(
    context: ToolContext,
    accepted: AcceptedCall,
    findings: list[Finding],
    rendered: Payload,
    expires: datetime,
) -> Iterator[ApprovalRequest]:
    """Yield the request that an approver sees, with the memory for it reserved."""
    call, reasons = accepted.call, unique_reasons(findings)
    mask = context.mask.also_masking(make_approval_finder(reasons))
    with reserve(_MEMORY_PER_RENDERED_BYTE * rendered.size, context.cancel_scope):
        yield ApprovalRequest(
            id=call.call_id,
            parent_id=call.parent_id,
            profile=call.profile,
            session=call.session,
            tool=call.tool,
            reasons=list(map(mask, reasons)),
            expires=expires,
            **json.loads(rendered.read()),
        )
