"""Removes deleted sessions from a worker's snapshot store."""

import logging
import threading
import time
from collections.abc import Callable

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.snapshots.errors import SnapshotStoreError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.store import deletions
from hermes_tasks.store.connection import Store
from hermes_tasks.store.deletions import LoggedDeletion

logger = logging.getLogger(__name__)


class StoreDeletions:
    """Follows Redis's log of deletions in a background thread. What fails is tried again later."""

    def __init__(self, store: Store, get_lease_id: Callable[[], str], worker_store: WorkerStore) -> None:
        self._store = store
        self._get_lease_id = get_lease_id
        self._worker_store = worker_store
        self._snapshot_store = worker_store.snapshot_store
        self._last_problem = ""
        self._due = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="store-deletions", daemon=True).start()

    def schedule(self) -> None:
        """Have the thread look at the log. This does not block."""
        self._due.set()

    def _run(self) -> None:
        while self._due.wait():
            self._due.clear()
            try:
                while self._worker_store.is_available and self._run_batch():
                    pass
                continue
            except SnapshotStoreError as error:
                self._report(error)
            except HermesTasksError:  # the heartbeat logs an outage of Redis
                pass
            except Exception:
                logger.exception("Deleting sessions from the store failed, and is tried again")
            time.sleep(TIMINGS.store_probe_interval / 3)

    def _report(self, error: SnapshotStoreError) -> None:
        # One record that cannot be removed must not make the whole store count as down.
        self._worker_store.request_probe()
        if str(error) != self._last_problem:
            self._last_problem = str(error)
            logger.warning("Deleting a session from the store failed, and is tried again. %s.", error)

    def _run_batch(self) -> bool:
        """Do the next deletions, and return whether there were any."""
        store_id = self._worker_store.id
        if not (store_id and (batch := deletions.take(self._store, self._get_lease_id(), store_id))):
            return False
        last_id, found, failure = None, [], None
        try:
            # A new worker's own store is told of the whole log, and has none of those sessions.
            may_have_records = self._worker_store.is_shared or any(self._snapshot_store.list_sessions())
            for deletion in batch:
                if not self._worker_store.is_available:
                    break
                try:
                    if (may_have_records or store_id in deletion.stores) and self._delete(deletion, store_id):
                        found += [deletion] if deletion.only_if_found else []
                except SnapshotStoreError as error:  # the later ones may still succeed, even in a full store
                    self._report(error)
                    failure = error
                last_id = last_id if failure else deletion.id
        finally:
            deletions.finish(self._store, store_id, last_id, found)
        if failure:
            raise failure
        return True

    def _delete(self, deletion: LoggedDeletion, store_id: str) -> bool:
        """Delete a session from the store, unless it cannot be there. Return whether it was deleted."""
        may_be_written_late = self._worker_store.is_shared or store_id in deletion.stores
        is_due = may_be_written_late and not deletion.only_if_found
        if not (is_due or self._snapshot_store.has_records(deletion.root, until=deletion.time)):
            return False
        self._snapshot_store.delete_session(deletion.root, deletion.time)
        return True
