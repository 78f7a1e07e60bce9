"""Looks for copies that have no environment, and has them saved or evicted in the background."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN, BackendError
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.copy_places import CopyPlace, CopyPlaces
from hermes_tasks.environments.eviction import CopyKeptError, Evictor, Goal
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.temporary_guests import CopyInUseError
from hermes_tasks.environments.workspaces import WorkspaceMaintenance
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.errors import SnapshotStoreError, StoreUnavailableError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.store.copies import CopyRecords, CopyState

BACKGROUND_THREADS = 2
MAX_RETRY_DELAY = 3600
_POLL_INTERVAL = 0.1
COPY_ERRORS = (CopyKeptError, BackendError, SnapshotStoreError, CallFailedError, HermesTasksError, OSError)
logger = logging.getLogger(__name__)


@dataclass
class _Attempt:
    """The latest work on a copy. The same work is repeated less and less often until the session is used."""

    writer: str
    goal: Goal
    delay: float
    not_before: float


class CopyUpkeep:
    """Adopts, saves and evicts the copies at a worker's places, if the worker has a shared store."""

    def __init__(
        self,
        places: CopyPlaces,
        records: CopyRecords,
        evictor: Evictor,
        lifecycle: Lifecycle,
        maintenance: WorkspaceMaintenance,
        worker_store: WorkerStore,
    ) -> None:
        self.is_paused = False
        """Set during a drain, which does this work itself."""
        self._places = places
        self._records = records
        self._evictor = evictor
        self._lifecycle = lifecycle
        self._maintenance = maintenance
        self._worker_store = worker_store
        self._get_idle_limit: Callable[[], float] | None = None
        self._is_started = False
        self._surveys = BackgroundJobs()
        self._jobs = BackgroundJobs(BACKGROUND_THREADS)
        self._urgent_jobs = BackgroundJobs()
        self._attempts: dict[str, dict[str, _Attempt]] = defaultdict(dict)
        """By place and root."""
        self._remote_roots: dict[str, set[str]] = {}
        """By place: the workspaces to look at on an SSH host or in a cloud, which is costly to list."""
        self._unsaved_since: dict[str, list[float]] = {}
        """By place: when each copy that its last environment left unsaved was last used."""
        maintenance.on_listed = self._remember_listing

    def start(self, get_idle_limit: Callable[[], float] | None) -> None:
        """Start the surveys. Without `get_idle_limit`, copies are saved but never removed."""
        if not self._worker_store.is_shared:
            return
        self._get_idle_limit, self._is_started = get_idle_limit, True
        # Before the worker takes a call, Redis must know what is left in a state folder that no profile uses.
        for place in self._places.find_all():
            if place.is_cache and not place.is_served:
                with suppress(BackendError, HermesTasksError):
                    if not self._records.is_served(place.id):
                        self._list_copies(place)
        threading.Thread(target=self._run, name="copies", daemon=True).start()

    def list_place_ids(self) -> list[str]:
        """Return the places at which this worker saves a copy that a call is waiting for."""
        ids = self._places.find_ids()  # even without a store, since one may be added later
        return ids if self._worker_store.is_shared else []

    def list_unsaved_ages(self) -> list[float]:
        """Return the seconds for which each copy that has no environment has had unsaved changes."""
        now = time.monotonic()
        return [now - since for times in list(self._unsaved_since.values()) for since in times]

    def save_wanted(self, root: str, place_id: str) -> None:
        """Save a session's copy at a place that the session is leaving. This does not block."""
        if not self.is_paused:
            self._urgent_jobs.add("", root, partial(self._save_wanted, root, place_id))

    def save_before_stop(self, should_give_up: Callable[[], bool]) -> None:
        """Save the copies whose environments have ended unsaved, as in an outage, and wait for that."""
        if self._is_started and not self.is_paused:
            outcome = run_in_thread("save-copies", self._save_ended_copies)
            while wait([outcome], _POLL_INTERVAL).not_done and not should_give_up():
                pass

    def _save_ended_copies(self) -> None:
        for place in self._places.find_all():
            with suppress(*COPY_ERRORS):
                for copy in self._list_copies(place):
                    if copy.kind == "unsaved" and copy.writer:  # one without a writer has yet to be adopted
                        self._save_ended_copy(place, copy.root)

    def _save_ended_copy(self, place: CopyPlace, root: str) -> None:
        """Save a copy, or wait for whoever is at work on it. Raise if the store is down."""
        deadline = time.monotonic() + TIMINGS.last_save_timeout
        while time.monotonic() < deadline and any(
            it.kind == "unsaved" for it in self._records.describe(place.id, self._worker_store.id, [root])
        ):
            try:
                return self._evictor.run(place, root, "save", is_urgent=True)
            except CopyInUseError:
                time.sleep(_POLL_INTERVAL)
            except COPY_ERRORS as error:
                self._report_failure(root, error)
                if isinstance(error, StoreUnavailableError):
                    raise
                return None
        return None

    def _run(self) -> None:
        while True:
            self._surveys.add("", "places", self._schedule_surveys)
            time.sleep(TIMINGS.copy_survey_interval)

    def _schedule_surveys(self) -> None:
        for environment in list(self._lifecycle.held.values()):
            self._remote_roots.setdefault(environment.record.place, set()).add(environment.record.session)
        places = list(self._places.find_all())
        for place_id in self._unsaved_since.keys() - {it.id for it in places}:
            del self._unsaved_since[place_id]
        for place in places:
            if place.is_cache:
                self._remote_roots.pop(place.id, None)
            self._surveys.add(place.id, place.id, partial(self._survey, place))

    @property
    def _can_work(self) -> bool:
        return not self.is_paused and self._worker_store.health.state in ("up", "slow")

    def _remember_listing(self, place: str, roots: list[str]) -> None:
        if self._is_started:
            self._remote_roots[place] = set(roots)

    def _survey(self, place: CopyPlace) -> None:
        if not place.is_served and self._records.is_served(place.id):  # another worker looks after it
            self._unsaved_since[place.id] = []
            return
        copies, attempts = self._list_copies(place), self._attempts[place.id]
        self._unsaved_since[place.id] = [
            time.monotonic() - it.idle_seconds for it in copies if it.kind == "unsaved" and it.writer
        ]
        if not self._can_work:
            return
        for root in attempts.keys() - {it.root for it in copies}:
            attempts.pop(root, None)
        is_disk_low = bool(copies) and place.is_disk_low()
        for copy in sorted(copies, key=lambda it: -it.idle_seconds):
            if copy.kind == "deleted" and not place.is_served:
                job = partial(self._lifecycle.remove_deleted, place.backend, place.id, copy.root)
            elif copy.kind == "overdue" and not place.is_served:
                job = partial(self._maintenance.remove_if_overdue, place.backend, place.id, copy.root)
            elif self._choose_goal(place, copy, is_disk_low=is_disk_low):
                job = partial(self._work_on, place, copy.root)
            else:
                continue
            # What a dead environment has left unsaved must not queue behind adoptions and evictions.
            queue = f"{place.id} unsaved" if copy.kind == "unsaved" and copy.writer else place.id
            self._jobs.add(queue, f"{place.id} {copy.root}", job)

    def _list_copies(self, place: CopyPlace) -> list[CopyState]:
        if place.is_cache:
            roots = list(filter(ID_PATTERN.fullmatch, place.backend.workspaces()))
        else:
            roots = list(self._remote_roots.get(place.id, ()))
        copies = list(self._records.describe(place.id, self._worker_store.id, roots))
        if not place.is_cache:
            settled = (it.root for it in copies if it.kind in ("saved", "borrowed", "unrecorded"))
            self._remote_roots.get(place.id, set()).difference_update(settled)
        elif not place.is_served and any(it.kind == "unrecorded" for it in copies):
            self._maintenance.report(place.id, place.group)
            return list(self._records.describe(place.id, self._worker_store.id, roots))
        return copies

    def _choose_goal(self, place: CopyPlace, copy: CopyState, *, is_disk_low: bool) -> Goal | None:
        """Return what is to be done with a copy now, if anything."""
        if not copy.is_unused or copy.has_calls:
            return None
        goal: Goal | None
        if self._get_idle_limit is None:
            goal = "save" if copy.kind == "unsaved" else None
        elif copy.kind != "saved":
            goal = "tidy"
        else:
            is_due = is_disk_low or copy.idle_seconds >= self._get_idle_limit()
            goal = "evict" if place.is_cache and is_due else None
        last = self._attempts[place.id].get(copy.root)
        is_too_soon = last and (last.writer, last.goal) == (copy.writer, goal)
        return None if last and is_too_soon and time.monotonic() < last.not_before else goal

    def _work_on(self, place: CopyPlace, root: str) -> None:
        # The job may have been queued for long.
        copy = next(self._records.describe(place.id, self._worker_store.id, [root]), None)
        goal = copy and self._can_work and self._choose_goal(place, copy, is_disk_low=place.is_disk_low())
        if not (copy and goal):
            return
        last = self._attempts[place.id].get(root)
        delay = TIMINGS.copy_survey_interval
        if last and (last.writer, last.goal) == (copy.writer, goal):
            delay = min(2 * last.delay, MAX_RETRY_DELAY)
        try:
            self._evictor.run(place, root, goal, is_urgent=False)
        except CopyInUseError:
            delay = 0
        except COPY_ERRORS as error:
            self._report_failure(root, error)
            if isinstance(error, StoreUnavailableError):  # the work pauses for as long as that lasts
                delay = TIMINGS.save_retry_interval
        finally:
            if delay:
                self._attempts[place.id][root] = _Attempt(copy.writer, goal, delay, time.monotonic() + delay)

    def _save_wanted(self, root: str, place_id: str) -> None:
        try:
            for place in self._places.find_all():
                if place.id == place_id:
                    self._save_left_copy(place, root)
        except CopyInUseError:  # the waiting call asks again
            return
        except Exception as error:
            self._report_failure(root, error)
        self._records.stop_awaiting(place_id, root)

    def _save_left_copy(self, place: CopyPlace, root: str) -> None:
        for record in self._records.list_environments([place.id]):
            if record.session == root:
                is_left = record.profile not in self._places.list_profiles(place)
                if record.is_held or not is_left:
                    return
                self._lifecycle.end(record, "settings")
                place.backend.destroy(record.id)
        for copy in self._records.describe(place.id, self._worker_store.id, [root]):
            if copy.kind == "unsaved":
                self._evictor.run(place, root, "save", is_urgent=True)

    def _report_failure(self, root: str, error: Exception) -> None:
        if isinstance(error, SnapshotStoreError):
            self._worker_store.report_failure(error)
        logger.warning("The copy of the workspace %s stays where it is. %s.", root, str(error).rstrip("."))
