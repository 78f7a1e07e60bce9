"""Limits the number of child processes, and shares them fairly among sessions."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from hermes_tasks.common.cancellation import CancelScope

_MAX_TRACKED_SESSIONS = 1000
_HALF_LIFE_SECONDS = 60


@dataclass(eq=False)
class _SlotRequest:
    root_session: str
    count: int
    granted: "Future[float]" = field(default_factory=Future)
    """Resolves to the time at which the slots were granted."""


class SlotPool:
    """A fair semaphore, of whose slots no session may hold more than half.

    The session that holds the fewest slots goes next, and recent usage breaks ties.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._held: Counter[str] = Counter()
        self._waiting: list[_SlotRequest] = []
        self._usage: dict[str, tuple[float, float]] = {}
        """For each session, the slot-seconds that it has used, and when that figure was computed."""
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, count: int, cancel_scope: CancelScope, *, wait: bool = True) -> Iterator[bool]:
        """Acquire `count` slots, and yield whether that succeeded. With `wait`, it succeeds or raises."""
        request = _SlotRequest(cancel_scope.root_session, min(count, self._count // 2))
        with self._lock:
            self._waiting.append(request)
            self._grant()
        try:
            if wait:
                cancel_scope.wait(request.granted)
            cancel_scope.raise_if_cancelled()
            yield request.granted.done()
        finally:
            with self._lock:
                self._release(request)
                self._grant()

    def _grant(self) -> None:
        now = time.monotonic()
        for request in sorted(
            self._waiting,
            key=lambda it: (self._held[it.root_session], self._get_recent_usage(it.root_session, now)),
        ):
            if self._held[request.root_session] + request.count > self._count // 2:
                continue
            if self._held.total() + request.count > self._count:
                return  # otherwise, smaller requests could starve this one
            self._waiting.remove(request)
            self._held[request.root_session] += request.count
            request.granted.set_result(now)

    def _release(self, request: _SlotRequest) -> None:
        if not request.granted.done():
            self._waiting.remove(request)
            return
        now, root_session = time.monotonic(), request.root_session
        self._held -= Counter({root_session: request.count})
        seconds = self._get_recent_usage(root_session, now) + (now - request.granted.result()) * request.count
        self._usage.pop(root_session, None)
        self._usage[root_session] = seconds, now
        if len(self._usage) > _MAX_TRACKED_SESSIONS:
            del self._usage[next(iter(self._usage))]

    def _get_recent_usage(self, root_session: str, now: float) -> float:
        """Return the slot-seconds that a session has used, decayed by their age."""
        seconds, when = self._usage.get(root_session, (0, now))
        return float(seconds * 0.5 ** ((now - when) / _HALF_LIFE_SECONDS))
