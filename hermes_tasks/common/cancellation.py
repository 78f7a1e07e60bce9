"""`CancelScope`: the one mechanism that stops running work, for cancellations and timeouts alike."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from hermes_tasks.model.reasons import call_error

_NO_DEADLINE = (math.inf, "")
_MIN_PAUSED_WAIT = 0.05
"""The shortest wait while a deadline is paused. A nearly due one would otherwise cause a busy loop."""


class Deadline(NamedTuple):
    """The time that a scope has left, and the reason with which it is then cancelled."""

    seconds: float
    reason: str
    is_paused: bool


class CancelScope:
    """Tells a piece of work whether it should stop, and why. It is thread-safe.

    Cancellation is cooperative. Work checks `reason`, registers a callback with `on_cancel`, and never blocks
    for longer than `remaining()`. No timer runs: a deadline takes effect when somebody next reads `reason`.
    Only the first reason is kept. `model/reasons.py` turns a reason into the call's error.
    """

    def __init__(self, parent: "CancelScope | None" = None) -> None:
        self.root_session: str = parent.root_session if parent else ""
        """The token of the root session that the work is for. Memory and CPU are shared out by session."""
        self._ancestors: tuple[CancelScope, ...] = parent._lineage if parent else ()
        self._reason: str | None = None
        self._deadline = _NO_DEADLINE
        self._pauses = 0
        self._paused_at = 0.0
        self._listeners: list[Callable[[str], object]] = []
        self._pause_listener: Callable[[], object] | None = None
        self._lock = threading.Lock()

    @classmethod
    def shielded(cls, root_session: str) -> "CancelScope":
        """Return an independent scope, for work that must go on even if its call is cancelled."""
        cancel_scope = cls()
        cancel_scope.root_session = root_session
        return cancel_scope

    @property
    def reason(self) -> str | None:
        """Why the work should stop, or None if it should go on."""
        if self._reason is None:
            left, reason = self._nearest_deadline()
            if left <= 0:
                self.cancel(reason)
        return self._reason

    def remaining(self) -> float | None:
        """Return the seconds until the nearest deadline, or None if there is no deadline.

        A pause can postpone the deadline, so check `reason` after waiting this long.
        """
        left, _ = self._nearest_deadline()
        return None if left == math.inf else min(max(0.0, left), threading.TIMEOUT_MAX)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def get_deadline(self, *, inherited: bool) -> Deadline | None:
        """Return this scope's own deadline or, with `inherited`, the nearest of it and its ancestors'."""
        left, reason = self._nearest_deadline() if inherited else (self._seconds_left(), self._deadline[1])
        return None if left == math.inf else Deadline(max(0.0, left), reason, self.is_paused)

    def cancel_after(self, seconds: float, reason: str) -> None:
        """Set a deadline, unless this scope already has an earlier one."""
        self._deadline = min(self._deadline, (time.monotonic() + seconds, reason))

    @contextmanager
    def pause_deadlines(self) -> Iterator[None]:
        """Pause the deadlines of this scope and its ancestors. Overlapping pauses count once."""
        for scope in self._lineage:
            scope._add_pauses(1)
        try:
            yield
        finally:
            for scope in self._lineage:
                scope._add_pauses(-1)

    @contextmanager
    def on_pause(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener` whenever this scope is paused or resumed during the block. It can have only one."""
        self._pause_listener = listener
        try:
            yield
        finally:
            self._pause_listener = None

    def wait(self, *futures: "Future[Any]") -> bool:
        """Wait until all the futures are done or this scope is cancelled. Return whether all are done."""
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
        """Raise `CallFailedError` if cancelled. The error says that the call has not started."""
        if reason := self.reason:
            raise call_error(reason, started=False)

    @contextmanager
    def on_cancel(self, listener: Callable[[str], object]) -> Iterator[None]:
        """Call `listener` with the reason if this scope is cancelled before or during the block."""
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
        """Yield a scope that is cancelled with this one or after `seconds`, and can be cancelled alone."""
        child = CancelScope(self)
        if seconds is not None:
            child.cancel_after(seconds, "time_limit")
        with self.on_cancel(child.cancel):
            yield child

    @property
    def _lineage(self) -> tuple["CancelScope", ...]:
        return (*self._ancestors, self)

    def _nearest_deadline(self) -> tuple[float, str]:
        nearest = _NO_DEADLINE
        for scope in (*self._ancestors, self):
            if scope._deadline is not _NO_DEADLINE:
                nearest = min(nearest, (scope._seconds_left(), scope._deadline[1]))
        return nearest

    def _seconds_left(self) -> float:
        with self._lock:
            if not self._pauses:
                return self._deadline[0] - time.monotonic()
            left = self._deadline[0] - self._paused_at
            return max(left, _MIN_PAUSED_WAIT) if left > 0 else left

    def _add_pauses(self, count: int) -> None:
        with self._lock:
            was_paused, self._pauses = bool(self._pauses), self._pauses + count
            if was_paused == bool(self._pauses):
                return
            if was_paused:  # the last pause has ended, so postpone the deadline by its length
                when, reason = self._deadline
                self._deadline = (when + time.monotonic() - self._paused_at, reason)
            else:
                self._paused_at = time.monotonic()
        if listener := self._pause_listener:
            listener()
