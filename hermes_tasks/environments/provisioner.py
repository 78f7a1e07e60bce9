"""How an environment comes to be a session's, new or from a warm pool, and how it is destroyed."""

import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hermes_tasks.backends.base import Backend, BackendError, Spec, UnreachableError
from hermes_tasks.backends.crashes import log_guest_error
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.environment import Environment, exchange, short_deadline
from hermes_tasks.environments.guest_connection import GuestConnection, GuestDisconnectedError, GuestMessage
from hermes_tasks.environments.places import BackendProvider, destination_id, place_id
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.environments.warm_pool import WarmEnvironment, WarmPool
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, make_digest
from hermes_tasks.store.environments import EnvironmentSpec, EnvironmentStore
from hermes_tasks.store.lifetimes import set_lifetimes

HANDSHAKE_TIMEOUT = 10
MAX_ERRORS_LOGGED = 10
"""For each link. A crash is logged besides."""
Progress = Callable[[str], None]
logger = logging.getLogger(__name__)


class Provisioner:
    def __init__(
        self,
        store: Store,
        records: EnvironmentStore,
        places: BackendProvider,
        on_connection_end: Callable[[str, GuestConnection], None],
        *,
        linger: bool,
    ) -> None:
        self.created: dict[str, Backend] = {}
        """The environments that this worker has begun to make and has neither destroyed nor let go."""
        self.used_places: dict[str, Backend] = {}
        """The places where it has made any."""
        self.warm_pool = WarmPool(places, records, self._start_warm)
        self._records = records
        self._places = places
        self._on_connection_end = on_connection_end
        self._store = store
        self._linger = linger
        self._notifier = ProcessEventWriter(store)

    def create(self, call: ClaimedCall, settings: ProfileSettings, progress: Progress) -> Environment:
        warm = self.warm_pool.take(call.profile, settings)
        if warm and (environment := self._adopt(call, warm)):
            return environment
        backend = self._places.backend(settings.profile.terminal)
        environment_spec = _environment_spec(
            secrets.token_hex(16), call, settings, backend, place_id(backend)
        )
        spec = self._spec(environment_spec.id, call.profile, settings)
        spec = replace(
            spec, workspace=environment_spec.session, progress=progress, secret=call.session.secret
        )
        fencing_token = self._reserve(environment_spec, backend)
        try:
            connection = self._start(
                backend,
                replace(spec, linger_seconds=self.linger_seconds(environment_spec)),
                settings,
                fencing_token,
            )
        except Exception as error:
            self.destroy(None if isinstance(error, UnreachableError) else backend, environment_spec.id)
            raise
        return self._activate(environment_spec, backend, connection)

    def _adopt(self, call: ClaimedCall, warm: WarmEnvironment) -> Environment | None:
        """Gives None if the session has to start one of its own after all."""
        assert warm.connection is not None
        environment_spec = _environment_spec(warm.id, call, warm.settings, warm.backend, warm.place)
        try:
            fencing_token = self._reserve(environment_spec, warm.backend)
            is_suited = not environment_spec.has_own_workspace or warm.backend.adopt(
                warm.id, environment_spec.session
            )
        except (CallFailedError, HermesTasksError):
            self.warm_pool.put_back(warm)
            raise
        except BackendError:  # nobody knows whose its workspace is now
            warm.connection.close()
            self.destroy(warm.backend, environment_spec.id)
            return None
        if not is_suited:
            self.warm_pool.put_back(warm)
            self.destroy(None, environment_spec.id)
            return None
        arguments = {
            "warm_id": warm.id,
            "workspace": environment_spec.session,
            "secret": call.session.secret,
            "fencing_token": fencing_token,
        }
        try:
            exchange(
                warm.connection,
                "adopt",
                arguments | {"linger_seconds": self.linger_seconds(environment_spec)},
                Message,
                short_deadline(),
            )
        except CallFailedError:
            warm.connection.close()
            self.destroy(warm.backend, environment_spec.id)
            return None
        warm.connection.session_secret = call.session.secret
        return self._activate(environment_spec, warm.backend, warm.connection)

    def _start_warm(self, warm: WarmEnvironment) -> GuestConnection:
        spec = self._spec(warm.id, warm.profile, warm.settings)
        return self._start(warm.backend, spec, warm.settings, fencing_token=1)

    def _spec(self, environment: str, profile: str, settings: ProfileSettings) -> Spec:
        """That of an environment which no session has, and which ends with its stream."""
        address = self._store.address
        variables = {name: it for name, it in settings.variables.items() if not address.appears_in(it)}
        secret, listed = secrets.token_hex(16), settings.profile.security.secret_variables
        return Spec(environment, environment, profile, lambda _: None, secret, variables, 0, listed)

    def set_lifetimes(self, environment_spec: EnvironmentSpec) -> None:
        set_lifetimes(self._store, self._records.lease(), environment_spec)

    def linger_seconds(self, environment_spec: EnvironmentSpec) -> float:
        """Returns how long the environment's guest waits for a worker to come back."""
        return environment_spec.lifetime_seconds if self._linger else 0

    def _reserve(self, environment_spec: EnvironmentSpec, backend: Backend) -> int:
        self._places.note(backend, environment_spec.place)
        fencing_token = self._records.reserve(environment_spec, destination_id(backend))
        self.created[environment_spec.id] = self.used_places[environment_spec.place] = backend
        return fencing_token

    def _start(
        self, backend: Backend, spec: Spec, settings: ProfileSettings, fencing_token: int
    ) -> GuestConnection:
        if (
            connection := self.handshake(
                backend.create(spec), spec.id, spec.profile, spec.secret, fencing_token
            )
        ) is None:
            raise BackendError("Its guest did not answer")
        if given := _secrets_in_environment(spec, settings):
            connection.secrets = given
            try:
                exchange(connection, "secrets", given, Message, short_deadline())
            except CallFailedError:
                connection.close()
                raise BackendError("Its guest did not answer") from None
        return connection

    def _activate(
        self, environment_spec: EnvironmentSpec, backend: Backend, connection: GuestConnection
    ) -> Environment:
        try:
            record = self._records.activate(environment_spec.id, destination_id(backend))
        except HermesTasksError:
            connection.close()  # its record brings a sweep to it
            raise
        if record is None:
            connection.close()
            self.destroy(backend, environment_spec.id)
            raise call_error("broker_reset", started=False)
        return Environment(record, backend, connection)

    def handshake(
        self, stream: socket.socket, environment: str, profile: str, secret: str, fencing_token: int
    ) -> GuestConnection | None:
        errors, has_crashed = 0, False

        def on_event(event: GuestMessage) -> None:
            nonlocal errors, has_crashed
            if event.get("type") not in ("guest_error", "guest_crash"):
                self._notifier.enqueue(environment, mask(), event)
            elif event["type"] == "guest_crash" and not has_crashed:
                has_crashed = True
                log_guest_error(environment, event.get("text"), is_fatal=True, mask=mask())
                connection.close("crashed")
            elif (errors := errors + 1) <= MAX_ERRORS_LOGGED:
                log_guest_error(environment, event.get("text"), is_fatal=False, mask=mask())

        def mask() -> Masker:
            masker = self._places.mask(profile).for_session(connection.session_secret)
            masker.add(connection.secrets)
            return masker

        def on_end() -> None:
            if connection.fault and not has_crashed:
                logger.warning(
                    "The guest of the environment %s %s during a call.", environment, connection.fault
                )
            self._on_connection_end(environment, connection)

        connection = GuestConnection(stream, on_event, on_end)
        with suppress(GuestDisconnectedError, ProtocolError):
            if (refusal := connection.handshake(secret, fencing_token, HANDSHAKE_TIMEOUT)) is None:
                return connection
            logger.warning("The guest of the environment %s refused this worker's %r.", environment, refusal)
        connection.close()
        return None

    def destroy(self, backend: Backend | None, environment: str) -> None:
        try:
            if backend is not None:
                backend.destroy(environment)
        except Exception as error:  # whatever a backend's fault, the record must go
            logger.warning("The environment %s is left for a sweep to remove. %s.", environment, error)
        self.created.pop(environment, None)
        self._notifier.flush()  # a process of which nothing more is heard counts as lost
        self._records.remove(environment)


def _secrets_in_environment(spec: Spec, settings: ProfileSettings) -> dict[str, str]:
    """Only those that the environment has anyway. It must learn none of the worker's others."""
    password = settings.profile.terminal.sudo_password
    values = [*spec.variables.values(), password.get_secret_value() if password else ""]
    return {it: name for it, name in settings.secrets.items() if it and any(it in value for value in values)}


def _environment_spec(
    environment: str, call: ClaimedCall, settings: ProfileSettings, backend: Backend, place: str
) -> EnvironmentSpec:
    session, terminal = call.session, settings.profile.terminal
    return EnvironmentSpec(
        id=environment,
        session=session.key,
        token=session.token,
        name=session.name,
        profile=call.profile,
        backend=terminal.backend,
        place=place,
        fingerprint=settings.fingerprint,
        persistent=backend.persistent,
        borrowed=backend.borrowed_folder and make_digest(backend.borrowed_folder),
        **lifetime_fields(terminal),
    )


def lifetime_fields(terminal: Terminal) -> dict[str, Any]:
    """Returns the facts of an environment that can change while it runs."""
    return {
        "lifetime_seconds": terminal.lifetime_seconds,
        "max_age_seconds": terminal.max_age_seconds,
        "retention_seconds": terminal.workspace_retention_seconds,
    }
