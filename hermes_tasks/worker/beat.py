"""Celery beat, with the one thing that it schedules: the sweep."""

import logging
import threading
from typing import Any

from celery.beat import Scheduler, Service

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.errors import HermesTasksError, StoreError
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store

logger = logging.getLogger(__name__)


def start_beat(store: Store) -> None:
    """Inside a worker's process."""
    threading.Thread(target=make_beat(store).start, name="beat", daemon=True).start()


def make_beat(store: Store) -> Any:
    """It keeps no state, so any number may run. `start()` runs it until `stop()`."""

    class EachWorker(Scheduler):  # type: ignore[misc]
        """Sends to every live worker's own queue, since each can sweep only what it reaches."""

        was_reachable = True

        def apply_entry(self, entry: Any, producer: object = None) -> None:
            try:
                workers.request_sweeps(store, entry.schedule.seconds * 0.9)
                self.was_reachable = True
            except HermesTasksError as error:
                if self.was_reachable and not isinstance(error, StoreError):  # the store has logged that
                    logger.warning("%s Beat goes on when it is back.", error)
                self.was_reachable = False

        @property
        def producer(self) -> None:
            """Celery's own connection is not needed."""

    return Service(make_app(store.address), scheduler_cls=EachWorker)
