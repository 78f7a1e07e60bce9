"""The worker's side of `hermes-tasks drain`."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hermes_tasks.backends.base import ID_PATTERN, BackendError
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.copy_places import CopyPlace
from hermes_tasks.environments.evacuation import Evacuation, Remainder
from hermes_tasks.environments.services import EnvironmentServices
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.snapshots.location import is_s3
from hermes_tasks.store import drains
from hermes_tasks.store.connection import Store
from hermes_tasks.store.drains import DrainReport, LiveWorker
from hermes_tasks.store.workers import WorkerIdentity
from hermes_tasks.worker.handover import Handover
from hermes_tasks.worker.lease import Lease

STEP_INTERVAL = 0.4
MAX_PROBLEMS = 50
MAX_REQUESTS = 20
logger = logging.getLogger(__name__)


class _AbandonedError(Exception):
    """The drain cannot succeed. Its arguments are the reasons."""


class Drain:
    """Takes the worker out of service, and empties its disk.

    If something cannot leave, the worker goes back into service, since no other could serve those sessions.
    """

    def __init__(
        self,
        store: Store,
        identity: WorkerIdentity,
        lease: Lease,
        services: EnvironmentServices,
        active_calls: ActiveCalls,
        *,
        get_grace_seconds: Callable[[], float],
        pause_queues: Callable[[bool], None],
    ) -> None:
        self._store = store
        self._identity = identity
        self._lease = lease
        self._services = services
        self._worker_store = services.worker_store
        self._active_calls = active_calls
        self._handover = Handover(store, lambda: lease.id, active_calls)
        self._get_grace_seconds = get_grace_seconds
        self._pause_queues = pause_queues
        self._report = DrainReport(requests=[], state="finished")
        self._deadline = math.inf
        self._lock = threading.Lock()

    def request(self, request_id: str, timeout: float | None) -> None:
        """Start a drain, or join the one that is under way. This does not wait for it."""
        with self._lock:
            report = self._report
            if request_id not in report.requests:
                deadline = time.monotonic() + (self._get_grace_seconds() if timeout is None else timeout)
                if report.state == "running":
                    self._deadline = self._deadline if timeout is None else deadline
                    requests = [*report.requests, request_id][-MAX_REQUESTS:]
                    self._report = report.model_copy(update={"requests": requests})
                else:
                    self._deadline, self._report = deadline, DrainReport(requests=[request_id])
                    threading.Thread(target=self._run, name="drain", daemon=True).start()
        if report.state != "running" and request_id in report.requests:  # its last report has been lost
            threading.Thread(target=self._update, name="drain", daemon=True).start()

    def _run(self) -> None:
        logger.info("Draining.")
        evacuation = Evacuation(self._services)
        try:
            self._check_prospects(evacuation)
            self._report_time_left()
            self._set_in_service(False)
            self._empty(evacuation)
            others = self._list_others()
            outcome = {"problems": self._describe_other_users(others), "notes": self._make_notes(others)}
            self._lease.withdraw("drained")
            logger.info("Drained. The worker takes no calls until it is restarted.")
            self._update(state="finished", released=evacuation.released, **outcome)
        except Exception as error:
            evacuation.is_cancelled = True
            problems = list(error.args) if isinstance(error, _AbandonedError) else [f"{error}"]
            is_expected = isinstance(error, _AbandonedError | BackendError | HermesTasksError)
            logger.warning("The drain is abandoned. %s", " ".join(problems), exc_info=not is_expected)
            if self._lease.withdrawal == "draining":
                self._set_in_service(True)
            self._update(
                state="abandoned" if self._lease.withdrawal is None else "finished", problems=problems
            )

    def _set_in_service(self, is_in_service: bool) -> None:
        self._lease.withdraw(None if is_in_service else "draining")
        self._services.upkeep.is_paused = self._services.warm_pool.is_paused = not is_in_service
        self._pause_queues(not is_in_service)
        with suppress(BrokerUnavailableError):  # each heartbeat tries again
            self._lease.send_withdrawal()

    def _update(self, **changes: object) -> None:
        with self._lock, suppress(HermesTasksError):
            self._report = self._report.model_copy(update=changes)
            drains.report(self._store, self._lease.id, self._report)

    # The steps

    def _check_prospects(self, evacuation: Evacuation) -> None:
        """Refuse before any session is disturbed, if it is clear that the disk cannot be emptied."""
        if self._services.copy_places.is_docker_unreached():
            raise _AbandonedError("The Docker daemon cannot be reached, and may have sessions' volumes.")
        if problem := self._find_store_problem():
            places = [it for it in self._services.copy_places.find_all() if it.is_state_folder]
            places += [it for it in self._find_emptied_places() if not it.is_state_folder]
            count = sum(len(evacuation.find_sessions(it)) for it in places)
            if count := count or self._count_in_default_store():
                raise _AbandonedError(
                    f"{problem} The files or snapshots of {count} session(s) are only here."
                )

    def _empty(self, evacuation: Evacuation) -> None:
        """Return when nothing is left to do. Raise `_AbandonedError` if something has to stay."""
        store_worked_at = progressed_at = time.monotonic()
        previous = None
        while True:
            if self._lease.withdrawal == "stopping":
                raise _AbandonedError("The worker was told to stop.")
            try:
                calls, left = self._take_step(evacuation)
            except BrokerUnavailableError:
                progressed_at = time.monotonic()
                time.sleep(STEP_INTERVAL)
                continue
            now, unmoved = time.monotonic(), self._count_in_default_store()
            problems = [f"{name} stays. {why}." for name, why in sorted(left.problems.items())]
            if not (calls or left.pending or unmoved):
                break
            store_problem = self._find_store_problem()
            store_worked_at = store_worked_at if store_problem and (left.workspaces or unmoved) else now
            if now - store_worked_at > TIMINGS.store_timeout:
                raise _AbandonedError(f"{store_problem} {len(left.pending)} session(s) are left.", *problems)
            current = (left.pending, self._worker_store.unmoved_sessions)
            if current != previous or evacuation.is_working or now < self._deadline:
                previous, progressed_at = current, now
            if now - progressed_at > TIMINGS.drain_stall_timeout:
                problems += [f"{name} is still in use, perhaps by another worker." for name in left.pending]
                problems += [f"{calls} call(s) did not end."] * bool(calls)
                problems += ["The state folder has snapshots that were not moved to the store."] * bool(
                    unmoved
                )
                break
            time.sleep(STEP_INTERVAL)
        if problems:
            more = [f"So do {len(problems) - MAX_PROBLEMS} more."] * (len(problems) > MAX_PROBLEMS)
            raise _AbandonedError(*problems[:MAX_PROBLEMS], *more)

    def _take_step(self, evacuation: Evacuation) -> tuple[int, Remainder]:
        """Start what is due, and return the number of calls and what else is left."""
        seconds_left = self._report_time_left()
        self._lease.send_withdrawal()
        emptied = self._find_emptied_places()
        self._handover.offer_movable()
        if seconds_left <= 0:
            self._end_calls({it.id for it in emptied})
        # Calls are counted first, since one that ends meanwhile may have started an environment.
        calls = len(drains.list_calls(self._store, self._lease.id))
        left = evacuation.advance(emptied, is_overdue=seconds_left <= 0)
        self._update(
            calls=calls,
            environments=left.environments,
            environments_with_jobs=left.environments_with_jobs,
            workspaces=left.workspaces,
            unmoved=self._worker_store.unmoved_sessions,
            released=evacuation.released,
        )
        return calls, left

    def _report_time_left(self) -> int:
        """Once Redis knows that no time is left, it sends no more calls here, which would be cancelled."""
        seconds_left = math.ceil(max(0, self._deadline - time.monotonic()))
        if seconds_left != self._report.seconds_left or not seconds_left:
            self._update(seconds_left=seconds_left)
        return seconds_left

    def _end_calls(self, emptied: set[str]) -> None:
        """Leave the calls whose environments go on running to another worker, and cancel the rest."""
        held, calls = self._services.lifecycle.held, drains.list_calls(self._store, self._lease.id)
        staying = {it.record.id for it in list(held.values()) if it.record.place not in emptied}
        self._handover.offer_at_once([it for it, environment in calls.items() if environment in staying])
        for call_id in drains.list_calls(self._store, self._lease.id):
            self._active_calls.cancel(call_id, "shutdown")

    # What is where

    def _list_others(self) -> list[LiveWorker]:
        """Return the other workers that are in service."""
        workers = drains.list_live_workers(self._store)
        return [it for it in workers if it.queue != self._identity.queue and not it.withdrawal]

    def _find_emptied_places(self) -> list[CopyPlace]:
        """Return the places on this machine at which no other worker will go on serving sessions."""
        served = {place for it in self._list_others() for place in it.places.values()}
        places = self._services.copy_places.find_all()
        return [it for it in places if it.is_on_this_machine and it.id not in served]

    def _find_store_problem(self) -> str | None:
        state, reason = self._worker_store.health
        if not self._worker_store.is_shared:
            return "The worker has no shared store. Restart it with --store."
        return f"The store is {state}. {reason}." if state in ("down", "full") else None

    def _find_store_folder(self) -> Path | None:
        """Return the shared store's folder, if it is one and answers."""
        location = self._worker_store.snapshot_store.location
        return None if self._find_store_problem() or is_s3(location) else Path(location).resolve()

    def _count_in_default_store(self) -> int:
        namespace = self._services.copy_places.namespace
        sessions = self._worker_store.state.default_store / namespace / "sessions"
        return sum(any(it.glob("*/*")) for it in sessions.glob("*"))

    def _describe_other_users(self, others: list[LiveWorker]) -> list[str]:
        """Return what else needs the state folder. This worker can do nothing about that."""
        state, namespace = self._worker_store.state, self._services.copy_places.namespace
        names = sorted(it.name for it in others if it.state_id == state.id)
        problems = [f"The worker {name} uses the same state folder. Drain it too." for name in names]
        if (folder := self._find_store_folder()) and folder.is_relative_to(state.path.resolve()):
            problems.append("The store is inside the state folder.")
        for folder in sorted(state.path.glob("workspaces/*")):
            if folder.name != namespace and any(ID_PATTERN.fullmatch(it.name) for it in folder.glob("*")):
                problems.append(f"The state folder also has workspaces of the namespace {folder.name}.")
        return problems

    def _make_notes(self, others: list[LiveWorker]) -> list[str]:
        notes, places = [], self._services.copy_places
        store_id = self._worker_store.id if self._worker_store.is_shared else None
        with suppress(OSError):
            folder = self._find_store_folder()
            if folder and folder.stat().st_dev == self._worker_store.state.path.stat().st_dev:
                notes.append(f"Keep {folder}: the store is on the same file system as the state folder.")
        for place in places.find_all():
            names = ", ".join(sorted(it.name for it in others if place.id in it.places.values()))
            if place.is_docker and place.is_on_this_machine and names:
                notes.append(f"The Docker daemon keeps its containers and volumes, for {names}.")
            for profile in places.list_profiles(place):
                if not any(profile in it.places and store_id in (None, it.store) for it in others):
                    notes.append(f"No other worker can take the sessions of the profile '{profile}' now.")
        return notes
