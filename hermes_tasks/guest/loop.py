"""A minimal event loop. asyncio would double the guest's start-up time, and does not survive a fork."""

from __future__ import annotations

import selectors
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    Callback = Callable[[], object]

READ = selectors.EVENT_READ
WRITE = selectors.EVENT_WRITE


class Timer:
    """A callback that `EventLoop.call_later` has scheduled."""

    def __init__(self, pending: set[Timer], delay: float, callback: Callback) -> None:
        self.when = time.monotonic() + delay
        self.callback = callback
        self._pending = pending
        pending.add(self)

    def cancel(self) -> None:
        self._pending.discard(self)


class EventLoop:
    """Runs callbacks for ready descriptors and for due timers, until `running` is set to False."""

    def __init__(self) -> None:
        self.running = True
        self._selector = selectors.DefaultSelector()
        self._callbacks: dict[tuple[int, int], Callback] = {}
        self._timers: set[Timer] = set()

    def watch(self, fd: int, event: int, callback: Callback | None) -> None:
        """Call `callback` whenever `fd` is ready for `event`. A callback of None stops watching."""
        if callback is None and (fd, event) not in self._callbacks:
            return
        before = self._events(fd)
        if callback is None:
            self._callbacks.pop((fd, event), None)
        else:
            self._callbacks[fd, event] = callback
        after = self._events(fd)
        if before and before != after:
            self._selector.unregister(fd)
        if after and before != after:
            self._selector.register(fd, after)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        return Timer(self._timers, delay, callback)

    def run(self) -> None:
        while self.running:
            self.run_once()

    def run_once(self) -> None:
        """Wait until something is ready or due, and run its callbacks."""
        soonest = min((timer.when for timer in self._timers), default=None)
        wait = None if soonest is None else min(max(0.0, soonest - time.monotonic()), 3600)
        for key, ready in self._selector.select(wait):
            for event in (READ, WRITE):
                # Look the callback up now, because an earlier callback may have closed this descriptor.
                callback = self._callbacks.get((key.fd, event)) if ready & event else None
                if callback is not None:
                    callback()
        now = time.monotonic()
        for timer in [timer for timer in self._timers if timer.when <= now]:
            if timer in self._timers:
                timer.cancel()
                timer.callback()

    def _events(self, fd: int) -> int:
        return READ * ((fd, READ) in self._callbacks) | WRITE * ((fd, WRITE) in self._callbacks)
