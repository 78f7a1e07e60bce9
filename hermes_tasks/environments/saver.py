"""Decides when the environments that a worker holds are saved."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.throttle import Throttle
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.saves import SaveWriter, StaleCopyError, SupersededError
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.errors import SnapshotStoreError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.store.heads import HeadRecords

MAX_CONCURRENT_SAVES = 12
"""Enough that a few large saves do not hold up the small ones."""
_LOCK_POLL_INTERVAL = 0.1
logger = logging.getLogger(__name__)


class SaverStatus(NamedTuple):
    """How a worker's saves are doing."""

    saves: int
    failures: int
    unsaved: int
    """How many environments have changes that may not be in the store."""
    oldest_unsaved_seconds: float


@dataclass
class _Progress:
    """How far one environment is saved. One that this worker has just attached to counts as unsaved."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held during any work on the environment's trees."""
    stoppable: CancelScope | None = None
    """The scope of a running save that gives way to a call."""
    pauses: int = 0
    saved_calls: int | None = None
    """The environment's `finished_calls` when the latest save began, unless that save failed."""
    is_complete: bool = False
    has_failed: bool = False
    is_superseded: bool = False
    attempted_at: float = -math.inf
    unsaved_since: float | None = None


class Saver:
    """Saves an environment in the background when its calls pause, at an interval, and before it ends."""

    def __init__(
        self,
        held: Mapping[str, Environment],
        writer: SaveWriter,
        records: HeadRecords,
        worker_store: WorkerStore,
    ) -> None:
        self.on_stale: Callable[[Environment], None] = lambda _: None
        """Called with an environment that must end, because its copy is stale. It must not block."""
        self._held = held
        self._writer = writer
        self._records = records
        self._worker_store = worker_store
        self._jobs = BackgroundJobs(MAX_CONCURRENT_SAVES)
        self._progress: WeakKeyDictionary[Environment, _Progress] = WeakKeyDictionary()
        self._last_saves: dict[str, CancelScope] = {}
        """By root: the scopes of last saves that a new environment at the same place makes needless."""
        self._awaited: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._log_throttle = Throttle()
        self._saves = self._failures = 0
        self._is_stopping = False

    def schedule(self) -> None:
        """Start the saves that are due."""
        for environment in list(self._held.values()):
            if self._is_due(environment):
                self.save_soon(environment)

    def save_soon(self, environment: Environment) -> None:
        self._jobs.add("", environment.record.id, partial(self._save_in_background, environment))

    def prepare_to_stop(self) -> None:
        """From now on, save each environment as soon as it has no call. Its session is waiting to move."""
        self._is_stopping = True
        self.schedule()

    def save_all(self, should_give_up: Callable[[], bool] = lambda: False) -> None:
        """Save every held environment, and wait for that."""
        slots = threading.Semaphore(MAX_CONCURRENT_SAVES)
        has_failed = threading.Event()  # one attempt shows whether a store that was down is back

        def save(environment: Environment) -> None:
            with slots, self._get_progress(environment).lock:
                is_hopeless = has_failed.is_set() and not self._worker_store.is_available
                if self._is_unsaved(environment) and not (
                    is_hopeless or self._attempt(environment, CancelScope())
                ):
                    has_failed.set()

        outcomes = [run_in_thread("save", partial(save, it)) for it in list(self._held.values())]
        while wait(outcomes, _LOCK_POLL_INTERVAL).not_done and not should_give_up():
            pass

    def save_now(self, environment: Environment) -> None:
        """Save an environment if it has changed, and wait for that."""
        with self.pause(environment):
            self.save_paused(environment, CancelScope())

    def save_paused(self, environment: Environment, cancel_scope: CancelScope) -> None:
        """Save an environment within `pause`. A failure is only reported."""
        if self._is_unsaved(environment):
            self._attempt(environment, cancel_scope)

    def save_last(self, environment: Environment, *, with_workspace: bool, is_leaving: bool = False) -> None:
        """Save an environment that is about to end. A failure is only reported.

        Unless its session `is_leaving` the place, the workspace is safe where it is, and is saved only if
        that holds nobody up.
        """
        record = environment.record
        if not (record.persistent and environment.is_alive) or self._get_progress(environment).is_superseded:
            return
        if not (self._worker_store.is_available or is_leaving) and self._is_unsaved(environment):
            return
        with self.pause(environment):
            if not self._is_unsaved(environment):
                with suppress(HermesTasksError):
                    self._records.mark_saved(record.session, record.id, 0, is_last=True)
                return
            if with_workspace and self._writer.keeps_workspace(environment):
                scope = CancelScope()
                if not is_leaving:
                    scope.cancel_after(TIMINGS.last_save_timeout, "time_limit")
                    self._last_saves[record.session] = scope
                    if record.session in self._awaited:
                        scope.cancel("cancelled")
                try:
                    if self._attempt(environment, scope, is_last=True) or not self._worker_store.is_available:
                        return
                finally:
                    self._last_saves.pop(record.session, None)
            self._attempt(environment, CancelScope(), with_workspace=False, is_last=True)

    @contextmanager
    def hurry(self, root: str) -> Iterator[None]:
        """Cut the last save of a session's previous environment short, while a call waits in the block."""
        with self._lock:
            self._awaited[root] += 1
        if scope := self._last_saves.get(root):
            scope.cancel("cancelled")
        try:
            yield
        finally:
            with self._lock:
                self._awaited -= Counter([root])

    @contextmanager
    def pause(self, environment: Environment, cancel_scope: CancelScope | None = None) -> Iterator[None]:
        """Stop an environment's background save, and keep all other work off its trees during the block."""
        progress = self._get_progress(environment)
        with self._lock:
            progress.pauses += 1
            running = progress.stoppable
        try:
            if running:
                running.cancel("cancelled")
            while not progress.lock.acquire(timeout=_LOCK_POLL_INTERVAL):
                if cancel_scope:
                    cancel_scope.raise_if_cancelled()
            try:
                yield
            finally:
                progress.lock.release()
        finally:
            with self._lock:
                progress.pauses -= 1

    def complete_checkout(self, environment: Environment, cancel_scope: CancelScope) -> None:
        """Finish a checkout that an outage has put off. Call it within `pause`, before a snapshot."""
        with suppress(SupersededError):
            self._writer.complete_checkout(environment, cancel_scope)

    def would_lose_files(self, environment: Environment) -> bool:
        """Return whether files would end with an environment, because they cannot be saved at present."""
        is_failing = self._get_progress(environment).has_failed or not self._worker_store.is_available
        return environment.has_ephemeral_files and is_failing and self._is_unsaved(environment)

    def status(self) -> SaverStatus:
        now = time.monotonic()
        unsaved = [self._get_progress(it) for it in list(self._held.values()) if self._is_unsaved(it)]
        oldest = max((now - (it.unsaved_since or now) for it in unsaved), default=0)
        return SaverStatus(self._saves, self._failures, len(unsaved), oldest)

    def _get_progress(self, environment: Environment) -> _Progress:
        with self._lock:
            return self._progress.setdefault(environment, _Progress())

    def _is_unsaved(self, environment: Environment) -> bool:
        progress = self._get_progress(environment)
        is_saved = progress.is_complete and progress.saved_calls == environment.finished_calls
        return (
            environment.record.persistent
            and not progress.is_superseded
            and (environment.has_calls or not is_saved)
        )

    def _is_due(self, environment: Environment) -> bool:
        progress, now = self._get_progress(environment), time.monotonic()
        if not (self._is_unsaved(environment) and environment.is_alive):
            return False
        progress.unsaved_since = progress.unsaved_since or now
        if progress.has_failed:
            return now - progress.attempted_at >= TIMINGS.save_retry_interval
        has_paused = not environment.has_calls and progress.saved_calls != environment.finished_calls
        # Without a shared store no session moves, so only a crash of its guest can make a save matter.
        if has_paused and self._worker_store.is_shared:
            return self._is_stopping or now - environment.last_call_ended >= TIMINGS.save_delay
        return now - max(progress.unsaved_since, progress.attempted_at) >= TIMINGS.save_interval

    def _save_in_background(self, environment: Environment) -> None:
        progress, scope = self._get_progress(environment), CancelScope()
        with self._lock:
            if progress.pauses or not progress.lock.acquire(blocking=False):
                return
            progress.stoppable = scope
        try:
            if self._held.get(environment.record.id) is environment:
                self._attempt(environment, scope, is_background=True)
        finally:
            progress.stoppable = None
            progress.lock.release()

    def _attempt(
        self,
        environment: Environment,
        scope: CancelScope,
        *,
        with_workspace: bool = True,
        is_background: bool = False,
        is_last: bool = False,
    ) -> bool:
        """Save an environment whose lock is held. Return False if another attempt could do better."""
        record, progress = environment.record, self._get_progress(environment)
        finished_calls, had_calls, began = environment.finished_calls, environment.has_calls, time.monotonic()
        try:
            save = self._writer.save(
                environment, scope, with_workspace=with_workspace, is_background=is_background
            )
            is_idle = (
                not (had_calls or environment.has_calls) and finished_calls == environment.finished_calls
            )
            is_complete = is_idle and self._records.mark_saved(
                record.session, record.id, save.began, is_complete=save.is_complete, is_last=is_last
            )
        except SupersededError as error:
            progress.is_superseded = True
            if isinstance(error, StaleCopyError):
                self.on_stale(environment)
            return True
        except (SnapshotStoreError, CallFailedError, HermesTasksError) as error:
            if not scope.reason:
                self._record_failure(environment, error)
            return False
        self._worker_store.report_success()
        self._saves += 1
        progress.saved_calls, progress.is_complete, progress.has_failed = finished_calls, is_complete, False
        progress.attempted_at, progress.unsaved_since = time.monotonic(), None if is_complete else began
        return True

    def _record_failure(self, environment: Environment, error: Exception) -> None:
        progress = self._get_progress(environment)
        progress.has_failed, progress.attempted_at = True, time.monotonic()
        self._failures += 1
        if isinstance(error, SnapshotStoreError):
            self._worker_store.report_failure(error)
        if self._log_throttle.allows(str(error)):
            logger.warning("The workspace %s could not be saved: %s", environment.record.session, error)
