"""Celery beat, with a scheduler that calls a function instead of publishing a task."""

from collections.abc import Callable
from typing import Protocol, cast

from celery.beat import ScheduleEntry, Scheduler, Service

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.address import BrokerAddress


class Beat(Protocol):
    def start(self) -> None:
        """Run the schedule in the calling thread until `stop` is called."""

    def stop(self) -> None: ...


def make_beat_service(address: BrokerAddress, on_due: Callable[[float], None]) -> Beat:
    """Return a beat that calls `on_due`, with the schedule's interval in seconds, when a sweep is due."""

    class CallbackScheduler(Scheduler):  # type: ignore[misc]
        def apply_entry(self, entry: ScheduleEntry, producer: object = None) -> None:
            on_due(entry.schedule.seconds)

        @property
        def producer(self) -> None:
            """Keep Celery from opening a connection that nothing would use."""

    return cast(Beat, Service(make_app(address), scheduler_cls=CallbackScheduler))
