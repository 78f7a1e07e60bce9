"""Copies the calls' records from Redis into Flower's list of tasks.

Flower normally builds that list from the workers' task events. Those are not enough here, because many calls
end without reaching a worker, and one call's message may be sent twice.
"""

import logging
import time
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from hermes_tasks.broker.app import node_name
from hermes_tasks.broker.event_state import NO_WORKER, TaskEvent, TaskTable
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.calls import RESULT_TTL
from hermes_tasks.store.connection import Store
from hermes_tasks.store.feed import CallChange, CallFeed

POLL_INTERVAL = 0.25
_UNFINISHED = {"RECEIVED": "queued", "STARTED": "running"}
_FINAL_EVENTS = {"ok": "succeeded", "proposed": "succeeded", "cancelled": "revoked"}
logger = logging.getLogger(__name__)


class TaskMirror:
    """Polls Redis for changes to calls, and applies them to Flower's state on Flower's event loop."""

    def __init__(self, store: Store, state: Any, loop: Any) -> None:
        self._namespace = store.address.namespace
        self._tasks = TaskTable(state)
        self._metrics = state.metrics
        self._loop = loop
        unfinished = list(_find_unfinished(self._tasks))
        since = min([time.time() - RESULT_TTL, *(it.created for it in unfinished)])
        self._feed = CallFeed(store, datetime.fromtimestamp(since, UTC), unfinished)

    def run(self) -> None:
        was_reachable = True
        while True:
            try:
                for change in self._feed.read():
                    self._loop.add_callback(self._show, change)
                was_reachable = True
            except HermesTasksError as error:
                if was_reachable:
                    logger.warning("%s Flower goes on when it is back.", error)
                was_reachable = False
            except Exception:  # if this thread ended, Flower would show stale data with no sign of it
                logger.exception("Reading the calls failed")
            time.sleep(POLL_INTERVAL)

    def _show(self, change: CallChange) -> None:
        hostname = node_name(self._namespace, change.worker) if change.worker else NO_WORKER
        self._tasks.update(change.id, hostname, list(_to_celery_events(change)))
        if hostname == NO_WORKER:  # Flower has counted the task as prefetched by a worker with no name
            with suppress(KeyError):
                self._metrics.number_of_prefetched_tasks.remove(NO_WORKER, change.task)


def _to_celery_events(change: CallChange) -> Iterator[TaskEvent]:
    """Yield the events that a Celery worker would have sent for the call so far."""
    # Flower's search parses this, and finds a session's calls by `kwargs:session=ID`.
    label = {name: getattr(change, name) for name in ("tool", "profile", "session", "child")}
    common = {
        "name": change.task,
        "kwargs": repr({name: value for name, value in label.items() if value is not None}),
        "parent_id": change.parent_id,
    }
    yield TaskEvent("received", change.created, {**common, "args": "()"})
    if change.started:
        yield TaskEvent("started", change.started, common)
    if change.finished:
        kind = _FINAL_EVENTS.get(change.status, "failed")
        outcome = ": ".join(dict.fromkeys(filter(None, [change.status, change.code])))
        fields = {
            "result": outcome,
            "exception": outcome if kind == "failed" else None,
            "runtime": change.started and max(0, round(change.finished - change.started, 3)),
        }
        yield TaskEvent(kind, change.finished, {**common, **fields})


def _find_unfinished(table: TaskTable) -> Iterator[CallChange]:
    """Yield the unfinished calls that Flower's `--persistent` option has restored from its last run."""
    for task in table.tasks():
        with suppress(KeyError, TypeError, ValueError, SyntaxError):  # it has finished, or is not ours
            label = literal_eval(task.kwargs)
            yield CallChange(task.id, _UNFINISHED[task.state], task.name, created=task.received, **label)
