"""A worker's lease: the record in Redis that shows that the worker is alive and may run calls."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.formats import OlderWorkersError
from hermes_tasks.store import workers
from hermes_tasks.store.connection import RETRY_INTERVAL, Store
from hermes_tasks.store.workers import StoreStatus, Withdrawal, WorkerIdentity, WorkerManifest
from hermes_tasks.worker.reconciliation import CallReconciler

logger = logging.getLogger(__name__)


class Lease:
    """Joins the fleet, and renews the worker's lease with heartbeats from a background thread.

    If Redis no longer has the lease, the fleet has given the worker up for dead. The worker then calls
    `on_lost` and joins again, with a new `id`.
    """

    def __init__(
        self,
        store: Store,
        identity: WorkerIdentity,
        get_manifest: Callable[[], WorkerManifest],
        reconciler: CallReconciler,
        *,
        get_store_status: Callable[[], StoreStatus],
        on_lost: Callable[[], None],
        on_workspace_work: Callable[[list[str]], None],
        on_deletions: Callable[[], None],
    ) -> None:
        """`on_workspace_work` is called with the places whose workspaces need work, and `on_deletions` if
        the snapshot store has sessions to remove. Neither may block.
        """
        self._store = store
        self._identity = identity
        self._get_manifest = get_manifest
        self._reconciler = reconciler
        self._get_store_status = get_store_status
        self._on_deletions = on_deletions
        self._on_lost = on_lost
        self._on_workspace_work = on_workspace_work
        self._heartbeat_due = threading.Event()
        self._is_released = False
        self.withdrawal: Withdrawal | None = None
        self._has_withdrawn = False
        self._withdrawal_lock = threading.Lock()
        self.id = self._join_at_startup()
        self._attempted_at = self._renewed_at = time.monotonic()
        self._thread = threading.Thread(target=self._run_heartbeats, name="lease", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        """Whether the worker has stopped even attempting heartbeats. A Redis outage does not cause this."""
        return time.monotonic() - self._attempted_at > TIMINGS.heartbeat_stuck

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self._renewed_at > TIMINGS.lease

    @property
    def is_ending(self) -> bool:
        return self.withdrawal == "stopping" or self._is_released

    def request_heartbeat(self) -> None:
        """Send the next heartbeat now instead of at its usual time."""
        self._heartbeat_due.set()

    def withdraw(self, reason: Withdrawal | None) -> None:
        """Take the worker out of service or, without a reason, put it back. Stopping cannot be undone.

        Its sessions then go to other workers, each as soon as it has no call running here.
        """
        if self.withdrawal != "stopping":
            self.withdrawal = reason
        self.request_heartbeat()

    def send_withdrawal(self) -> None:
        """Tell Redis what `withdraw` was last given. Each heartbeat does that too."""
        with self._withdrawal_lock:
            reason = self.withdrawal
            if reason or self._has_withdrawn:
                self._has_withdrawn = True
                workers.withdraw(self._store, self.id, reason)
                if reason is None:
                    workers.publish(self._store, self.id, self._get_manifest())
                    self._has_withdrawn = False

    def release(self) -> None:
        """Stop the heartbeats and leave the fleet."""
        self._is_released = True
        self._heartbeat_due.set()
        self._thread.join()
        with suppress(HermesTasksError):  # the lease then expires by itself
            workers.leave(self._store, self.id)

    def _join_at_startup(self) -> str:
        """Join the fleet. If older workers were just killed, wait for their leases to expire."""
        deadline = time.monotonic() + TIMINGS.lease + TIMINGS.heartbeat_interval
        while True:
            try:
                return workers.join(self._store, self._identity, self._get_manifest(), had_lease=False)
            except OlderWorkersError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_INTERVAL)

    def _run_heartbeats(self) -> None:
        was_reachable = True
        while not self._is_released:
            self._attempted_at = time.monotonic()
            try:
                self._send_heartbeat()
                was_reachable, self._renewed_at = True, self._attempted_at
            except HermesTasksError as error:
                if was_reachable:
                    logger.warning("%s Running calls go on; no new one starts meanwhile.", error)
                was_reachable = False
            except Exception:  # if this thread ended, the worker would stay alive but never get a call
                logger.exception("A heartbeat failed")
            self._heartbeat_due.wait(TIMINGS.heartbeat_interval if was_reachable else RETRY_INTERVAL)
            self._heartbeat_due.clear()

    def _send_heartbeat(self) -> None:
        claimed_before = self._reconciler.claimed_calls()
        reply = workers.heartbeat(self._store, self.id, self._get_store_status())
        if reply is None:
            logger.warning("The broker no longer knows this worker, which stops its calls and joins again.")
            self._on_lost()
            manifest = self._get_manifest()
            if self.withdrawal == "drained":  # its disk may go at any moment
                manifest = manifest.model_copy(update={"profiles": {}, "tool_manifests": {}})
            self.id = workers.join(self._store, self._identity, manifest, had_lease=True)
            self.request_heartbeat()
        else:
            self._reconciler.reconcile(self.id, claimed_before, reply.running)
            self._on_workspace_work(reply.places)
            if reply.has_deletions:
                self._on_deletions()
        self.send_withdrawal()
