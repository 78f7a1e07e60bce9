"""Empties a worker's machine of environments and copies, for a drain."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hermes_tasks.backends.base import ID_PATTERN
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.copy_places import CopyPlace
from hermes_tasks.environments.copy_upkeep import COPY_ERRORS
from hermes_tasks.environments.eviction import CopyKeptError
from hermes_tasks.environments.services import EnvironmentServices
from hermes_tasks.environments.temporary_guests import CopyInUseError
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.snapshots.errors import SnapshotStoreError, StoreUnavailableError
from hermes_tasks.store.copies import CopyState
from hermes_tasks.store.environments import EnvironmentRecord

MAX_ATTEMPTS = 3
_BORROWED = "It works in a folder of this machine (cwd), which is never moved. Delete the session first"
logger = logging.getLogger(__name__)


@dataclass
class Remainder:
    """What is still on the machine. Sessions are named for an operator."""

    environments: int = 0
    environments_with_jobs: int = 0
    workspaces: int = 0
    pending: set[str] = field(default_factory=set)
    """The sessions that are being worked on or waited for."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why a session cannot leave."""


class Evacuation:
    """One drain's work on environments and copies. Each `advance` starts whatever can be done by then."""

    def __init__(self, services: EnvironmentServices) -> None:
        self.released = 0
        self.is_cancelled = False
        self._services = services
        self._records = services.copies
        self._jobs = BackgroundJobs()
        self._recorded: dict[str, set[str]] = {}
        """By place: the sessions that Redis ties to it, even if they have no folder there."""
        self._failures: Counter[str] = Counter()
        self._problems: dict[str, str] = {}
        self._running: list[str] = []

    @property
    def is_working(self) -> bool:
        return bool(self._running)

    def find_sessions(self, place: CopyPlace) -> list[CopyState]:
        """Return the sessions that have a copy at a place, or work in a folder there."""
        return self._describe(place, self._list_roots(place))

    def advance(self, emptied: list[CopyPlace], *, is_overdue: bool) -> Remainder:
        """Work on the places that are to be `emptied`, and give up the environments at any other.

        Once the drain `is_overdue`, an environment ends even if it has background processes.
        """
        left, places = Remainder(), {it.id: it for it in emptied}
        lease = self._services.records.lease()
        for record in self._records.list_environments(self._services.copy_places.find_ids()):
            if record.place in places or record.holder == lease:
                self._advance_environment(record, places.get(record.place), left, is_overdue)
        for place in emptied:
            roots = self._list_roots(place)
            copies = self._describe(place, roots)
            if any(it.kind == "unrecorded" for it in copies):
                self._services.maintenance.report(place.id, place.group)
            for copy in copies:
                self._advance_copy(place, copy, left, is_on_disk=copy.root in roots)
        return left

    def _list_roots(self, place: CopyPlace) -> set[str]:
        return set(filter(ID_PATTERN.fullmatch, place.backend.workspaces()))

    def _describe(self, place: CopyPlace, roots: set[str]) -> list[CopyState]:
        if place.id not in self._recorded:
            self._recorded[place.id] = set(self._records.list_all_workspaces())
        described = self._records.describe(
            place.id, self._services.worker_store.id, roots | self._recorded[place.id]
        )
        copies = [it for it in described if it.kind != "unrecorded" or it.root in roots]
        self._recorded[place.id] = {it.root for it in copies}
        return copies

    def _advance_environment(
        self, record: EnvironmentRecord, place: CopyPlace | None, left: Remainder, is_overdue: bool
    ) -> None:
        name, held = _name_session(record.profile, record.name), self._services.lifecycle.held.get(record.id)
        if place and place.id in self._recorded:
            self._recorded[place.id].add(record.session)
        if problem := _BORROWED if place and record.borrowed else self._problems.get(record.id):
            left.problems[name] = problem
            return
        left.environments += 1
        left.pending.add(name)
        if held and held.has_calls:
            return
        if place is None:
            self._start("environments", record.id, partial(self._leave, record))
        elif (record.has_processes or record.has_orphaned_calls) and not is_overdue:
            left.environments_with_jobs += 1
        elif record.is_ours:
            self._start("environments", record.id, partial(self._end, record))

    def _advance_copy(self, place: CopyPlace, copy: CopyState, left: Remainder, *, is_on_disk: bool) -> None:
        services, key = self._services, f"{place.id} {copy.root}"
        name = _name_session(copy.profile, copy.name) if copy.name else f"The workspace {copy.root}"
        if problem := _BORROWED if copy.kind == "borrowed" else self._problems.get(key):
            left.problems[name] = problem
        if name in left.problems:
            return
        left.workspaces += is_on_disk
        left.pending.add(name)
        if copy.kind == "deleted":
            step = partial(services.lifecycle.remove_deleted, place.backend, place.id, copy.root)
        elif copy.kind == "overdue":
            step = partial(services.maintenance.remove_if_overdue, place.backend, place.id, copy.root)
        elif copy.is_unused:
            step = partial(self._evict if is_on_disk else services.evictor.forget_missing, place, copy.root)
        else:
            return
        self._start("wanted" if copy.has_calls else "copies", key, step)

    def _start(self, queue: str, key: str, step: Callable[[], None]) -> None:
        self._jobs.add(queue, f"{queue} {key}", partial(self._attempt, key, step))

    def _attempt(self, key: str, step: Callable[[], None]) -> None:
        worker_store = self._services.worker_store
        if self.is_cancelled or key in self._problems or worker_store.health.state in ("down", "full"):
            return
        self._running.append(key)
        try:
            step()
        except (CopyInUseError, BrokerUnavailableError):
            pass
        except Exception as error:
            logger.warning(
                "A step of the drain failed: %s", error, exc_info=not isinstance(error, COPY_ERRORS)
            )
            if isinstance(error, StoreUnavailableError):
                worker_store.report_failure(error)
            self._failures[key] += MAX_ATTEMPTS if isinstance(error, CopyKeptError) else 1
            if self._failures[key] >= MAX_ATTEMPTS:
                self._problems[key] = shorten(str(error) or type(error).__name__, 300).rstrip(".")
        finally:
            self._running.remove(key)

    def _evict(self, place: CopyPlace, root: str) -> None:
        if not self._services.worker_store.is_shared:
            raise CopyKeptError("The worker has no shared store")
        self._services.evictor.run(place, root, "drain", is_urgent=True)
        self.released += 1

    def _end(self, record: EnvironmentRecord) -> None:
        lifecycle, saver = self._services.lifecycle, self._services.saver
        # A home folder may end with the environment, so it must be in the store first.
        if record.is_current and (environment := lifecycle.attach(record.id)):
            saver.save_now(environment)
            if saver.would_lose_files(environment):
                raise SnapshotStoreError("Its home folder could not be saved")
        lifecycle.end(record, "drained")

    def _leave(self, record: EnvironmentRecord) -> None:
        environment = self._services.lifecycle.held.get(record.id)
        if environment and self._services.worker_store.is_shared:
            self._services.saver.save_now(environment)
        self._services.lifecycle.leave(record)


def _name_session(profile: str | None, name: str) -> str:
    return f"The session '{name}' of the profile '{profile}'"
