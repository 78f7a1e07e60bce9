"""Creates an environment for a session, and destroys it, keeping its record in Redis in step."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hermes_tasks.backends.base import Backend, BackendError, UnreachableError
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.checkout import Checkouts
from hermes_tasks.environments.cores import count_usable_cores
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import GuestConnection, short_deadline
from hermes_tasks.environments.launcher import GuestLauncher
from hermes_tasks.environments.places import BackendProvider, destination_id, place_id
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.environments.warm_pool import WarmEnvironment, WarmPool
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import make_digest
from hermes_tasks.store.environments import EnvironmentSpec, EnvironmentStore

Progress = Callable[[str], None]
logger = logging.getLogger(__name__)


class Provisioner:
    """Creates and destroys the environments of sessions. `Lifecycle` decides when.

    Creating one takes four steps: reserve a record in Redis, start a guest or adopt one from the warm pool,
    check the session's head out, and activate the record. The record is written first and removed last, so a
    sweep can treat an environment that has no record as an orphan, unless it is marked as a warm one.
    """

    def __init__(
        self,
        provider: BackendProvider,
        records: EnvironmentStore,
        launcher: GuestLauncher,
        warm_pool: WarmPool,
        process_events: ProcessEventWriter,
        checkouts: Checkouts,
        *,
        linger: bool,
    ) -> None:
        self.created: dict[str, Backend] = {}
        """The environments that this worker has reserved or attached to, until it destroys or leaves them."""
        self.used_places: dict[str, Backend] = {}
        """A backend for each place where this worker has ever reserved an environment."""
        self._provider = provider
        self._records = records
        self._launcher = launcher
        self._warm_pool = warm_pool
        self._process_events = process_events
        self._checkouts = checkouts
        self._linger = linger

    def create(self, call: ClaimedCall, settings: ProfileSettings, progress: Progress) -> Environment:
        """Create an environment for the call's session. The caller holds the session's lock."""
        warm = self._warm_pool.take(call.profile, settings)
        if warm and (environment := self._adopt(call, warm, progress)):
            return environment
        backend = self._provider.backend(settings.profile.terminal)
        record = _new_record(secrets.token_hex(16), call, settings, backend, place_id(backend))
        spec = replace(
            self._launcher.build_spec(record.id, call.profile, settings),
            workspace=record.session,
            progress=progress,
            secret=call.session.secret,
            linger_seconds=self.linger_seconds(record),
        )
        fencing_token = self._reserve(record, backend)
        try:
            connection = self._launcher.launch(backend, spec, settings, fencing_token)
        except Exception as error:
            self.destroy(None if isinstance(error, UnreachableError) else backend, record.id)
            raise
        return self._activate(record, backend, connection, progress)

    def destroy(
        self,
        backend: Backend | None,
        environment_id: str,
        retry_seconds: float = 0,
        on_destroyed: Callable[[], object] = lambda: None,
    ) -> None:
        """Destroy an environment and remove its record. Without a backend, only remove the record.

        If the backend fails, keep trying in the background for `retry_seconds`.
        """
        try:
            if backend is not None:
                backend.destroy(environment_id)
                on_destroyed()
        except Exception as error:  # the record must be removed whatever a backend raises
            logger.warning("The environment %s is left to be removed later. %s.", environment_id, error)
            if backend is not None and retry_seconds:
                run_in_thread(
                    "destroy", partial(_keep_destroying, backend, environment_id, retry_seconds, on_destroyed)
                )
        self.forget(environment_id)
        # Removing the record marks each background process as lost unless its exit has been stored.
        self._process_events.flush()
        self._records.remove(environment_id)

    def forget(self, environment_id: str) -> None:
        """Remove an environment from `created`."""
        self.created.pop(environment_id, None)

    def linger_seconds(self, record: EnvironmentSpec) -> float:
        """Return how long the environment's guest waits for another worker after its own disconnects."""
        return record.lifetime_seconds if self._linger else 0

    def _adopt(self, call: ClaimedCall, warm: WarmEnvironment, progress: Progress) -> Environment | None:
        """Assign a warm environment to the session. Return None if the session needs a new one instead."""
        connection, backend = warm.connection, warm.backend
        assert connection is not None
        record = _new_record(warm.id, call, warm.settings, backend, warm.place)
        try:
            fencing_token = self._reserve(record, backend)
            is_adopted = not record.has_own_workspace or backend.adopt(warm.id, record.session)
        except (CallFailedError, HermesTasksError):
            self._warm_pool.put_back(warm)
            raise
        except BackendError:  # its workspace may be half renamed, so it cannot go back to the warm pool
            connection.close()
            self.destroy(backend, record.id)
            return None
        if not is_adopted:
            self._warm_pool.put_back(warm)
            self.destroy(None, record.id)
            return None
        arguments = {
            "warm_id": warm.id,
            "workspace": record.session,
            "secret": call.session.secret,
            "fencing_token": fencing_token,
            "linger_seconds": self.linger_seconds(record),
        }
        try:
            connection.request("adopt", arguments, Message, short_deadline())
        except CallFailedError:
            connection.close()
            self.destroy(backend, record.id)
            return None
        connection.session_secret = call.session.secret
        return self._activate(record, backend, connection, progress)

    def _reserve(self, record: EnvironmentSpec, backend: Backend) -> int:
        """Write the record to Redis, and return the fencing token for the handshake."""
        self._provider.record_place(backend, record.place)
        fencing_token = self._records.reserve(record, destination_id(backend))
        self.created[record.id] = self.used_places[record.place] = backend
        return fencing_token

    def _activate(
        self, record: EnvironmentSpec, backend: Backend, connection: GuestConnection, progress: Progress
    ) -> Environment:
        """Make the environment its session's current one, unless the session was closed or moved."""
        with ExitStack() as checking_out:
            try:
                checkout = checking_out.enter_context(
                    self._checkouts.run(record, backend, connection, progress)
                )
            except Exception:
                connection.close()
                self.destroy(backend, record.id)
                raise
            try:
                activated = self._records.activate(record.id, destination_id(backend), checkout)
            except HermesTasksError:
                connection.close()  # the record remains, so a sweep will destroy the environment
                raise
        if activated is None:
            connection.close()
            self.destroy(backend, record.id)
            raise call_error("broker_reset", started=False)
        return Environment(activated, backend, connection)


def _keep_destroying(
    backend: Backend, environment_id: str, seconds: float, on_destroyed: Callable[[], object]
) -> None:
    """Destroy an environment once it can be reached. Its commands would run on until the next sweep."""
    started_at = time.monotonic()
    while (waited := time.monotonic() - started_at) < seconds:
        time.sleep(max(TIMINGS.reconnect_interval, waited / 10))
        with suppress(BackendError):
            backend.destroy(environment_id)
            on_destroyed()
            return


def lifetime_fields(terminal: Terminal) -> dict[str, Any]:
    """Return the fields of an environment's record that can change while it runs."""
    return {
        "lifetime_seconds": terminal.lifetime_seconds,
        "max_age_seconds": terminal.max_age_seconds,
        "retention_seconds": terminal.workspace_retention_seconds,
    }


def _new_record(
    environment_id: str, call: ClaimedCall, settings: ProfileSettings, backend: Backend, place: str
) -> EnvironmentSpec:
    session, terminal = call.session, settings.profile.terminal
    return EnvironmentSpec(
        id=environment_id,
        session=session.key,
        token=session.token,
        name=session.name,
        profile=call.profile,
        backend=terminal.backend,
        place=place,
        fingerprint=settings.fingerprint,
        persistent=backend.persistent,
        borrowed=backend.borrowed_folder and make_digest(backend.borrowed_folder),
        max_cores=count_usable_cores(terminal),
        **lifetime_fields(terminal),
    )
