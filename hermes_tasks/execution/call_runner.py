"""Takes one call from its claim to its stored result."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded
from hermes_tasks.execution.approvals import CallHandedBack
from hermes_tasks.execution.gate import log_unexpected
from hermes_tasks.execution.operations import get_operation, operations_with_notices
from hermes_tasks.execution.recorder import CallRecorder, ReportFlusher
from hermes_tasks.execution.running_call import CallDependencies, RunningCall
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.monitoring.logs import CallLogContext
from hermes_tasks.store import calls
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

        Return the call's final status, "awaiting" if it was handed back to await approval, or else why this
        worker could not claim it.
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
            _set_up_cancel_scope(cancel_scope, claimed)
            recorder = CallRecorder(self._store, self._flusher, call_id, lease_id)
            call = RunningCall(self._dependencies, claimed, cancel_scope, recorder, cleanup)
            try:
                result = _run_operation(call)
            except CallHandedBack:
                return "awaiting"
            result = result.model_copy(update={"worker": self._worker_name})
            self._dependencies.retry_until_halted(partial(_store_result, recorder, result, cancel_scope))
            return result.status

    def _claim(self, call_id: str, lease_id: str) -> ClaimedCall | str | None:
        attempt = secrets.token_hex(8)  # lets Redis recognise a retry of a claim whose reply was lost
        claim = partial(calls.claim, self._store, call_id, lease_id, attempt, self._notice_operations)
        return self._dependencies.retry_until_halted(claim)


def _set_up_cancel_scope(cancel_scope: CancelScope, claimed: ClaimedCall) -> None:
    cancel_scope.root_session = claimed.session.token
    if claimed.cancel:
        cancel_scope.cancel(claimed.cancel)
    if claimed.seconds_left is not None:
        cancel_scope.cancel_after(claimed.seconds_left, "deadline")


def _run_operation(call: RunningCall) -> Result:
    """Run the call's operation. Any exception becomes a result, so that the call always ends."""
    try:
        return get_operation(call.claimed.operation).run(call)
    except CallFailedError as error:
        return error.result()
    except Exception as error:
        return log_unexpected(call.claimed.id, error).result()


def _store_result(recorder: CallRecorder, result: Result, cancel_scope: CancelScope) -> None:
    # A large value may not compress at all, and is copied on its way to Redis.
    size = 3 * result.value.json.size if isinstance(result.value, Encoded) else 0
    with reserve(size, CancelScope.shielded(cancel_scope.root_session)):
        recorder.finish(result)
