"""Which queues a worker reads: its own, and each profile's shared one while it has room for that profile."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.workers import WorkerManifest


class QueueSelector:
    """A full worker has room only for a profile that has less than an equal share of it in hand. So however
    many calls one profile has, and however long they block, another's new sessions still start.
    """

    def __init__(self, namespace: str, own_queue: str, interrupt_read: Callable[[], None]) -> None:
        self.profiles_by_queue: dict[str, str] = {}
        self._namespace = namespace
        self._own_queue = own_queue
        self._interrupt_read = interrupt_read
        self._concurrency = 0
        self._in_hand: Counter[str] = Counter()
        self._being_read: set[str] | None = None
        self._lock = threading.Lock()

    def serve(self, service: WorkerManifest) -> None:
        with self._lock:
            self._concurrency = service.concurrency
            self.profiles_by_queue = {
                f"{self._namespace}.{name}.{it.backend}": name for name, it in service.profiles.items()
            }

    def queues_to_read(self) -> set[str]:
        with self._lock:
            self._being_read = self._open_queues()
            return {self._own_queue, *self._being_read}

    def take(self, profile: str) -> None:
        with self._lock:
            self._in_hand[profile] += 1

    def put_down(self, profile: str) -> None:
        with self._lock:
            self._in_hand[profile] -= 1
            if self._in_hand[profile] <= 0:
                del self._in_hand[profile]
        self.reconsider()

    def note_aside(self, profile: str, is_aside: bool) -> None:
        """A call that waits for a person or a gateway takes no room."""
        (self.put_down if is_aside else self.take)(profile)

    def reconsider(self) -> None:
        """Ends a read that leaves out a queue for which there is now room."""
        with self._lock:
            is_too_narrow = self._being_read is not None and not self._open_queues() <= self._being_read
            if is_too_narrow:
                self._being_read = None
        if is_too_narrow:
            with suppress(BrokerUnavailableError):
                self._interrupt_read()

    def _open_queues(self) -> set[str]:
        if self._in_hand.total() < self._concurrency:
            return set(self.profiles_by_queue)
        share = self._concurrency / max(1, len(self._in_hand))
        return {queue for queue, profile in self.profiles_by_queue.items() if self._in_hand[profile] < share}
