"""Compares the calls that a worker is running with those that Redis has recorded for it."""

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.model.reasons import call_error
from hermes_tasks.store import calls
from hermes_tasks.store.connection import Store


class CallReconciler:
    """Ends the calls that only one side knows about, and delivers cancellations whose message was missed.

    The two sides can disagree after a failover, if the replica that took over missed a claim or a result.
    """

    def __init__(self, store: Store, worker_name: str, active_calls: ActiveCalls) -> None:
        self._store = store
        self._worker_name = worker_name
        self._active_calls = active_calls
        self._missing: set[str] = set()
        """The calls that the last heartbeat listed, and that were not in progress here."""

    def claimed_calls(self) -> dict[str, CancelScope]:
        """Return the claimed calls. Call this before the heartbeat, which may miss a later claim."""
        return dict(self._active_calls.claimed)

    def reconcile(
        self, lease_id: str, claimed_before: dict[str, CancelScope], recorded: dict[str, str]
    ) -> None:
        """Act on a heartbeat's reply. `recorded` maps each call's id to why it is cancelled, or to "".

        A call that simply ended during the heartbeat is not affected: cancelling it, or finishing it a second
        time, does nothing. One that was handed back may already have been claimed again. So only its earlier
        claim is cancelled, and a call is finished only if two heartbeats in a row find it missing.
        """
        for call_id in claimed_before.keys() - recorded.keys():
            was_offered = call_id in self._active_calls.offered  # the reply to that may have been lost
            claimed_before[call_id].cancel("handed_over" if was_offered else "broker_reset")
        was_missing, self._missing = self._missing, {it for it in recorded if it not in self._active_calls}
        for call_id, cancel_reason in recorded.items():
            if call_id in self._missing and call_id in was_missing:
                lost = call_error("broker_reset").result().model_copy(update={"worker": self._worker_name})
                calls.finish(self._store, call_id, lease_id, lost)
            elif cancel_reason:
                self._active_calls.cancel(call_id, cancel_reason)
