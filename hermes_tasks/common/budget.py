"""The worker's budget for large data on its heap. A thread reserves the memory before it reads the data."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hermes_tasks.common.cancellation import CancelScope

UNCOUNTED_BYTES = 256 * 1024
SHARED_BYTES = 24 * 1024 * 1024


@dataclass(eq=False)
class _Reservation:
    size: int
    session: str
    thread: int = field(default_factory=threading.get_ident)
    is_granted: bool = False
    is_shared: bool = False
    woken: threading.Event = field(default_factory=threading.Event)


class MemoryBudget:
    """Threads share `capacity` bytes, and one thread at a time may go over it by any amount.

    That thread never waits here, so threads that hold some memory and ask for more cannot deadlock.
    Of the sessions that wait, the one that was served longest ago goes first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shared: Counter[str] = Counter()
        self._over: list[_Reservation] = []
        self._waiting: list[_Reservation] = []
        self._last_served: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._lock = threading.Lock()

    @contextmanager
    def reserve(self, size: int, cancel_scope: CancelScope) -> Iterator[None]:
        """Waits until `size` bytes may be used, and holds them for the block. A cancel ends the wait.

        Do not wait for a person, a command, a server or another call's lock inside the block.
        """
        if size <= UNCOUNTED_BYTES:
            yield
            return
        request = _Reservation(size, cancel_scope.root_session)
        try:
            with self._lock:
                self._waiting.append(request)
                self._grant()
            with cancel_scope.on_cancel(lambda _: request.woken.set()):
                while not request.is_granted:
                    cancel_scope.raise_if_cancelled()
                    request.woken.wait(cancel_scope.remaining())
            yield
        finally:
            self._release(request)

    def _release(self, request: _Reservation) -> None:
        with self._lock:
            if request.is_shared:
                self._shared -= Counter({request.session: request.size})
            else:
                (self._over if request.is_granted else self._waiting).remove(request)
            self._grant()
            if not self._waiting:
                self._last_served.clear()

    def _grant(self) -> None:
        while request := min(filter(self._can_start, self._waiting), key=self._turn, default=None):
            self._waiting.remove(request)
            self._last_served[request.session] = next(self._turns)
            if self._fits(request):
                request.is_shared = True
                self._shared[request.session] += request.size
            else:
                self._over.append(request)
            request.is_granted = True
            request.woken.set()

    def _turn(self, request: _Reservation) -> int:
        return self._last_served.get(request.session, 0)

    def _can_start(self, request: _Reservation) -> bool:
        return self._fits(request) or not self._over or self._over[0].thread == request.thread

    def _fits(self, request: _Reservation) -> bool:
        """No session gets more than half, so one whose calls stall leaves room for the others."""
        return (
            self._shared.total() + request.size <= self._capacity
            and self._shared[request.session] + request.size <= self._capacity // 2
        )


reserve = MemoryBudget(SHARED_BYTES).reserve
