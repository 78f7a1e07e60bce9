"""The work on workspaces that Redis cannot do, because only a worker can reach a place."""

import logging
import time
from collections.abc import Callable
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.backoff import Backoff
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.places import BackendGroup, BackendProvider, destination_id
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.workspaces import PlaceReporter, WorkspaceStore

BATCH_TIME_LIMIT = 0.8
"""After this many seconds a batch skips what is not urgent, so the next heartbeat can bring urgent work."""
logger = logging.getLogger(__name__)


class WorkspaceMaintenance:
    """Lists, dates and removes the workspaces at this worker's places. Failed steps are retried later."""

    def __init__(
        self,
        provider: BackendProvider,
        workspaces: WorkspaceStore,
        locks: SessionLocks,
        jobs: BackgroundJobs,
        backoff: Backoff,
        lifecycle: Lifecycle,
    ) -> None:
        self.on_listed: Callable[[str, list[str]], None] = lambda place, names: None
        """Called with each place that has been listed, and its workspaces."""
        self._provider = provider
        self._workspaces = workspaces
        self._locks = locks
        self._jobs = jobs
        self._backoff = backoff
        self._lifecycle = lifecycle

    def schedule(self, places: list[str]) -> None:
        """Start a background job for each place at which the last heartbeat found pending work."""
        for place in places:
            self._jobs.add(place, f"{place} workspaces", partial(self._work_at, place))

    def report(self, place: str, group: BackendGroup) -> list[str]:
        """Tell Redis which workspaces a place has, and return those that are past their retention."""
        backend = group.backend
        reporter = PlaceReporter(
            worker=backend.context.owner,
            backend=backend.terminal.backend,
            destination=destination_id(backend),
            retention_seconds=max(terminal.workspace_retention_seconds for terminal in group.terminals),
        )
        try:
            names = list(filter(ID_PATTERN.fullmatch, backend.workspaces()))
        except Exception:
            self._workspaces.record_listing_failure(place)
            raise
        overdue = self._workspaces.report(place, reporter, names)
        self.on_listed(place, names)
        return overdue

    def remove_if_overdue(self, backend: Backend, place: str, name: str) -> None:
        """Remove a workspace that is still past its retention, unless its session's lock is taken."""
        with self._locks.hold(name, wait=False) as has_lock:
            if has_lock and self._workspaces.is_overdue(name):
                logger.info("Removing the workspace %s, which is past its retention.", name)
                backend.remove_workspace(name)
                self._workspaces.forget(place, name)

    def _work_at(self, place: str) -> None:
        if group := self._provider.reachable_places().get(place):
            run_batch = partial(self._run_batch, place, group)
            self._backoff.attempt(place, "Work on workspaces", run_batch, raise_if_unreachable=False)

    def _run_batch(self, place: str, group: BackendGroup) -> None:
        work = self._workspaces.pending_work(place)
        if work.must_list:
            self._backoff.attempt(place, "Listing the workspaces", partial(self.report, place, group))
            work = self._workspaces.pending_work(place)
        deadline = time.monotonic() + BATCH_TIME_LIMIT
        for name, is_removal in (work.urgent | work.other).items():
            if name not in work.urgent and time.monotonic() > deadline:
                break
            if not ID_PATTERN.fullmatch(name):
                continue
            if is_removal:
                remove = partial(self._lifecycle.remove_deleted, group.backend, place, name)
                self._backoff.attempt(place, f"Deleting the workspace {name}", remove)
            else:
                measure = partial(self._record_modified, group.backend, place, name)
                self._backoff.attempt(place, f"Measuring the workspace {name}", measure)

    def _record_modified(self, backend: Backend, place: str, name: str) -> None:
        self._workspaces.record_modified(place, name, backend.workspace_modified(name))
