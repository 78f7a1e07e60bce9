"""Keeps Flower's tasks equal to the calls' records.

A worker's own events cannot do that: many calls end with no worker, and a message may be sent twice.
"""

import logging
import time
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from hermes_tasks.broker.app import node_name
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.calls import RESULT_TTL
from hermes_tasks.store.connection import Store
from hermes_tasks.store.feed import CallChange, CallFeed

POLL_INTERVAL = 0.25
_NO_WORKER = ""
_UNFINISHED = {"RECEIVED": "queued", "STARTED": "running"}
_FINAL_EVENTS = {"ok": "succeeded", "proposed": "succeeded", "cancelled": "revoked"}
logger = logging.getLogger(__name__)


class TaskMirror:
    def __init__(self, store: Store, state: Any, loop: Any) -> None:
        self._namespace = store.address.namespace
        self._state = state
        self._loop = loop
        left_open = list(_find_unfinished(state))
        since = min([time.time() - RESULT_TTL, *(it.created for it in left_open)])
        self._feed = CallFeed(store, datetime.fromtimestamp(since, UTC), left_open)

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
            except Exception:  # without this thread the pages would look right, and be stale
                logger.exception("Reading the calls failed")
            time.sleep(POLL_INTERVAL)

    def _show(self, change: CallChange) -> None:
        state = self._state
        if (task := state.tasks.data.get(change.id)) and task.ready:
            return
        hostname = node_name(self._namespace, change.worker) if change.worker else _NO_WORKER
        common = {
            "uuid": change.id,
            "name": change.task,
            "kwargs": repr({"tool": change.tool, "profile": change.profile}),
            "parent_id": change.parent_id,
            "hostname": hostname,
            "clock": 0,
            "local_received": None,  # or it would count as a heartbeat of the worker
        }
        for kind, moment, fields in _to_celery_events(change):
            if not (task and task.started and kind in ("received", "started")):
                state.event({**common, **fields, "type": f"task-{kind}", "timestamp": moment})
        if hostname == _NO_WORKER:  # Flower has made up a worker for it
            state.tasks.data[change.id].worker = None
            state.workers.pop(_NO_WORKER, None)
            with suppress(KeyError):
                state.metrics.number_of_prefetched_tasks.remove(_NO_WORKER, change.task)


def _to_celery_events(change: CallChange) -> Iterator[tuple[str, float, dict[str, Any]]]:
    yield "received", change.created, {"args": "()"}
    if change.started:
        yield "started", change.started, {}
    if change.finished:
        kind = _FINAL_EVENTS.get(change.status, "failed")
        outcome = ": ".join(dict.fromkeys(filter(None, [change.status, change.code])))
        fields = {
            "result": outcome,
            "exception": outcome if kind == "failed" else None,
            "runtime": change.started and max(0, round(change.finished - change.started, 3)),
        }
        yield kind, change.finished, fields


def _find_unfinished(state: Any) -> Iterator[CallChange]:
    """Those that `--persistent` has brought back."""
    for task in state.tasks.values():
        with suppress(KeyError, TypeError, ValueError, SyntaxError):  # ended, or another application's
            label = literal_eval(task.kwargs)
            yield CallChange(task.uuid, _UNFINISHED[task.state], task.name, created=task.received, **label)
