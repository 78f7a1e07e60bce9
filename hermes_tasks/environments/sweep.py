"""The periodic clean-up that Celery beat triggers on each worker."""

import logging
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.backoff import Backoff
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import LifetimeUpdater
from hermes_tasks.environments.places import BackendGroup, BackendProvider
from hermes_tasks.environments.workspaces import WorkspaceMaintenance
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentStore

MAX_SCAN_INTERVAL = 300
logger = logging.getLogger(__name__)


class Sweeper:
    """Reconciles environments that are due a check, and scans places for orphans and old workspaces."""

    def __init__(
        self,
        provider: BackendProvider,
        records: EnvironmentStore,
        jobs: BackgroundJobs,
        backoff: Backoff,
        lifecycle: Lifecycle,
        lifetimes: LifetimeUpdater,
        maintenance: WorkspaceMaintenance,
    ) -> None:
        self._provider = provider
        self._records = records
        self._jobs = jobs
        self._backoff = backoff
        self._lifecycle = lifecycle
        self._lifetimes = lifetimes
        self._maintenance = maintenance

    def sweep(self, *, orphans: bool) -> None:
        """Schedule the work as background jobs, so that a host that is down does not delay the others.

        With `orphans`, a scan also destroys the environments that have no record in Redis.
        """
        groups = self._provider.reachable_places()
        self._backoff.attempt("", "Looking for expired environments", partial(self._schedule_due, groups))
        for place, group in groups.items():
            self._backoff.attempt(place, "Starting a scan", partial(self._start_scan, place, group, orphans))

    def _schedule_due(self, groups: dict[str, BackendGroup]) -> None:
        for record in self._records.list_due(groups):
            self._jobs.add(record.place, record.id, partial(self._reconcile, record))

    def _reconcile(self, record: EnvironmentRecord) -> None:
        self._lifetimes.update_record(record)
        self._lifecycle.reconcile(record)

    def _start_scan(self, place: str, group: BackendGroup, orphans: bool) -> None:
        # A scan may have to log in to a host, so it runs no more often than anything there can expire.
        periods = (min(it.lifetime_seconds, it.workspace_retention_seconds) for it in group.terminals)
        if self._records.try_start_scan(place, max(1, min(MAX_SCAN_INTERVAL, *periods))):
            self._jobs.add(place, place, partial(self._scan, place, group, orphans))

    def _scan(self, place: str, group: BackendGroup, orphans: bool) -> None:
        if orphans:
            remove_orphans = partial(self._remove_orphans, group.backend, place)
            self._backoff.attempt(place, "Looking for orphans", remove_orphans)
        for name in self._maintenance.report(place, group):
            remove = partial(self._maintenance.remove_if_overdue, group.backend, place, name)
            self._backoff.attempt(place, f"Removing the workspace {name}", remove)

    def _remove_orphans(self, backend: Backend, place: str) -> None:
        # List first and check Redis second. An environment's record, or its mark as a warm one, is written
        # before it exists, so none that is just being created can pass for an orphan.
        listed = list(filter(ID_PATTERN.fullmatch, backend.environments()))
        for orphan in self._records.find_orphans(listed):
            remove = partial(_remove_orphan, backend, orphan)
            self._backoff.attempt(place, f"Removing the environment {orphan}", remove)


def _remove_orphan(backend: Backend, environment_id: str) -> None:
    logger.info("Removing the orphaned environment %s.", environment_id)
    backend.destroy(environment_id)
