"""A worker's lease: its proof of life, and so its right to run calls."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription
from hermes_tasks.store.workers import Identity, Service
from hermes_tasks.worker.running import RunningCalls

HEARTBEAT_SECONDS = 1
logger = logging.getLogger(__name__)


class Lease:
    def __init__(
        self,
        store: Store,
        identity: Identity,
        service: Callable[[], Service],
        running: RunningCalls,
        on_lost: Callable[[], None],
    ) -> None:
        self.name = identity.name
        self._store = store
        self._join: Callable[[], str] = lambda: workers.join(store, identity, service())
        self._running = running
        self._on_lost = on_lost
        self._due = threading.Event()
        self._released = False
        self._draining = False
        self.id = self._join()
        # A heartbeat brings the cancels that were published during a gap.
        self._cancels = Subscription(store, [identity.queue], self._hear, self._due.set)
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Has its sessions go to other workers, each as soon as it has no call running here."""
        self._draining = True
        self._due.set()

    def release(self) -> None:
        self._released = True
        self._cancels.close()
        self._due.set()
        self._thread.join()
        with suppress(BrokerUnavailableError):  # it then lapses
            workers.leave(self._store, self.id)

    def _hear(self, message: str) -> None:
        call_id, _, reason = message.partition(" ")
        self._running.cancel(call_id, reason)

    def _keep(self) -> None:
        was_reachable = True
        while not self._released:
            try:
                self._beat()
                was_reachable = True
            except BrokerUnavailableError as error:
                if was_reachable:
                    logger.warning("%s Running calls go on; no new one starts until it is back.", error)
                was_reachable = False
            except Exception:  # without this thread the worker would be alive, and of no use
                logger.exception("A heartbeat failed")
            self._due.wait(HEARTBEAT_SECONDS)
            self._due.clear()

    def _beat(self) -> None:
        cancelled = workers.heartbeat(self._store, self.id)
        if cancelled is None:
            logger.warning("The broker no longer knows this worker, which stops its calls and joins again.")
            self._running.cancel_all("worker_lost")
            self._on_lost()
            self.id = self._join()
        if self._draining:
            workers.drain(self._store, self.id)
        for call_id, reason in (cancelled or {}).items():
            self._running.cancel(call_id, reason)
