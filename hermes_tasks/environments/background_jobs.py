"""Work on environments that no call waits for."""

import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.throttle import Throttle
from hermes_tasks.environments.backoff import Backoff
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError

THREADS_PER_PLACE = 4
Chore = Callable[[], object]
logger = logging.getLogger(__name__)


class BackgroundJobs:
    """Each place has threads of its own, so one that does not answer holds up no other.

    Nor do they hold up a worker's exit: whatever is left undone, a later sweep finds.
    """

    def __init__(self) -> None:
        self.backoff = Backoff()
        self._logged = Throttle()
        self._waiting: dict[str, deque[tuple[str, Chore]]] = defaultdict(deque)
        self._threads: Counter[str] = Counter()
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def add(self, place: str, name: str, chore: Chore) -> None:
        """Does nothing if one of that name is waiting or being done."""
        with self._lock:
            if name in self._names:
                return
            self._names.add(name)
            self._waiting[place].append((name, chore))
            if self._threads[place] < THREADS_PER_PLACE:
                self._threads[place] += 1
                threading.Thread(target=self._work, args=(place,), name="chores", daemon=True).start()

    def _work(self, place: str) -> None:
        name = ""
        while True:
            with self._lock:
                self._names.discard(name)
                if not self._waiting[place]:
                    self._threads[place] -= 1
                    return
                name, chore = self._waiting[place].popleft()
            try:
                chore()
            except (BackendError, HermesTasksError, CallFailedError) as error:
                if self._logged.allows(str(error)):
                    logger.warning("Tidying up is put off: %s", error)
            except Exception as error:
                if self._logged.allows(repr(error)):
                    logger.exception("Tidying up failed")
