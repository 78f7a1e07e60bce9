"""The one way in which running work is stopped, whoever asks and why."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hermes_tasks.model.endings import ending


class Cancellation:
    """Holds the first reason to stop. A deadline needs no timer: whoever waits does so for `remaining()`."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._deadline = (math.inf, "")
        self._listeners: list[Callable[[str], object]] = []
        self._lock = threading.Lock()

    @property
    def reason(self) -> str | None:
        when, reason = self._deadline
        if self._reason is None and time.monotonic() >= when:
            self.cancel(reason)
        return self._reason

    def remaining(self) -> float | None:
        when = self._deadline[0]
        return None if when == math.inf else min(max(0.0, when - time.monotonic()), threading.TIMEOUT_MAX)

    def limit(self, seconds: float, reason: str) -> None:
        self._deadline = min(self._deadline, (time.monotonic() + seconds, reason))

    def cancel(self, reason: str) -> None:
        with self._lock:
            if self._reason is not None:
                return
            self._reason = reason
            listeners = list(self._listeners)
        for listener in listeners:
            listener(reason)

    def check(self) -> None:
        """To be called before anything is done: ends the call unstarted if it has been cancelled."""
        if reason := self.reason:
            raise ending(reason, started=False)

    @contextmanager
    def listening(self, listener: Callable[[str], object]) -> Iterator[None]:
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
    def child(self, seconds: float | None = None) -> Iterator["Cancellation"]:
        """One that stops with this one, after `seconds`, or by itself."""
        child = Cancellation()
        child._deadline = self._deadline
        if seconds is not None:
            child.limit(seconds, "time_limit")
        with self.listening(child.cancel):
            yield child
