"""Decides when an environment is created, reattached, retired and destroyed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hermes_tasks.backends.base import Backend, BackendError
from hermes_tasks.backends.retrying import with_retries
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.attacher import Attacher
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.checkout import DeletedCopyError
from hermes_tasks.environments.connector import OtherProtocolError
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import short_deadline
from hermes_tasks.environments.guest_replacer import GuestReplacer
from hermes_tasks.environments.places import BackendProvider, place_id
from hermes_tasks.environments.provisioner import Progress, Provisioner
from hermes_tasks.environments.replies import ActivityReply, ExitReply, WorkspaceReply
from hermes_tasks.environments.saver import Saver
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store import drains, seen_files, summaries
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentSpec, EnvironmentStore
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.workspaces import WorkspaceStore

logger = logging.getLogger(__name__)


class Lifecycle:
    """Moves environments through their states, making each decision under the session's lock.

    An environment is *current* while its session points at it, and *held* by the worker that last attached to
    its guest. A *retired* environment takes no new calls, and is destroyed when its last call leaves.

    Redis decides whether this worker may act on a session or an environment, and reports that as `is_ours`.
    """

    def __init__(
        self,
        store: Store,
        provider: BackendProvider,
        records: EnvironmentStore,
        workspaces: WorkspaceStore,
        locks: SessionLocks,
        jobs: BackgroundJobs,
        attacher: Attacher,
        provisioner: Provisioner,
        replacer: GuestReplacer,
        saver: Saver,
    ) -> None:
        self.held = attacher.held
        self._store = store
        self._provider = provider
        self._records = records
        self._workspaces = workspaces
        self._locks = locks
        self._jobs = jobs
        self._attacher = attacher
        attacher.reconnect = self._reconcile_soon
        self._provisioner = provisioner
        self._replacer = replacer
        self._saver = saver
        saver.on_stale = self._end_stale_soon

    def obtain(self, call: ClaimedCall, progress: Progress, *, create: bool = True) -> Environment | None:
        """Return the session's environment, after reattaching to it, replacing it or creating it as needed.

        The settings are read after the lock is taken, so they may be newer than the call's. Without `create`,
        return None if the session has no live environment.
        """
        session = call.session
        with self._saver.hurry(session.key), self._locks.hold(session.key):
            status = self._records.read_session(session.key, session.token)
            if not (status.is_open and status.is_ours):
                raise call_error("worker_lost" if status.is_open else "session_closed", started=False)
            settings = self._provider.settings(call.profile).with_overrides(status.cwd, status.image)
            if record := status.environment:
                if record.fingerprint != settings.fingerprint and create:
                    backend = self._provider.backend(settings.profile.terminal)
                    has_own_workspace = backend.persistent and backend.borrowed_folder is None
                    place = place_id(backend) if has_own_workspace else "elsewhere"
                    self._terminate(record, "settings", next_place=place)
                else:
                    environment = self._reattach(record)
                    if environment and create and self._replacer.replace_if_idle(environment, record):
                        self._attacher.detach(record.id)
                        environment = self._reattach(record)
                    if environment:
                        return environment
            if not create:
                return None
            if status.was_deleted:  # a new session with the same name must not find the old files
                backend = self._provider.backend(settings.profile.terminal)
                self._remove_if_deleted(backend, place_id(backend), session.key, even_if_held=True)
            return self._create(call, settings, progress)

    def attach(self, environment_id: str) -> Environment | None:
        """Return an environment in which a call has begun, even a retired one. Return None if it is gone."""
        known = self._records.read(environment_id)
        if known is None:
            return None
        with self._locks.hold(known.session):
            record = self._records.read(environment_id)
            if record is not None and not record.is_ours:
                raise call_error("worker_lost")
            if record is None or self._attacher.find_backend(record) is None:
                return None
            return self._connect(record)

    def release(self, environment: Environment) -> None:
        """End a call's use of an environment. After a retired one's last call, schedule its destruction."""
        if environment.leave():
            record = environment.record
            self._jobs.add(record.place, f"{record.id} left", partial(self.reconcile, record))

    def reconcile(self, known: EnvironmentSpec) -> None:
        """Terminate an environment that is dead, retired, idle or too old, or schedule its next check."""
        with self._locks.hold(known.session):
            record = self._records.read(known.id)
            if record is None or not record.is_ours or self._attacher.was_taken_over(record):
                self._attacher.detach(known.id)
            elif record.is_current and record.has_awaiting_calls:
                if environment := self._reattach(record):
                    self._keep_for_approval(environment, record)
            elif not record.is_current or record.age_seconds >= record.max_age_seconds:
                held = self.held.get(record.id)
                # Its calls may need a connection. Without its secret, the session's closing call ends them.
                if not (held and held.has_calls and record.secret) or self._connect(record):
                    self._terminate(record, "age")
            elif environment := self._reattach(record):
                self._expire_if_idle(environment, record)

    def close(self, call: ClaimedCall) -> None:
        """Terminate the environments of a session that has been closed, including the retired ones."""
        session = call.session
        with self._locks.hold(session.key):
            ids = {it.record.id for it in list(self.held.values()) if it.record.token == session.token}
            if session.environment:
                ids.add(session.environment)
            for environment_id in ids:
                if record := self._records.read(environment_id):
                    self._attach_to_save(record.model_copy(update={"secret": session.secret}))
                    self._terminate(record, "closed", timeout=TIMINGS.guest_stop_timeout)
                self._attacher.detach(environment_id)

    def end(self, known: EnvironmentSpec, reason: str) -> None:
        """Save an environment whose session is leaving its place, and destroy it."""
        with self._locks.hold(known.session):
            if (record := self._records.read(known.id)) and record.is_ours:
                timeout = TIMINGS.guest_stop_timeout if record.has_orphaned_calls else 0
                self._terminate(record, reason, timeout, next_place="elsewhere")

    def leave(self, known: EnvironmentSpec) -> None:
        """Leave a running environment to another worker, unless a call is using it here."""
        with self._locks.hold(known.session):
            held = self.held.get(known.id)
            if held is None or held.retire_if(lambda: True):
                self._attacher.detach(known.id)
                drains.leave_environment(self._store, self._records.lease(), known.id)

    def remove_deleted(self, backend: Backend, place: str, workspace: str) -> None:
        """Remove a deleted session's workspace, unless another worker holds its environment."""
        with self._locks.hold(workspace):  # a workspace is named by its session's key
            self._remove_if_deleted(backend, place, workspace, even_if_held=False)

    def detach_all(self) -> None:
        """Close every connection. Each guest waits for another worker."""
        for environment_id in list(self.held):
            self._attacher.detach(environment_id)

    # Creating and attaching

    def _create(self, call: ClaimedCall, settings: ProfileSettings, progress: Progress) -> Environment:
        try:
            environment = self._provisioner.create(call, settings, progress)
        except DeletedCopyError:
            self._provider.backend(settings.profile.terminal).remove_workspace(call.session.key)
            environment = self._provisioner.create(call, settings, progress)
        if environment.record.is_current:
            self._restore_seen_files(environment)
            environment.has_lost_files = _has_lost_files(environment)
        self._attacher.hold(environment)
        if not environment.record.is_current:
            self._terminate(environment.record, "closed")
            raise call_error("session_closed", started=False)
        return environment

    def _restore_seen_files(self, environment: Environment) -> None:
        """Tell a new guest which version of each file the session saw in its previous environment."""
        # A failure costs only the warning about a changed file. If the guest has died, the call reports it.
        with suppress(HermesTasksError, CallFailedError):
            if by_session := seen_files.take(self._store, environment.record):
                environment.request("restore_seen_files", by_session, Message, short_deadline())

    def _reattach(self, record: EnvironmentRecord) -> Environment | None:
        """Return a current environment that can take calls. Failing that, terminate it and return None."""
        held = self.held.get(record.id)
        if held and held.is_retired and self._attacher.is_holder(record):  # its termination was interrupted
            self._terminate(record, "lost")
            return None
        return self._connect(record)

    def _connect(self, record: EnvironmentRecord) -> Environment | None:
        """Return an environment with a live connection, or terminate it if its guest is gone or misbehaves.

        Raises `BackendError`, and leaves the environment alone, if it cannot be reached.
        """
        held = self.held.get(record.id)
        # The connection is still open if another worker became the holder and died before attaching.
        if held and held.is_alive and self._attacher.is_holder(record):
            return held
        backend = self._attacher.find_backend(record)
        fault = held.connection.fault if held and self._attacher.is_holder(record) else None
        try:
            if backend is not None and not fault and (environment := self._attacher.attach(record, backend)):
                return environment
        except OtherProtocolError:
            self._terminate(record, "protocol")
            return None
        was_out_of_memory = backend is not None and not fault and backend.ran_out_of_memory(record.id)
        if was_out_of_memory:
            logger.warning("The environment %s ran out of memory.", record.id)
        if held:
            cause = "ran out of memory" if was_out_of_memory else held.connection.describe_end()
            if held.connection.was_interrupted and not (fault or was_out_of_memory):
                logger.warning("The guest of the environment %s %s during a call.", record.id, cause)
            held.mark_lost(cause)
        self._terminate(record, "memory" if was_out_of_memory else "lost")
        return None

    def _attach_to_save(self, record: EnvironmentRecord) -> None:
        """Attach to a closed session's environment whose holder has died, so that it gets a last save."""
        if record.persistent and not record.is_held and (backend := self._attacher.find_backend(record)):
            with suppress(BackendError, OtherProtocolError):
                self._attacher.attach(record, backend)

    def _reconcile_soon(self, environment: Environment) -> None:
        """Find out in the background whether the guest or only the transport has gone."""
        record = environment.record
        # Attaching to a container that is still shutting down can fail with any error, so retry.
        job = partial(with_retries, partial(self.reconcile, record), (BackendError,), attempts=3)
        self._jobs.add(record.place, f"{record.id} {id(environment.connection)}", job)

    # Terminating

    def _end_stale_soon(self, environment: Environment) -> None:
        """End an environment whose copy is stale. The next one keeps its changes as a snapshot."""

        def end() -> None:
            with self._locks.hold(environment.record.session):
                if record := self._records.read(environment.record.id):
                    self._terminate(record, "stale")

        self._jobs.add(environment.record.place, f"{environment.record.id} stale", end)

    def _expire_if_idle(self, environment: Environment, record: EnvironmentRecord) -> None:
        idle_seconds = 0.0

        def is_idle() -> bool:
            nonlocal idle_seconds
            with suppress(CallFailedError):  # the guest has died, and the disconnect triggers a reconcile
                activity = environment.request("activity", {}, ActivityReply, short_deadline())
                idle_seconds = activity.idle_seconds
            return idle_seconds >= record.lifetime_seconds and not self._saver.would_lose_files(environment)

        if environment.retire_if(is_idle):
            self._terminate(record, "expired")
            return
        until_idle = record.lifetime_seconds - idle_seconds
        until_too_old = record.max_age_seconds - record.age_seconds
        remaining = max(0.0, min(until_idle, until_too_old))
        # Check again within half a lifetime. If this worker dies, another attaches before the guest exits.
        self._records.hold(record.id, min(remaining, record.lifetime_seconds / 2), remaining)

    def _keep_for_approval(self, environment: Environment, record: EnvironmentRecord) -> None:
        """Keep an environment for a call that awaits approval, unless it is used past its maximum age."""
        seconds_overdue = record.age_seconds - record.max_age_seconds
        if seconds_overdue > 0:
            with suppress(CallFailedError):  # the guest has died, and the disconnect triggers a reconcile
                activity = environment.request("activity", {}, ActivityReply, short_deadline())
                if activity.idle_seconds < seconds_overdue:
                    self._terminate(record, "age")
                    return
        self._records.hold(record.id, record.lifetime_seconds / 2, record.lifetime_seconds)

    def _terminate(
        self, record: EnvironmentRecord, reason: str, timeout: float = 0, *, next_place: str | None = None
    ) -> None:
        """Retire an environment and destroy it. `reason` selects the notice that its session gets later.

        With a `timeout`, wait that long for running calls and then destroy it regardless. Without one, an
        environment that has running calls is only retired, and `release` comes back here after the last.
        `next_place` is where a call is waiting to start the session's next environment on its own workspace.
        """
        held, backend = self.held.get(record.id), self._attacher.find_backend(record)
        # Only the guest has its shells, its processes' logs and the versions of the files that it has seen.
        needs_guest = record.has_processes or not (record.is_held or reason == "closed")
        may_answer = reason not in ("lost", "memory", "protocol")
        if backend and not held and needs_guest and record.is_current and may_answer:
            with suppress(BackendError):
                try:
                    held = self._attacher.attach(record, backend)
                except OtherProtocolError:  # the fingerprint differs by version, even for equal settings
                    reason = "protocol" if reason == "settings" else reason
        retired = self._records.retire(record.id, reason)
        if retired is None or not retired.is_ours or (backend is None and retired.is_held):
            return  # another worker destroys it, or has done so
        is_in_use = held is not None and not held.retire(timeout if held.is_alive else 0)
        if held and may_answer and (timeout or next_place or not is_in_use):
            is_leaving = next_place not in (None, record.place)
            self._saver.save_last(held, with_workspace=next_place != record.place, is_leaving=is_leaving)
        if held and is_in_use and not held.is_lost and not timeout:
            self._records.hold(record.id, record.lifetime_seconds / 2)
            return
        if retired.has_orphaned_calls and may_answer and not timeout and not (held and held.is_lost):
            return  # each sweep comes back here until they have ended
        self.held.pop(record.id, None)
        # A closed session's call that has no connection ends only once its command is known to be dead.
        end_calls: Callable[[], object] = partial(held.mark_lost, "ended") if held else lambda: None
        if reason != "closed":
            end_calls()
        exit_reply = _request_exit(held) if held else None
        is_unused = exit_reply is not None and self._save_exit_state(record, exit_reply)
        # After its lifetime without a worker, the guest exits by itself.
        self._provisioner.destroy(backend, record.id, record.lifetime_seconds, on_destroyed=end_calls)
        if backend and is_unused and reason != "settings":
            self._remove_unused_workspace(record, backend)

    def _save_exit_state(self, record: EnvironmentRecord, reply: ExitReply) -> bool:
        """Store a guest's last reply. Return whether its workspace has no files and no unsaved deletions."""
        is_empty, is_emptied = reply.workspace_is_empty, False
        with suppress(HermesTasksError):  # the environment must be destroyed even if Redis is unavailable
            summaries.record_cpu_time(self._store, record.id, reply.cpu_ms)
            seen_files.save(self._store, record, reply.seen_files)
            if record.has_own_workspace:
                is_emptied = self._workspaces.record_has_files(record.place, record.session, not is_empty)
        return is_empty and not is_emptied

    # Removing workspaces

    def _remove_unused_workspace(self, record: EnvironmentRecord, backend: Backend) -> None:
        """Remove a workspace that its guest reported as empty, unless another environment has used it."""
        # An inherited workspace may only look empty: on some volumes the previous writes show up late.
        if record.has_own_workspace and not record.files_kept and not self._has_successor(record):
            with suppress(BackendError):  # a sweep removes it after its retention period
                backend.remove_workspace(record.session)
                self._workspaces.forget(record.place, record.session)

    def _has_successor(self, record: EnvironmentRecord) -> bool:
        if any(it.record.session == record.session for it in list(self.held.values())):
            return True
        return self._records.read_session(record.session, "").environment is not None

    def _remove_if_deleted(self, backend: Backend, place: str, workspace: str, *, even_if_held: bool) -> None:
        """Remove a workspace, and the last environment that used it, if its session has been deleted."""
        environment_id = self._workspaces.pending_removal(place, workspace)
        if environment_id is None:
            return
        record = self._records.read(environment_id) if environment_id else None
        if record is not None and record.place == place:
            if record.is_held and not (self._attacher.is_holder(record) or even_if_held):
                return
            self._terminate(record, "closed", timeout=TIMINGS.guest_stop_timeout)
        elif environment_id:  # its record may have expired while no worker could reach the place
            backend.destroy(environment_id)
        backend.remove_workspace(workspace)
        self._workspaces.forget(place, workspace)


def _has_lost_files(environment: Environment) -> bool:
    """Return whether the workspace is empty although it had files, as after `docker volume prune`."""
    if not (environment.record.had_files and environment.record.has_own_workspace):
        return False
    try:
        return environment.request("workspace", {}, WorkspaceReply, short_deadline()).workspace_is_empty
    except CallFailedError:  # the guest has died, which the call will report
        return False


def _request_exit(environment: Environment) -> ExitReply | None:
    """Ask the guest to exit and close the connection. Return the guest's reply, if it sends one."""
    reply = None
    if environment.is_alive:
        with suppress(CallFailedError):
            reply = environment.request("exit", {}, ExitReply, short_deadline())
    environment.connection.close()
    return reply
