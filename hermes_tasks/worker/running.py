"""The calls that this worker has in hand, so that any thread can stop one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hermes_tasks.model.cancellation import Cancellation


class RunningCalls:
    def __init__(self) -> None:
        self._by_id: dict[str, Cancellation] = {}
        self._lock = threading.Lock()
        self._halted: str | None = None

    @contextmanager
    def holding(self, call_id: str) -> Iterator[Cancellation | None]:
        """Gives None for a second message about a call that is in hand already."""
        cancellation = Cancellation()
        with self._lock:
            is_first = self._by_id.setdefault(call_id, cancellation) is cancellation
        if self._halted:
            cancellation.cancel(self._halted)
        try:
            yield cancellation if is_first else None
        finally:
            if is_first:
                with self._lock:
                    del self._by_id[call_id]

    def cancel(self, call_id: str, reason: str) -> None:
        if cancellation := self._by_id.get(call_id):
            cancellation.cancel(reason)

    def cancel_all(self, reason: str) -> None:
        with self._lock:
            cancellations = list(self._by_id.values())
        for cancellation in cancellations:
            cancellation.cancel(reason)

    def halt(self) -> None:
        """Stops every call, and any that comes later."""
        self._halted = "shutdown"
        self.cancel_all(self._halted)

    @property
    def halted(self) -> bool:
        return self._halted is not None
