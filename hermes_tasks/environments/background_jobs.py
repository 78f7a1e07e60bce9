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

MAX_THREADS_PER_PLACE = 4
Job = Callable[[], object]
logger = logging.getLogger(__name__)


class BackgroundJobs:
    """Each place has threads of its own, so one that does not answer holds up no other.

    Nor do they hold up a worker's exit: whatever is left undone, a later sweep finds.
    """

    def __init__(self) -> None:
        self.backoff = Backoff()
        self._log_throttle = Throttle()
        self._queues: dict[str, deque[tuple[str, Job]]] = defaultdict(deque)
        self._thread_counts: Counter[str] = Counter()
        self._pending_names: set[str] = set()
        self._lock = threading.Lock()

    def add(self, place: str, name: str, job: Job) -> None:
        """Does nothing if one of that name is waiting or being done."""
        with self._lock:
            if name in self._pending_names:
                return
            self._pending_names.add(name)
            self._queues[place].append((name, job))
            if self._thread_counts[place] < MAX_THREADS_PER_PLACE:
                self._thread_counts[place] += 1
                threading.Thread(target=self._run_jobs, args=(place,), name="chores", daemon=True).start()

    def _run_jobs(self, place: str) -> None:
        name = ""
        while True:
            with self._lock:
                self._pending_names.discard(name)
                if not self._queues[place]:
                    self._thread_counts[place] -= 1
                    return
                name, job = self._queues[place].popleft()
            try:
                job()
            except (BackendError, HermesTasksError, CallFailedError) as error:
                if self._log_throttle.allows(str(error)):
                    logger.warning("Tidying up is put off: %s", error)
            except Exception as error:
                if self._log_throttle.allows(repr(error)):
                    logger.exception("Tidying up failed")
