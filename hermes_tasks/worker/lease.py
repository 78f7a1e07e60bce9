"""A worker's lease: its proof of life, and so its right to run calls."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.formats import OlderWorkersError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.store import approvals, calls, workers
from hermes_tasks.store.connection import RETRY_INTERVAL, Store
from hermes_tasks.store.subscription import Subscription
from hermes_tasks.store.workers import WorkerIdentity, WorkerManifest

REPLY_SECONDS = 2.5
"""Short enough for a second try within one lease."""
logger = logging.getLogger(__name__)


class Lease:
    def __init__(
        self,
        address: BrokerAddress,
        identity: WorkerIdentity,
        service: Callable[[], WorkerManifest],
        active_calls: ActiveCalls,
        on_lost: Callable[[], None],
        on_work: Callable[[list[str]], None],
    ) -> None:
        """`on_work` is given the places where there is work to do on workspaces, and must not wait."""
        self.name = identity.name
        # Its own connections, so that no load of calls can hold up a heartbeat or a cancel.
        self._store = store = Store(address, connections=3, reply_timeout=REPLY_SECONDS)
        self._identity = identity
        self._service = service
        self._active_calls = active_calls
        self._on_lost = on_lost
        self._on_work = on_work
        self._due = threading.Event()
        self._released = False
        self._draining = False
        self.id = self._join_first()
        self._tried_at = self._renewed_at = time.monotonic()
        # A heartbeat brings the cancels that were published during a gap.
        self._cancels = Subscription(store, [identity.queue], self._hear, self._due.set)
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        """Its heartbeats have stopped, which no outage of Redis would cause."""
        return time.monotonic() - self._tried_at > TIMINGS.heartbeat_stuck

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self._renewed_at > TIMINGS.lease

    @property
    def is_ending(self) -> bool:
        return self._draining or self._released

    def drain(self) -> None:
        """Has its sessions go to other workers, each as soon as it has no call running here."""
        self._draining = True
        self._due.set()

    def release(self) -> None:
        self._released = True
        self._cancels.close()
        self._due.set()
        self._thread.join()
        with suppress(HermesTasksError):  # it then lapses
            workers.leave(self._store, self.id)

    def _join_first(self) -> str:
        """Waits for the leases to lapse of older workers that were killed just now."""
        give_up_at = time.monotonic() + TIMINGS.lease + TIMINGS.heartbeat_interval
        while True:
            try:
                return workers.join(self._store, self._identity, self._service(), had_lease=False)
            except OlderWorkersError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(RETRY_INTERVAL)

    def _hear(self, message: str) -> None:
        call_id, _, reason = message.partition(" ")
        if message == "heartbeat":
            self._due.set()
        elif reason == approvals.ANSWERED:
            self._active_calls.wake(call_id)
        else:
            self._active_calls.cancel(call_id, reason)

    def _keep(self) -> None:
        was_reachable = True
        while not self._released:
            self._tried_at = time.monotonic()
            try:
                self._beat()
                was_reachable, self._renewed_at = True, self._tried_at
            except HermesTasksError as error:
                if was_reachable:
                    logger.warning("%s Running calls go on; no new one starts meanwhile.", error)
                was_reachable = False
            except Exception:  # without this thread the worker would be alive, and of no use
                logger.exception("A heartbeat failed")
            self._due.wait(TIMINGS.heartbeat_interval if was_reachable else RETRY_INTERVAL)
            self._due.clear()

    def _beat(self) -> None:
        claimed = set(self._active_calls.claimed)
        heartbeat = workers.heartbeat(self._store, self.id)
        if heartbeat is None:
            logger.warning("The broker no longer knows this worker, which stops its calls and joins again.")
            self._active_calls.cancel_all("worker_lost")
            self._on_lost()
            self.id = workers.join(self._store, self._identity, self._service(), had_lease=True)
            self._due.set()
        else:
            self._reconcile(claimed, heartbeat.running)
            self._on_work(heartbeat.places)
        if self._draining:
            workers.drain(self._store, self.id)

    def _reconcile(self, claimed: set[str], on_record: dict[str, str]) -> None:
        """A replica that took over may have missed a claim or a result. To a call that merely ended while the
        heartbeat was on its way, neither remedy does anything.
        """
        for call_id in claimed - on_record.keys():
            self._active_calls.cancel(call_id, "broker_reset")
        for call_id, reason in on_record.items():
            if call_id not in self._active_calls:
                lost = call_error("broker_reset").result().model_copy(update={"worker": self.name})
                calls.finish(self._store, call_id, self.id, lost)
            elif reason:
                self._active_calls.cancel(call_id, reason)
