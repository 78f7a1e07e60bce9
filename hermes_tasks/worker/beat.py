"""Beat, which regularly asks every worker to sweep its environments."""

import logging
import signal
import threading

from hermes_tasks.broker.beat import Beat, make_beat_service
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError, StoreError
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store

logger = logging.getLogger(__name__)


def run_beat(address: BrokerAddress) -> int:
    """Run beat as this process's only service until SIGTERM or Ctrl-C, and return the exit code."""
    store = Store(address)
    store.ping()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger.info("Beat is ready at %s.", address)
    make_beat(store).start()
    return 0


def start_beat(store: Store) -> None:
    """Run beat in a background thread of a worker's process."""
    threading.Thread(target=make_beat(store).start, name="beat", daemon=True).start()


def make_beat(store: Store) -> Beat:
    """Return a beat that has not started. Beat keeps no state, so a fleet may run any number of them."""
    was_reachable = True

    def request_sweeps(interval: float) -> None:
        # Every worker gets its own task, because each can sweep only the places that it reaches.
        nonlocal was_reachable
        try:
            workers.request_sweeps(store, interval * 0.9)
            was_reachable = True
        except HermesTasksError as error:
            if was_reachable and not isinstance(error, StoreError):  # the store logs its own errors
                logger.warning("%s Beat goes on when it is back.", error)
            was_reachable = False

    return make_beat_service(store.address, request_sweeps)
