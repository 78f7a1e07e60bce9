"""Getting a call approved: by a grant, by a model, or by a person."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.policy import smart
from hermes_tasks.policy.findings import Finding
from hermes_tasks.store import approvals
from hermes_tasks.store.approvals import ApprovalAnswer, ApprovalQuestion
from hermes_tasks.store.connection import Store
from hermes_tasks.tools.context import ToolContext

LOOK_SECONDS = 1
"""An answer wakes its waiter. This is for the deadline, and for a message that was missed."""
_Request = Callable[[], AbstractContextManager[ApprovalRequest]]


class ApprovalWaiter:
    def __init__(self, store: Store, active_calls: ActiveCalls, recorder: CallRecorder) -> None:
        self._store = store
        self._active_calls = active_calls
        self._recorder = recorder

    def ask(
        self,
        context: ToolContext,
        findings: list[Finding],
        show: Callable[[], Payload],
        request: Callable[[Payload, datetime], AbstractContextManager[ApprovalRequest]],
        *,
        is_whole: Callable[[], bool],
    ) -> ApprovalAnswer:
        """`request` is made from what `show` gives, and is kept only while it is sent.

        `is_whole` says whether its text has all of the arguments.
        """
        settings = context.profile.approvals
        rules = [it.rule for it in findings]
        question = ApprovalQuestion(
            self._recorder.call_id, self._recorder.lease, context.id, rules, settings.timeout
        )
        step = partial(self._step, context, question)
        if (answer := step(None)).choice == "granted":
            return answer
        with context.cancel_scope.pause_deadlines():
            shown = show()
            if settings.mode == "smart" and all(it.is_built_in for it in findings) and is_whole():
                model = context.profile.auxiliary.approval
                if (
                    choice := smart.ask_model(model, json.loads(shown.read())["text"], context.cancel_scope)
                ) and (answer := step(None)).choice == "unasked":
                    return answer._replace(choice=choice, approver=f"model:{model.model}")
            expires = datetime.now(UTC) + timedelta(seconds=settings.timeout)
            return self._await(context, step, partial(request, shown, expires), settings.timeout)

    def _await(
        self,
        context: ToolContext,
        step: Callable[[_Request | None], ApprovalAnswer],
        request: _Request,
        seconds: float,
    ) -> ApprovalAnswer:
        expires_at, woken, answer = time.monotonic() + seconds, threading.Event(), step(request)
        with (
            self._active_calls.awaiting_answer(self._recorder.call_id, woken),
            context.cancel_scope.on_cancel(lambda _: woken.set()),
        ):
            while answer.choice in ("waiting", "unasked"):
                woken.clear()
                was_cancelled = context.cancel_scope.reason
                # A replica that took over may not have the request.
                answer = step(request if answer.choice == "unasked" else None)
                if was_cancelled:
                    return ApprovalAnswer("withdrawn")
                if (left := expires_at - time.monotonic()) < -TIMINGS.outage_timeout:
                    return ApprovalAnswer("timeout")
                if answer.choice == "waiting":
                    woken.wait(min(LOOK_SECONDS, left + 0.01) if left > 0 else LOOK_SECONDS)
        return answer

    def _step(
        self, context: ToolContext, question: ApprovalQuestion, request: _Request | None
    ) -> ApprovalAnswer:
        try:
            with request() if request else nullcontext() as made:
                return approvals.ask(self._store, question, made, withdraws=bool(context.cancel_scope.reason))
        except BrokerUnavailableError:
            return ApprovalAnswer("waiting")
