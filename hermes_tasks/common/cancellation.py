"""The one way in which running work is stopped, whoever asks and why."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from hermes_tasks.model.reasons import call_error

_NEVER = (math.inf, "")
_PAUSED_PATIENCE = 0.05
"""The least that a waiter sleeps while the clock stands still just short of a deadline."""


class CancelScope:
    """Holds the first reason to stop. A deadline needs no timer: whoever waits does so for `remaining()`."""

    def __init__(self, parent: "CancelScope | None" = None) -> None:
        self.root_session: str = parent.root_session if parent else ""
        """The root session whose work it stops. What sessions wait for is shared out by this."""
        self._ancestors: tuple[CancelScope, ...] = parent._lineage if parent else ()
        self._reason: str | None = None
        self._deadline = _NEVER
        self._pauses = 0
        self._paused_at = 0.0
        self._listeners: list[Callable[[str], object]] = []
        self._lock = threading.Lock()

    @classmethod
    def shielded(cls, root_session: str) -> "CancelScope":
        """Returns one for a session's work that goes on even after its call is cancelled."""
        cancel_scope = cls()
        cancel_scope.root_session = root_session
        return cancel_scope

    @property
    def reason(self) -> str | None:
        if self._reason is None:
            left, reason = self._soonest()
            if left <= 0:
                self.cancel(reason)
        return self._reason

    def remaining(self) -> float | None:
        """Waiting this long never overshoots a deadline, but may end before one that has been put off."""
        left, _ = self._soonest()
        return None if left == math.inf else min(max(0.0, left), threading.TIMEOUT_MAX)

    def cancel_after(self, seconds: float, reason: str) -> None:
        self._deadline = min(self._deadline, (time.monotonic() + seconds, reason))

    @contextmanager
    def pause_deadlines(self) -> Iterator[None]:
        """Stops its clock and those of its ancestors. Pauses that overlap count once."""
        for each in self._lineage:
            each._count_pause(1)
        try:
            yield
        finally:
            for each in self._lineage:
                each._count_pause(-1)

    def wait(self, *futures: "Future[Any]") -> bool:
        """Until all are done, which it says, or until it is cancelled."""
        woken = threading.Event()
        for future in futures:
            future.add_done_callback(lambda _: woken.set())
        with self.on_cancel(lambda _: woken.set()):
            while not (all(it.done() for it in futures) or self.reason):
                woken.wait(self.remaining())
                woken.clear()
        return all(it.done() for it in futures)

    def cancel(self, reason: str) -> None:
        with self._lock:
            if self._reason is not None:
                return
            self._reason = reason
            listeners = list(self._listeners)
        for listener in listeners:
            listener(reason)

    def raise_if_cancelled(self) -> None:
        """To be called before anything is done: ends the call unstarted if it has been cancelled."""
        if reason := self.reason:
            raise call_error(reason, started=False)

    @contextmanager
    def on_cancel(self, listener: Callable[[str], object]) -> Iterator[None]:
        with self._lock:
            self._listeners.append(listener)
            reason = self._reason
        try:
            if reason is not None:
                listener(reason)
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    @contextmanager
    def child(self, seconds: float | None = None) -> Iterator["CancelScope"]:
        """One that stops with this one, after `seconds`, or by itself."""
        child = CancelScope(self)
        if seconds is not None:
            child.cancel_after(seconds, "time_limit")
        with self.on_cancel(child.cancel):
            yield child

    @property
    def _lineage(self) -> tuple["CancelScope", ...]:
        return (*self._ancestors, self)

    def _soonest(self) -> tuple[float, str]:
        soonest = _NEVER
        for each in (*self._ancestors, self):
            if each._deadline is not _NEVER:
                soonest = min(soonest, (each._left(), each._deadline[1]))
        return soonest

    def _left(self) -> float:
        with self._lock:
            if not self._pauses:
                return self._deadline[0] - time.monotonic()
            left = self._deadline[0] - self._paused_at
            return max(left, _PAUSED_PATIENCE) if left > 0 else left

    def _count_pause(self, step: int) -> None:
        with self._lock:
            was_paused, self._pauses = bool(self._pauses), self._pauses + step
            if was_paused == bool(self._pauses):
                return
            if was_paused:
                when, reason = self._deadline
                self._deadline = (when + time.monotonic() - self._paused_at, reason)
            else:
                self._paused_at = time.monotonic()
