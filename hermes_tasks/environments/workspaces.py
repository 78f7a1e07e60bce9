"""A worker's part in keeping track of workspaces: it lists, measures and removes those at its places."""

import time
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, Backend
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.places import BackendGroup, destination_id
from hermes_tasks.store.workspaces import PlaceReporter

BATCH_TIME_LIMIT = 0.8


def report_workspaces(lifecycle: Lifecycle, place: str, group: BackendGroup) -> list[str]:
    """Tells Redis which workspaces a place holds, and gives those that are past their retention."""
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
        lifecycle.workspaces.record_listing_failure(place)
        raise
    return lifecycle.workspaces.report(place, reporter, names)


class WorkspaceMaintenance:
    """Does what Redis asks for at each heartbeat. What fails is tried again, less and less often."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._attempt = lifecycle.jobs.backoff.attempt

    def start(self, places: list[str]) -> None:
        """Returns at once."""
        for place in places:
            self._lifecycle.jobs.add(place, f"{place} workspaces", partial(self._work_at, place))

    def _work_at(self, place: str) -> None:
        if group := self._lifecycle.places.reached().get(place):
            self._attempt(
                place, "Work on workspaces", partial(self._do_all, place, group), raise_if_unreachable=False
            )

    def _do_all(self, place: str, group: BackendGroup) -> None:
        lifecycle = self._lifecycle
        work = lifecycle.workspaces.pending_work(place)
        if work.must_list:
            self._attempt(
                place, "Listing the workspaces", partial(report_workspaces, lifecycle, place, group)
            )
            work = lifecycle.workspaces.pending_work(place)
        # It stops soon for all but what is urgent, so that the next heartbeat can bring more of that.
        stop_at = time.monotonic() + BATCH_TIME_LIMIT
        for name, is_removal in (work.urgent | work.other).items():
            if name not in work.urgent and time.monotonic() > stop_at:
                break
            if ID_PATTERN.fullmatch(name):
                step = lifecycle.remove_deleted if is_removal else self._measure
                what = f"{'Deleting' if is_removal else 'Measuring'} the workspace {name}"
                self._attempt(place, what, partial(step, group.backend, place, name))

    def _measure(self, backend: Backend, place: str, name: str) -> None:
        self._lifecycle.workspaces.record_modified(place, name, backend.workspace_modified(name))
