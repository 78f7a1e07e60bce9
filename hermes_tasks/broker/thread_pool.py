"""Replacements for Celery's thread pool and for kombu's choice of queues to read.

Together they let a worker stop reading a profile's queue while it has no room for that profile's calls.
"""

import os
import time
from typing import Any, ClassVar, Protocol

from celery.concurrency.base import apply_target
from celery.concurrency.thread import TaskPool
from kombu.utils.scheduling import round_robin_cycle

MAX_THREADS = 16_384
"""Threads start on demand. The profiles' limits bound their number, so no call ever waits for a thread."""


class QueuePolicy(Protocol):
    """Counts the running tasks of each profile, and decides from that which queues to read."""

    def acquire(self, profile: str) -> None: ...

    def release(self, profile: str) -> None: ...

    def queues_to_read(self) -> set[str]: ...


class ThreadPool(TaskPool):  # type: ignore[misc]
    """Runs each task in a thread, and reports its start and end to the queue policy."""

    queue_policy: ClassVar[QueuePolicy]
    """A class attribute, because kombu creates each `QueueCycle` from a dotted name, without arguments."""
    _event_loop: Any = None

    def register_with_event_loop(self, loop: Any) -> None:
        self._event_loop = loop

    def wake_event_loop(self) -> None:
        """Wake Celery's event loop from another thread. An idle loop wakes only once a second."""
        if self._event_loop is not None:
            self._event_loop.call_soon(lambda: None)

    def on_apply(self, target: Any, args: Any = (), kwargs: Any = None, **options: Any) -> None:
        _name, _id, headers, *_ = args
        profile = headers.get("profile")  # a sweep has no profile
        if profile:
            self.queue_policy.acquire(profile)
        # Acknowledge here, in the event loop's thread. From the task's thread it would have to wake the loop.
        options["accept_callback"](os.getpid(), time.monotonic())
        future = self.executor.submit(apply_target, target, args, kwargs, options["callback"])
        if profile:
            future.add_done_callback(lambda _: self.queue_policy.release(profile))

    def terminate_job(self, pid: object, signal: object = None) -> None:
        """Do nothing: a thread cannot be killed. The `task_revoked` signal that follows cancels the call."""


class QueueCycle(round_robin_cycle):  # type: ignore[misc]
    """Limits kombu's next `BRPOP` to the queues that the queue policy allows."""

    def consume(self, n: int) -> list[str]:
        allowed = ThreadPool.queue_policy.queues_to_read()
        return [name for name in self.items if name in allowed]
