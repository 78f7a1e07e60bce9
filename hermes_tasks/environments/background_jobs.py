"""Runs the work on environments and workspaces that no call waits for."""

import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.throttle import Throttle
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError

Job = Callable[[], object]
logger = logging.getLogger(__name__)


class BackgroundJobs:
    """A job queue and a few threads for each place, so that an unresponsive place delays no other.

    The threads are daemons and do not delay the worker's exit. A later sweep finds whatever was left undone.
    """

    def __init__(self, threads_per_place: int = 4) -> None:
        self._threads_per_place = threads_per_place
        self._log_throttle = Throttle()
        self._queues: dict[str, deque[tuple[str, Job]]] = defaultdict(deque)
        self._thread_counts: Counter[str] = Counter()
        self._pending_names: set[str] = set()
        self._lock = threading.Lock()

    def add(self, place: str, name: str, job: Job) -> None:
        """Queue a job, unless a job with the same name is already queued or running."""
        with self._lock:
            if name in self._pending_names:
                return
            self._pending_names.add(name)
            self._queues[place].append((name, job))
            if self._thread_counts[place] < self._threads_per_place:
                self._thread_counts[place] += 1
                threading.Thread(
                    target=self._run_jobs, args=(place,), name="environment-jobs", daemon=True
                ).start()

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
