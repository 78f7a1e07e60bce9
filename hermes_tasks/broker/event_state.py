"""Writes to a `celery.events.state.State`, the in-memory table of tasks and workers that Flower displays.

`tests/dependencies/test_flower.py` checks what this module assumes about that class.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

NO_WORKER = ""
"""The hostname for a task that no worker has taken. Celery requires one in every event."""


class TaskSummary(NamedTuple):
    id: str
    name: str
    state: str
    """Celery's name for the state, such as `RECEIVED` or `STARTED`."""
    received: float
    kwargs: str


class TaskEvent(NamedTuple):
    kind: str
    """The event's type without its prefix `task-`, such as `received` or `succeeded`."""
    timestamp: float
    fields: dict[str, Any]


class TaskTable:
    """Adds our own task events to a `State`. Only the thread that owns the state may use it."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def tasks(self) -> Iterator[TaskSummary]:
        for task in self._state.tasks.values():
            yield TaskSummary(task.uuid, task.name, task.state, task.received, task.kwargs)

    def update(self, task_id: str, hostname: str, events: list[TaskEvent]) -> None:
        """Apply a task's events. A finished task is left as it is, and a started one is not started again."""
        state = self._state
        # Reading through `data` does not count as a use in the LRU cache.
        task = state.tasks.data.get(task_id)
        if task and task.ready:
            return
        # With a `local_received` time, an event would count as a heartbeat of its worker.
        common = {"uuid": task_id, "hostname": hostname, "clock": 0, "local_received": None}
        for kind, timestamp, fields in events:
            if not (task and task.started and kind in ("received", "started")):
                state.event({**common, **fields, "type": f"task-{kind}", "timestamp": timestamp})
        if hostname == NO_WORKER:  # remove the worker that Celery has created for that hostname
            state.tasks.data[task_id].worker = None
            state.workers.pop(NO_WORKER, None)
