"""Work on environments that no call waits for."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hermes_tasks.backends.base import BackendError
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.result import CallFailedError

THREADS = 8
logger = logging.getLogger(__name__)


class Chores:
    """Its threads do not hold up a worker's exit: whatever is left undone, a later sweep finds."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[tuple[str, Callable[[], object]]] = SimpleQueue()
        self._names: set[str] = set()
        self._lock = threading.Lock()
        for _ in range(THREADS):
            threading.Thread(target=self._work, name="chores", daemon=True).start()

    def add(self, name: str, chore: Callable[[], object]) -> None:
        """Does nothing if one of that name is waiting or being done."""
        with self._lock:
            if name not in self._names:
                self._names.add(name)
                self._waiting.put((name, chore))

    def _work(self) -> None:
        while True:
            name, chore = self._waiting.get()
            try:
                chore()
            except (BackendError, BrokerUnavailableError, CallFailedError) as error:
                logger.warning("Tidying up is put off: %s", error)
            except Exception:
                logger.exception("Tidying up failed")
            del chore
            with self._lock:
                self._names.remove(name)
