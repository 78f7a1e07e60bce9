"""When environments are made, found again, retired and destroyed, each under its session's lock."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hermes_tasks.backends.base import Backend, BackendError
from hermes_tasks.backends.retrying import with_retries
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.environment import Environment, short_deadline
from hermes_tasks.environments.guest_connection import STOP_TIMEOUT, GuestConnection
from hermes_tasks.environments.places import BackendProvider, place_id
from hermes_tasks.environments.provisioner import Progress, Provisioner
from hermes_tasks.environments.replies import ActivityReply, ExitReply, WorkspaceReply
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store import seen_files
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentSpec, EnvironmentStore
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.workspaces import WorkspaceStore

logger = logging.getLogger(__name__)


class Lifecycle:
    def __init__(
        self, store: Store, lease: Callable[[], str], places: BackendProvider, *, linger: bool
    ) -> None:
        """Without `linger`, a guest ends with its worker instead of waiting for the next."""
        self._store = store
        self.held: dict[str, Environment] = {}
        self.records = EnvironmentStore(store, lease)
        self.workspaces = WorkspaceStore(store)
        self.locks = SessionLocks(store)
        self.jobs = BackgroundJobs()
        self.places = places
        self.provisioner = Provisioner(store, self.records, places, self._on_connection_end, linger=linger)

    def obtain(self, call: ClaimedCall, progress: Progress, *, create: bool = True) -> Environment | None:
        """The session's environment, as its settings are once the lock is had."""
        session = call.session
        with self.locks.hold(session.key):
            state = self.records.read_session(session.key, session.token)
            if not (state.is_open and state.is_ours):
                raise call_error("worker_lost" if state.is_open else "session_closed", started=False)
            settings = self.places.settings(call.profile).with_overrides(state.cwd, state.image)
            if record := state.environment:
                if record.fingerprint != settings.fingerprint and create:
                    self._terminate(record, "settings")
                elif environment := self._reattach(record):
                    return environment
            if create and state.was_deleted:  # a session of the same name must not find the old files
                backend = self.places.backend(settings.profile.terminal)
                self._remove_if_deleted(backend, place_id(backend), session.key, even_if_held=True)
            return self._create(call, settings, progress) if create else None

    def reconcile(self, environment_spec: EnvironmentSpec) -> None:
        """Ends an environment that is dead, retired, idle or too old, or else says when to look again."""
        with self.locks.hold(environment_spec.session):
            record = self.records.read(environment_spec.id)
            if (
                record is None
                or not record.is_ours
                or (environment_spec.id in self.held and not self._holds(record))
            ):
                self._detach(environment_spec.id)
            elif not record.is_current or record.age_seconds >= record.max_age_seconds:
                self._terminate(record, "age")
            elif environment := self._reattach(record):
                self._expire_if_idle(environment, record)

    def close(self, call: ClaimedCall) -> None:
        """Ends all that is left of a session which has been closed."""
        session = call.session
        with self.locks.hold(session.key):
            held = [it.record.id for it in list(self.held.values()) if it.record.token == session.token]
            for environment in {*held, *filter(None, [session.environment])}:
                if record := self.records.read(environment):
                    self._terminate(record, "closed", timeout=STOP_TIMEOUT)
                self._detach(environment)

    def remove_deleted(self, backend: Backend, place: str, name: str) -> None:
        """Removes a deleted session's workspace, unless another worker is busy with the session."""
        with self.locks.hold(name):
            self._remove_if_deleted(backend, place, name, even_if_held=False)

    def detach_all(self) -> None:
        """The guests kill their foreground work, and wait for their next holder."""
        for environment in list(self.held):
            self._detach(environment)

    def _remove_if_deleted(self, backend: Backend, place: str, name: str, *, even_if_held: bool) -> None:
        if (environment := self.workspaces.pending_removal(place, name)) is None:
            return
        record = self.records.read(environment) if environment else None
        if record is not None and record.place == place:
            if record.is_held and not (self._holds(record) or even_if_held):
                return
            self._terminate(record, "closed", timeout=STOP_TIMEOUT)
        elif environment:  # its record may have gone while nobody reached it
            backend.destroy(environment)
        backend.remove_workspace(name)
        self.workspaces.forget(place, name)

    def _holds(self, record: EnvironmentRecord) -> bool:
        return record.holder == self.records.lease()

    def _detach(self, environment: str) -> None:
        self.provisioner.created.pop(environment, None)
        if held := self.held.pop(environment, None):
            held.connection.close()

    def _backend_for(self, record: EnvironmentRecord) -> Backend | None:
        if held := self.held.get(record.id):
            return held.backend
        group = self.places.reached().get(record.place)
        if group is None:
            return None
        with suppress(CallFailedError):  # its profile is gone
            own = self.places.settings(record.profile).profile.terminal
            if own in group.terminals:
                return self.places.backend(own)
        return group.backend

    def _create(self, call: ClaimedCall, settings: ProfileSettings, progress: Progress) -> Environment:
        environment = self.provisioner.create(call, settings, progress)
        if environment.record.is_current:
            self._restore_seen_files(environment)
            environment.has_lost_files = _has_lost_files(environment)
        self.held[environment.record.id] = environment
        if not environment.record.is_current:
            self._terminate(environment.record, "closed")
            raise call_error("session_closed", started=False)
        return environment

    def _restore_seen_files(self, environment: Environment) -> None:
        # Without them it only lacks a warning. If it has died, the call finds that out.
        with suppress(HermesTasksError, CallFailedError):
            if by_shell := seen_files.take(self._store, environment.record):
                environment.request("restore_seen_files", by_shell, Message, short_deadline())

    def _on_connection_end(self, environment: str, connection: GuestConnection) -> None:
        held = self.held.get(environment)
        if held is not None and held.connection is connection:
            # A container that is just going can answer an attempt to attach with any error.
            reconcile = partial(
                with_retries, partial(self.reconcile, held.record), (BackendError,), attempts=3
            )
            self.jobs.add(held.record.place, f"{environment} {id(connection)}", reconcile)

    def _reattach(self, record: EnvironmentRecord) -> Environment | None:
        """A current environment with a live link, or None once it has been evicted."""
        held = self.held.get(record.id)
        if held and held.is_alive and not held.is_retired:
            return held
        backend = self._backend_for(record)
        # One that lost a call is not trusted again: nobody knows what that call has left behind.
        is_tainted = held and self._holds(record) and (held.connection.fault or held.is_retired)
        if backend is not None and not is_tainted and (environment := self._attach(record, backend)):
            return environment
        if held:
            was_out_of_memory = not held.is_alive and held.ran_out_of_memory()
        else:
            was_out_of_memory = backend is not None and backend.ran_out_of_memory(record.id)
        if was_out_of_memory:
            logger.warning("The environment %s ran out of memory.", record.id)
        self._terminate(record, "memory" if was_out_of_memory else "lost")
        return None

    def _attach(self, record: EnvironmentRecord, backend: Backend) -> Environment | None:
        fencing_token = self.records.hold(record.id, record.lifetime_seconds / 2)
        if fencing_token is None:
            raise call_error("worker_lost", started=False)
        stream = backend.attach(record.id)
        if connection := stream and self.provisioner.handshake(
            stream, record.id, record.profile, record.secret, fencing_token
        ):
            environment = self.held[record.id] = Environment(record, backend, connection)
            return environment
        return None

    def _expire_if_idle(self, environment: Environment, record: EnvironmentRecord) -> None:
        idle = 0.0

        def is_idle() -> bool:
            nonlocal idle
            with suppress(CallFailedError):  # it has died, and the end of its link brings another review
                idle = environment.request("activity", {}, ActivityReply, short_deadline()).idle_seconds
            return idle >= record.lifetime_seconds

        if environment.retire_if(is_idle):
            self._terminate(record, "expired")
            return
        remaining = max(0.0, min(record.lifetime_seconds - idle, record.max_age_seconds - record.age_seconds))
        # Within half its lifetime, so that if this worker dies another comes before the guest gives up.
        self.records.hold(record.id, min(remaining, record.lifetime_seconds / 2), remaining)

    def _terminate(self, record: EnvironmentRecord, reason: str, timeout: float = 0) -> None:
        """The one way out. With calls inside it is only retired, and the last to leave comes back here."""
        held, backend = self.held.get(record.id), self._backend_for(record)
        # Only its guest has its processes' logs and the versions of the files that were seen.
        is_needed = record.has_processes or not (record.is_held or reason == "closed")
        if backend and not held and is_needed and record.is_current and reason not in ("lost", "memory"):
            with suppress(BackendError):
                held = self._attach(record, backend)
        retired = self.records.retire(record.id, reason)
        if retired is None or not retired.is_ours or (backend is None and retired.is_held):
            return
        if held and not held.retire(timeout) and held.is_alive and not timeout:
            self.records.hold(record.id, record.lifetime_seconds / 2)
            return
        self.held.pop(record.id, None)
        exited = held and _request_exit(held)
        if exited:
            with suppress(HermesTasksError):  # it must be destroyed all the same
                seen_files.save(self._store, record, exited.seen_files)
                if record.has_own_workspace:
                    self.workspaces.record_has_files(
                        record.place, record.session, not exited.workspace_is_empty
                    )
        self.provisioner.destroy(backend, record.id)
        is_empty = exited and exited.workspace_is_empty
        # One that took files over may not see them all: on some volumes its predecessor's writes come late.
        is_unused = is_empty and not record.files_kept and reason != "settings"
        if backend and record.has_own_workspace and is_unused and not self._has_successor(record):
            with suppress(BackendError):  # then the retention period deals with it
                backend.remove_workspace(record.session)
                self.workspaces.forget(record.place, record.session)

    def _has_successor(self, record: EnvironmentRecord) -> bool:
        others = (it.record.session for it in list(self.held.values()))
        return (
            record.session in others or self.records.read_session(record.session, "").environment is not None
        )


def _has_lost_files(environment: Environment) -> bool:
    """Whether its workspace is empty and was not when it was left, as after `docker volume prune`."""
    if not (environment.record.had_files and environment.record.has_own_workspace):
        return False
    try:
        return environment.request("workspace", {}, WorkspaceReply, short_deadline()).workspace_is_empty
    except CallFailedError:  # it has died, and the call finds that out
        return False


def _request_exit(environment: Environment) -> ExitReply | None:
    """Returns its answer, if it gives one."""
    try:
        exited = (
            environment.request("exit", {}, ExitReply, short_deadline()) if environment.is_alive else None
        )
    except CallFailedError:
        exited = None
    environment.connection.close()
    return exited
