"""What a worker does at each tick of beat: it ends what has expired, and removes what was left behind."""

import logging
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import reconcile_with_current_lifetimes
from hermes_tasks.environments.places import BackendGroup
from hermes_tasks.environments.workspaces import report_workspaces

MAX_SCAN_INTERVAL = 300
logger = logging.getLogger(__name__)


def sweep(lifecycle: Lifecycle, *, orphans: bool) -> None:
    """Returns at once. The work goes to other threads, so that a host that is down holds up no other."""
    reached, attempt = lifecycle.places.reached(), lifecycle.jobs.backoff.attempt
    attempt("", "Looking for expired environments", partial(_reconcile_due, lifecycle, reached))
    for place, group in reached.items():
        attempt(place, "Starting a scan", partial(_start_scan, lifecycle, place, group, orphans))


def _reconcile_due(lifecycle: Lifecycle, reached: dict[str, BackendGroup]) -> None:
    for record in lifecycle.records.list_due(reached):
        reconcile = partial(reconcile_with_current_lifetimes, lifecycle, record)
        lifecycle.jobs.add(record.place, record.id, reconcile)


def _start_scan(lifecycle: Lifecycle, place: str, group: BackendGroup, orphans: bool) -> None:
    # A scan may mean logging in to a host, so it is made no more often than anything there can expire.
    periods = (min(it.lifetime_seconds, it.workspace_retention_seconds) for it in group.terminals)
    if lifecycle.records.try_start_scan(place, max(1, min(MAX_SCAN_INTERVAL, *periods))):
        lifecycle.jobs.add(place, place, partial(_scan, lifecycle, place, group, orphans))


def _scan(lifecycle: Lifecycle, place: str, group: BackendGroup, orphans: bool) -> None:
    attempt = partial(lifecycle.jobs.backoff.attempt, place)
    if orphans:
        attempt("Looking for orphans", partial(_remove_orphans, lifecycle, place, group.backend))
    for name in report_workspaces(lifecycle, place, group):
        remove = partial(_remove_overdue, lifecycle, place, group.backend, name)
        attempt(f"Removing the workspace {name}", remove)


def _remove_orphans(lifecycle: Lifecycle, place: str, backend: Backend) -> None:
    def remove(environment: str) -> None:
        logger.info("Removing the orphaned environment %s.", environment)
        backend.destroy(environment)

    # Listed first: one that is made after this has its record already.
    listed = list(filter(ID_PATTERN.fullmatch, backend.environments()))
    for orphan in lifecycle.records.find_orphans(listed):
        lifecycle.jobs.backoff.attempt(place, f"Removing the environment {orphan}", partial(remove, orphan))


def _remove_overdue(lifecycle: Lifecycle, place: str, backend: Backend, workspace: str) -> None:
    with lifecycle.locks.hold(workspace, wait=False) as is_held:
        if is_held and lifecycle.workspaces.is_overdue(workspace):
            logger.info("Removing the workspace %s, which is past its retention.", workspace)
            backend.remove_workspace(workspace)
            lifecycle.workspaces.forget(place, workspace)
