"""Celery's thread pool, made to stop a task when asked and to take new sessions only while there is room."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from celery.concurrency.base import apply_target
from celery.concurrency.thread import TaskPool
from celery.worker import state
from kombu.utils.scheduling import round_robin_cycle

from hermes_tasks.model.errors import BrokerUnavailableError


class Intake(round_robin_cycle):  # type: ignore[misc]
    """Chooses the queues that the next read covers. A full worker reads only its own.

    kombu makes one for each connection from a dotted name, so its settings have to be the class's.
    """

    own_queue: ClassVar[str]
    shared_queues: ClassVar[frozenset[str]]
    concurrency: ClassVar[int]
    narrowed: ClassVar[bool] = False
    interrupt_read: ClassVar[Callable[[], None]]

    def consume(self, n: int) -> list[str]:
        # Set first, so that a task that ends just now cannot miss it.
        Intake.narrowed = True
        if _is_full():
            return [Intake.own_queue]
        Intake.narrowed = False
        return [name for name in self.items if name == Intake.own_queue or name in Intake.shared_queues]


def _is_full() -> bool:
    return len(state.reserved_requests) >= Intake.concurrency


class Pool(TaskPool):  # type: ignore[misc]
    _hub: Any = None

    def register_with_event_loop(self, loop: Any) -> None:
        self._hub = loop

    def wake_loop(self) -> None:
        """From any thread but the loop's own. Left alone, the loop looks up only once a second."""
        if self._hub is not None:
            self._hub.call_soon(lambda: None)

    def on_apply(self, target: Any, args: Any = (), kwargs: Any = None, **options: Any) -> None:
        self.executor.submit(self._apply, target, args, kwargs, options)

    def terminate_job(self, pid: object, signal: object = None) -> None:
        """A thread cannot be killed. The `task_revoked` signal that follows this stops the call instead."""

    def _apply(self, target: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> None:
        try:
            apply_target(target, args, kwargs, options["callback"], options["accept_callback"])
        finally:
            if Intake.narrowed:
                self.wake_loop()
                if not _is_full():
                    Intake.narrowed = False
                    with suppress(BrokerUnavailableError):
                        Intake.interrupt_read()
