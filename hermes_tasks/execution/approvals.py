"""Gets a call approved: by an earlier grant, by a model, or by a person.

A nested call waits for a person in its thread. A top-level call is handed back to Redis instead, and takes
the gate again after the answer, on whichever worker then owns its session.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.common.budget import reserve
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.binding import ApprovalBinding, bind
from hermes_tasks.execution.call_state import CallState, unique_reasons
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.masking.secret_assignments import make_approval_finder
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import BrokerUnavailableError, StoreError
from hermes_tasks.model.reasons import MOVED_REASONS, call_error, refusal_error
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.policy import descriptions, smart
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.policy.findings import Finding
from hermes_tasks.store import approvals
from hermes_tasks.store.approvals import ApprovalAnswer, ApprovalQuestion, HandBack, NewRequest
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import RETRY_INTERVAL, Store
from hermes_tasks.tools.context import ToolContext

_MEMORY_PER_RENDERED_BYTE = 20
_BuildRequest = Callable[[], AbstractContextManager[NewRequest]]
"""A request can be large, so it is built each time that it is sent, and is not kept during the wait."""


class CallHandedBack(BaseException):
    """Ends a worker's part in a call that now awaits approval in Redis. The call has no result yet.

    It is not an `Exception`, so that no operation takes it for a failure.
    """


class Approval(NamedTuple):
    """The permission for a call to run."""

    binding: ApprovalBinding | None
    """None if a grant gave it at once, so that nothing can have changed."""
    selections: str
    """The session's tool selections, which may have narrowed while the call waited."""


class ApprovalWaiter:
    """Asks for approval on behalf of one top-level call and the calls nested in it.

    While a call waits, its deadlines are paused and it uses no concurrency slot.
    """

    def __init__(
        self,
        store: Store,
        active_calls: ActiveCalls,
        claimed: ClaimedCall,
        recorder: CallRecorder,
        observer: CallObserver,
    ) -> None:
        self._store = store
        self._active_calls = active_calls
        self._claimed = claimed
        self._recorder = recorder
        self._observer = observer

    def ask(
        self, state: CallState, tool: Tool[ToolContext], accepted: AcceptedCall, findings: list[Finding]
    ) -> Approval:
        """Return the approval of a grant, of the approval model or of a person, trying them in that order.

        Raise `CallFailedError` if there is none, and `CallHandedBack` if a top-level call needs a person.
        """
        context, asked_at = state.context, time.monotonic()
        question = self._build_question(context, [it.rule for it in findings])
        answer = self._poll(context, question)
        if answer.choice == "granted":
            return self._apply(state, answer, None, 0)
        with context.cancel_scope.pause_deadlines(), context.suspension.suspended():
            rendered = state.render(tool, accepted, findings, can_grant=True)
            has_environment = self._claimed.session.environment is not None
            binding = bind(state, tool, accepted, findings, has_environment=has_environment)
            if _may_ask_model(context, accepted, findings):
                model = context.profile.auxiliary.approval
                choice = smart.ask_model(model, json.loads(rendered.read())["text"], context.cancel_scope)
                # The call may have been cancelled or granted while the model decided, so check again.
                if choice and (answer := self._poll(context, question)).choice == "unasked":
                    answer = answer._replace(choice=choice, approver=f"model:{model.model}")
                    return self._apply(state, answer, binding, time.monotonic() - asked_at)
            expires = datetime.now(UTC) + timedelta(seconds=question.timeout)
            build_request = partial(_build_request, state, accepted, findings, rendered, binding, expires)
            if context.nested:
                answer = self._wait_for_person(context, question, question.timeout, build_request)
            else:
                answer = self._hand_back(context, question, build_request)
        return self._apply(state, answer, binding, time.monotonic() - asked_at)

    def rejoin(self, state: CallState) -> Approval | None:
        """Return the approval that an earlier claim of the call asked for, waiting for it if need be.

        Return None if it made no request. Raise `CallFailedError` if the answer is not an approval.
        """
        context = state.context
        if not (self._claimed.takeover if context.nested else self._claimed.resumption):
            return None
        question = self._build_question(context, [])
        with context.cancel_scope.pause_deadlines():
            while (answer := self._poll(context, question)).choice == "unknown":
                context.cancel_scope.raise_if_cancelled()
                time.sleep(RETRY_INTERVAL)
            binding = ApprovalBinding.decode(answer.binding) if answer.binding else None
            if answer.choice == "waiting":
                with context.suspension.suspended():
                    answer = self._wait_for_person(context, question, answer.seconds_left)
        if answer.choice == "unasked":
            return None
        state.audit_entry["decision"] = "ask"
        return self._apply(state, answer, binding, answer.waited_seconds)

    def _build_question(self, context: ToolContext, rules: list[str]) -> ApprovalQuestion:
        claimed, timeout = self._claimed, context.profile.approvals.timeout
        return ApprovalQuestion(claimed.id, claimed.lease, claimed.attempt, context.id, rules, timeout)

    def _hand_back(
        self, context: ToolContext, question: ApprovalQuestion, build_request: _BuildRequest
    ) -> ApprovalAnswer:
        """Open the request and raise `CallHandedBack`. Return an answer only if no request is needed."""
        answer = self._poll(context, question, build_request)
        # If the reply was lost, the call may be running again by now, and must not get a result from here.
        while answer.choice in ("unknown", "unasked"):
            if self._active_calls.is_halted or (answer.choice == "unasked" and context.cancel_scope.reason):
                return ApprovalAnswer("withdrawn")
            if answer.choice == "unknown":
                time.sleep(RETRY_INTERVAL)
            answer = self._poll(context, question, build_request if answer.choice == "unasked" else None)
        if answer.choice == "handed_back":
            raise CallHandedBack
        return answer

    def _wait_for_person(
        self,
        context: ToolContext,
        question: ApprovalQuestion,
        seconds_left: float,
        build_request: _BuildRequest | None = None,
    ) -> ApprovalAnswer:
        """Wait for a nested call's answer. Without `build_request`, a lost request is "unasked"."""
        expires_at = time.monotonic() + seconds_left
        woken = threading.Event()
        answer = self._poll(context, question, build_request)
        with (
            self._active_calls.wake_on_answer(self._claimed.id, woken),
            context.cancel_scope.on_cancel(lambda _: woken.set()),
        ):
            # "unasked" means that Redis does not have the request, for example after a failover.
            while answer.choice in ("waiting", "unknown") or (answer.choice == "unasked" and build_request):
                woken.clear()
                was_cancelled = context.cancel_scope.reason
                answer = self._poll(context, question, build_request if answer.choice == "unasked" else None)
                if was_cancelled:
                    return ApprovalAnswer("withdrawn")
                # Redis normally reports the timeout. This limit is for a Redis that stays unavailable.
                remaining = expires_at - time.monotonic()
                if remaining < -TIMINGS.outage_timeout:
                    return ApprovalAnswer("timeout")
                if answer.choice in ("waiting", "unknown"):
                    # An answer wakes this thread at once. Polling is for the timeout and for missed wake-ups.
                    interval = TIMINGS.approval_poll_interval
                    woken.wait(min(interval, remaining + 0.01) if remaining > 0 else interval)
        return answer

    def _poll(
        self, context: ToolContext, question: ApprovalQuestion, build_request: _BuildRequest | None = None
    ) -> ApprovalAnswer:
        """Return the question's state. Also store the request if given, or withdraw it if cancelled."""
        try:
            # A request needs its call's audit entry, and Redis takes no reports after a hand-back.
            if build_request:
                self._recorder.send_buffered()
            with build_request() if build_request else nullcontext() as request:
                is_cancelled = bool(context.cancel_scope.reason)
                return approvals.ask(self._store, question, request, withdraw=is_cancelled)
        except StoreError:  # the store has logged it
            raise call_error("store_error", started=False) from None
        except BrokerUnavailableError:
            return ApprovalAnswer("unknown")

    def _apply(
        self, state: CallState, answer: ApprovalAnswer, binding: ApprovalBinding | None, waited_seconds: float
    ) -> Approval:
        """Put an answer in the metrics and the audit. Raise `CallFailedError` unless it approves the call."""
        if state.context.cancel_scope.reason not in MOVED_REASONS:  # the next worker counts it
            self._observer.answered(state.context, answer.choice, waited_seconds)
        if answer.choice == "withdrawn":
            raise call_error(state.context.cancel_scope.reason or "requested", started=False)
        is_grant = answer.choice == "granted"
        state.audit_entry["approver"] = f"grant:{answer.approver}" if is_grant else answer.approver
        if answer.choice in ("timeout", "deny"):
            reasons = binding.reasons if binding else ""
            raise refusal_error("approval_denied" if answer.choice == "deny" else "approval_timeout", reasons)
        state.audit_entry["decision"] = "approve"
        # A worker that takes the call over once its tool has started learns the decision from Redis.
        self._recorder.record(state.audit_entry, at_once=True)
        return Approval(binding, answer.selections)


def _may_ask_model(context: ToolContext, accepted: AcceptedCall, findings: list[Finding]) -> bool:
    """Return whether a model may decide: only on built-in rules, and only if it sees all the arguments."""
    return (
        context.profile.approvals.mode == "smart"
        and all(it.is_built_in for it in findings)
        and accepted.apply(descriptions.is_shown_whole, context.cancel_scope)
    )


@contextmanager
def _build_request(
    state: CallState,
    accepted: AcceptedCall,
    findings: list[Finding],
    rendered: Payload,
    binding: ApprovalBinding,
    expires: datetime,
) -> Iterator[NewRequest]:
    """Yield the request that an approver sees, with the memory for it reserved."""
    context, call, reasons = state.context, accepted.call, unique_reasons(findings)
    mask = context.mask.also_masking(make_approval_finder(reasons))
    with reserve(_MEMORY_PER_RENDERED_BYTE * rendered.size, context.cancel_scope):
        request = ApprovalRequest(
            id=call.call_id,
            parent_id=call.parent_id,
            profile=call.profile,
            session=call.session,
            tool=call.tool,
            reasons=list(map(mask, reasons)),
            expires=expires,
            **json.loads(rendered.read()),
        )
        hand_back = None if context.nested else _build_hand_back(state, binding)
        yield NewRequest(request, binding.encode(), hand_back)


def _build_hand_back(state: CallState, binding: ApprovalBinding) -> HandBack:
    assert state.tool is not None
    context = state.context
    return HandBack(
        seconds_left=context.cancel_scope.remaining(),
        environment=binding.environment.id if binding.environment else "",
        notices=[shorten(context.mask(it), 1000) for it in context.notices[:20]],
        failure_value=state.tool.failure_value,
        denial_value=state.tool.denial_value,
        reasons=binding.reasons,
    )
