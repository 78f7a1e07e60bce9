"""Decides which queues a worker reads."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.workers import WorkerManifest


class QueueSelector:
    """Counts the running calls of each profile, and selects the queues that the worker has room for.

    The worker always reads its own queue, which has the calls of the sessions that it owns. It reads a
    profile's shared queue, which has the calls of sessions without an owner, while it has a free slot. When
    it is full, it still reads the queue of a profile that has less than an equal share of the slots. So
    however many calls one profile has, and however long they block, other profiles' new sessions can start.
    """

    def __init__(self, namespace: str, own_queue: str, interrupt_read: Callable[[], None]) -> None:
        """`interrupt_read` ends the consumer's blocking read, so that it calls `queues_to_read` again."""
        self.profiles_by_queue: dict[str, str] = {}
        self._namespace = namespace
        self._own_queue = own_queue
        self._interrupt_read = interrupt_read
        self._concurrency = 0
        self._is_paused = False
        self._slots_used: Counter[str] = Counter()
        self._being_read: set[str] | None = None
        self._lock = threading.Lock()

    def configure(self, manifest: WorkerManifest) -> None:
        """Take the concurrency and the served profiles from the worker's manifest."""
        with self._lock:
            self._concurrency = manifest.concurrency
            self.profiles_by_queue = {
                f"{self._namespace}.{name}.{it.backend}": name for name, it in manifest.profiles.items()
            }

    def set_paused(self, is_paused: bool) -> None:
        """Stop reading the shared queues, or start again."""
        self._is_paused = is_paused
        self.refresh_read()

    def queues_to_read(self) -> set[str]:
        with self._lock:
            self._being_read = self._queues_with_room()
            return {self._own_queue, *self._being_read}

    def acquire(self, profile: str) -> None:
        """Count a slot as used by a call of this profile. This never blocks."""
        with self._lock:
            self._slots_used[profile] += 1

    def release(self, profile: str) -> None:
        with self._lock:
            self._slots_used[profile] -= 1
            if self._slots_used[profile] <= 0:
                del self._slots_used[profile]
        self.refresh_read()

    def set_suspended(self, profile: str, is_suspended: bool) -> None:
        """Free a call's slot while the call waits for a person or a gateway, and take it back afterwards."""
        if is_suspended:
            self.release(profile)
        else:
            self.acquire(profile)

    def refresh_read(self) -> None:
        """Interrupt the consumer's read if that omits a queue for which there is now room."""
        with self._lock:
            is_outdated = self._being_read is not None and not self._queues_with_room() <= self._being_read
            if is_outdated:
                self._being_read = None
        if is_outdated:
            with suppress(BrokerUnavailableError):
                self._interrupt_read()

    def _queues_with_room(self) -> set[str]:
        used = self._slots_used
        if self._is_paused:
            return set()
        if used.total() < self._concurrency:
            return set(self.profiles_by_queue)
        equal_share = self._concurrency / max(1, len(used))
        return {queue for queue, profile in self.profiles_by_queue.items() if used[profile] < equal_share}
