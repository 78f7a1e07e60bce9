"""Celery's thread pool and kombu's choice of queues, both joined to the worker's intake."""

import os
import time
from typing import Any, ClassVar

from celery.concurrency.base import apply_target
from celery.concurrency.thread import TaskPool
from kombu.utils.scheduling import round_robin_cycle

from hermes_tasks.worker.queue_selector import QueueSelector

MOST_THREADS = 16_384
"""Made only as they are needed. The profiles' limits are what bounds them, so that no call waits for one."""


class Pool(TaskPool):  # type: ignore[misc]
    queue_selector: ClassVar[QueueSelector]
    """The class's, because kombu makes a `QueueCycle` for each connection from nothing but a dotted name."""
    _hub: Any = None

    def register_with_event_loop(self, loop: Any) -> None:
        self._hub = loop

    def wake_loop(self) -> None:
        """From any thread but the loop's own. Left alone, the loop looks up only once a second."""
        if self._hub is not None:
            self._hub.call_soon(lambda: None)

    def on_apply(self, target: Any, args: Any = (), kwargs: Any = None, **options: Any) -> None:
        _name, _id, headers, *_ = args
        if profile := headers.get("profile"):  # a sweep has none
            self.queue_selector.take(profile)
        # From a task's thread, the acknowledgement would have to wake the loop.
        options["accept_callback"](os.getpid(), time.monotonic())
        done = self.executor.submit(apply_target, target, args, kwargs, options["callback"])
        if profile:
            done.add_done_callback(lambda _: self.queue_selector.put_down(profile))

    def terminate_job(self, pid: object, signal: object = None) -> None:
        """A thread cannot be killed. The `task_revoked` signal that follows this stops the call instead."""


class QueueCycle(round_robin_cycle):  # type: ignore[misc]
    def consume(self, n: int) -> list[str]:
        wanted = Pool.queue_selector.queues_to_read()
        return [name for name in self.items if name in wanted]
