"""Limits how much large data a worker holds in memory at once.

A thread calls `reserve` before it reads or builds something large, and waits if the budget is used up.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hermes_tasks.common.cancellation import CancelScope

UNCOUNTED_BYTES = 256 * 1024
"""A reservation up to this size is granted at once, and is not counted."""
SHARED_BYTES = 24 * 1024 * 1024


@dataclass(eq=False)
class _Reservation:
    size: int
    session: str
    thread: int = field(default_factory=threading.get_ident)
    is_granted: bool = False
    is_shared: bool = False
    """Whether it was granted within the capacity, and not as the one thread that may exceed it."""
    woken: threading.Event = field(default_factory=threading.Event)


class MemoryBudget:
    """A number of bytes that threads share by reserving them.

    One thread at a time may exceed `capacity`, by any amount. That thread never waits here, so threads that
    hold a reservation and ask for another cannot deadlock. Among the waiting sessions, the least recently
    served goes first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shared: Counter[str] = Counter()
        self._over_budget: list[_Reservation] = []
        self._waiting: list[_Reservation] = []
        self._last_served: dict[str, int] = {}
        self._grant_numbers = itertools.count(1)
        self._lock = threading.Lock()

    @contextmanager
    def reserve(self, size: int, cancel_scope: CancelScope) -> Iterator[None]:
        """Wait until `size` bytes are available, and hold them for the block. Raise if cancelled meanwhile.

        Do not wait for a person, a command, a server or another call's lock inside the block.
        """
        if size <= UNCOUNTED_BYTES:
            yield
            return
        reservation = _Reservation(size, cancel_scope.root_session)
        try:
            with self._lock:
                self._waiting.append(reservation)
                self._grant()
            with cancel_scope.on_cancel(lambda _: reservation.woken.set()):
                while not reservation.is_granted:
                    cancel_scope.raise_if_cancelled()
                    reservation.woken.wait(cancel_scope.remaining())
            yield
        finally:
            self._release(reservation)

    def _release(self, reservation: _Reservation) -> None:
        with self._lock:
            if reservation.is_shared:
                self._shared -= Counter({reservation.session: reservation.size})
            elif reservation.is_granted:
                self._over_budget.remove(reservation)
            else:
                self._waiting.remove(reservation)
            self._grant()
            if not self._waiting:
                self._last_served.clear()

    def _grant(self) -> None:
        while reservation := min(filter(self._can_start, self._waiting), key=self._priority, default=None):
            self._waiting.remove(reservation)
            self._last_served[reservation.session] = next(self._grant_numbers)
            if self._fits(reservation):
                reservation.is_shared = True
                self._shared[reservation.session] += reservation.size
            else:
                self._over_budget.append(reservation)
            reservation.is_granted = True
            reservation.woken.set()

    def _priority(self, reservation: _Reservation) -> int:
        return self._last_served.get(reservation.session, 0)

    def _can_start(self, reservation: _Reservation) -> bool:
        return (
            self._fits(reservation)
            or not self._over_budget
            or self._over_budget[0].thread == reservation.thread
        )

    def _fits(self, reservation: _Reservation) -> bool:
        """Return whether the budget has room. A session gets at most half, in case its calls stall."""
        return (
            self._shared.total() + reservation.size <= self._capacity
            and self._shared[reservation.session] + reservation.size <= self._capacity // 2
        )


reserve = MemoryBudget(SHARED_BYTES).reserve
