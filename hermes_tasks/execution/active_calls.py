"""The registry of the calls that are in progress in this worker."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.execution.takeover import CallHistory


class ActiveCalls:
    """Lets any thread cancel a call, or wake a call that waits for an answer, by the call's id."""

    def __init__(self) -> None:
        self.is_halted = False
        self.claimed: dict[str, CancelScope] = {}
        """The tracked calls whose claim has succeeded, each with the scope of its latest claim."""
        self.histories: dict[str, CallHistory] = {}
        """The history of each claimed call, by its id."""
        self.offered: set[str] = set()
        """The ids of the calls that this worker has tried to hand over."""
        # A call has several scopes while duplicate messages compete for its claim.
        self._by_id: dict[str, list[CancelScope]] = {}
        self._waiters: dict[threading.Event, str] = {}
        self._lock = threading.Lock()

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._by_id

    @contextmanager
    def track(self, call_id: str) -> Iterator[CancelScope]:
        """Register a call for the duration of the block, and yield its cancel scope."""
        cancel_scope = CancelScope()
        with self._lock:
            self._by_id.setdefault(call_id, []).append(cancel_scope)
        if self.is_halted:
            cancel_scope.cancel("shutdown")
        try:
            yield cancel_scope
        finally:
            with self._lock:
                self._by_id[call_id].remove(cancel_scope)
                if not self._by_id[call_id]:
                    del self._by_id[call_id]
                    self.claimed.pop(call_id, None)
                    self.histories.pop(call_id, None)

    @contextmanager
    def wake_on_answer(self, call_id: str, woken: threading.Event) -> Iterator[None]:
        """Set `woken` whenever `wake` is called for this call during the block."""
        with self._lock:
            self._waiters[woken] = call_id
        try:
            yield
        finally:
            with self._lock:
                del self._waiters[woken]

    def wake(self, call_id: str) -> None:
        """Wake all threads that wait under this id. One answer may grant what the others asked for too."""
        with self._lock:
            for woken, waiting_id in self._waiters.items():
                if waiting_id == call_id:
                    woken.set()

    def cancel(self, call_id: str, reason: str) -> None:
        for cancel_scope in list(self._by_id.get(call_id, ())):
            cancel_scope.cancel(reason)

    def cancel_all(self, reason: str) -> None:
        for call_id in list(self._by_id):
            self.cancel(call_id, reason)

    def halt(self) -> None:
        """Cancel every call, including those that start later."""
        self.is_halted = True
        self.cancel_all("shutdown")
