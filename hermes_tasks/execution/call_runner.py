"""Takes one call from its claim to its stored result."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded
from hermes_tasks.execution.approvals import CallHandedBack
from hermes_tasks.execution.gate import log_unexpected
from hermes_tasks.execution.operations import get_operation, operations_with_notices
from hermes_tasks.execution.recorder import CallRecorder, ReportFlusher
from hermes_tasks.execution.running_call import CallDependencies, RunningCall
from hermes_tasks.execution.takeover import CallHistory
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import MOVED_REASONS, unknown_outcome_error
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.monitoring.logs import CallLogContext
from hermes_tasks.store import calls, recovery
from hermes_tasks.store.calls import ClaimedCall


class CallRunner:
    """The body of the Celery task. One runner serves all of a worker's threads."""

    def __init__(
        self, dependencies: CallDependencies, worker_name: str, get_lease_id: Callable[[], str]
    ) -> None:
        self._dependencies = dependencies
        self._store = dependencies.store
        self._active_calls = dependencies.active_calls
        self._worker_name = worker_name
        self._get_lease_id = get_lease_id
        self._flusher = ReportFlusher()
        self._notice_operations = operations_with_notices()

    def run(self, call_id: str) -> str:
        """Claim a call, run it and store its result.

        Return the call's final status, "awaiting" if it was handed back to await approval, "moved" if it is
        no longer this worker's, or else why this worker could not claim it.
        """
        # Reload the configuration first, because after a change the call may belong to another pool.
        self._dependencies.get_config()
        lease_id = self._get_lease_id()
        # The call is tracked from before its claim, because a cancellation can follow the claim at once.
        with (
            self._active_calls.track(call_id) as cancel_scope,
            CallLogContext(call_id),
            ExitStack() as cleanup,
        ):
            claimed = self._claim(call_id, lease_id)
            if not isinstance(claimed, ClaimedCall):
                return claimed or "unclaimed"
            self._active_calls.claimed[call_id] = cancel_scope
            history = self._active_calls.histories[call_id] = CallHistory.for_claim(claimed)
            cancel_scope.root_session = claimed.session.token
            cleanup.callback(self._dependencies.environments.note_end, claimed)
            if claimed.cancel:
                cancel_scope.cancel(claimed.cancel)
            on_lease_lost = partial(cancel_scope.cancel, "worker_lost")
            recorder = CallRecorder(self._store, self._flusher, call_id, lease_id, on_lease_lost)
            call = RunningCall(self._dependencies, claimed, cancel_scope, recorder, cleanup, history)
            try:
                result = _run_operation(call)
            except CallHandedBack:
                return "awaiting"
            if cancel_scope.reason in MOVED_REASONS:
                if history.executions.is_used and self._has_ended(call_id):  # no worker will take it over
                    history.executions.forget(call_id)
                return "moved"
            result = result.model_copy(update={"worker": self._worker_name})
            if reading := history.executions.get_cpu_time():
                recorder.cpu_time.environment_id, recorder.cpu_time.environment_ms = reading
            is_stored = self._dependencies.retry_until_halted(
                partial(_store_result, recorder, result, cancel_scope)
            )
            if history.executions.is_used and (is_stored or self._has_ended(call_id)):
                history.executions.forget(call_id)
            return result.status

    def _has_ended(self, call_id: str) -> bool:
        """Return whether a call is over although its result was refused. If not, it is being taken over."""
        with suppress(HermesTasksError):
            return bool(recovery.find_ended(self._store, [call_id]))
        return False

    def _claim(self, call_id: str, lease_id: str) -> ClaimedCall | str | None:
        attempt = secrets.token_hex(16)  # lets Redis recognise a retry of a claim whose reply was lost
        claim = partial(calls.claim, self._store, call_id, lease_id, attempt, self._notice_operations)
        return self._dependencies.retry_until_halted(claim)


def _run_operation(call: RunningCall) -> Result:
    """Run the call's operation. Any exception becomes a result, so that the call always ends."""
    claimed, history = call.claimed, call.history
    try:
        if claimed.takeover:
            dependencies = call.dependencies
            history.load(
                dependencies.store, dependencies.environments, claimed, call.cancel_scope, call.cleanup
            )
            call.recorder.skip_output(history.output_lengths)
        if history.environment:  # the guest has the deadline, which an approval may have postponed
            deferred = history.executions.defer_cancellation(claimed.id, call.cancel_scope)
            call = replace(call, cancel_scope=call.cleanup.enter_context(deferred))
        elif claimed.seconds_left is not None:
            call.cancel_scope.cancel_after(claimed.seconds_left, "deadline")
        result = get_operation(claimed.operation).run(call)
    except CallFailedError as error:
        result = error.result()
    except Exception as error:
        result = log_unexpected(claimed.id, error).result()
    if result.status != "lost" and history.executions.has_unattached(claimed.id):
        return unknown_outcome_error().result()
    return result


def _store_result(recorder: CallRecorder, result: Result, cancel_scope: CancelScope) -> bool:
    # A large value may not compress at all, and is copied on its way to Redis.
    size = 3 * result.value.json.size if isinstance(result.value, Encoded) else 0
    with reserve(size, CancelScope.shielded(cancel_scope.root_session)):
        return recorder.finish(result)
