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
from hermes_tasks.config.settings import Settings
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.environment import Environment, briefly, exchange
from hermes_tasks.environments.guest_connection import Frame, GuestConnection, GuestDisconnectedError
from hermes_tasks.environments.notifier import Notifier
from hermes_tasks.environments.places import BackendProvider, destination_of, place_of
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.environments.warm_pool import WarmEnvironment, WarmPool
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store, digest_of
from hermes_tasks.store.environments import EnvironmentSpec, EnvironmentStore
from hermes_tasks.store.lifetimes import set_lifetimes

GREETING_SECONDS = 10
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
        on_link_end: Callable[[str, GuestConnection], None],
        *,
        linger: bool,
    ) -> None:
        self.made: dict[str, Backend] = {}
        """The environments that this worker has begun to make and has neither destroyed nor let go."""
        self.used: dict[str, Backend] = {}
        """The places where it has made any."""
        self.spares = WarmPool(places, records, self._start_spare)
        self._records = records
        self._places = places
        self._on_link_end = on_link_end
        self._store = store
        self._linger = linger
        self._notifier = Notifier(store)

    def create(self, call: ClaimedCall, settings: Settings, progress: Progress) -> Environment:
        spare = self.spares.take(call.profile, settings)
        if spare and (environment := self._adopt(call, spare)):
            return environment
        backend = self._places.backend(settings.profile.terminal)
        facts = _facts(secrets.token_hex(16), call, settings, backend, place_of(backend))
        spec = self._spec(facts.id, call.profile, settings)
        spec = replace(spec, workspace=facts.session, progress=progress, secret=call.session.secret)
        fence = self._reserve(facts, backend)
        try:
            link = self._start(backend, replace(spec, linger_seconds=self.lingering(facts)), settings, fence)
        except Exception as error:
            self.destroy(None if isinstance(error, UnreachableError) else backend, facts.id)
            raise
        return self._activate(facts, backend, link)

    def _adopt(self, call: ClaimedCall, spare: WarmEnvironment) -> Environment | None:
        """Gives None if the session has to start one of its own after all."""
        assert spare.link is not None
        facts = _facts(spare.id, call, spare.settings, spare.backend, spare.place)
        try:
            fence = self._reserve(facts, spare.backend)
            is_suited = not facts.has_own_workspace or spare.backend.adopt(spare.id, facts.session)
        except (CallFailedError, HermesTasksError):
            self.spares.give_back(spare)
            raise
        except BackendError:  # nobody knows whose its workspace is now
            spare.link.close()
            self.destroy(spare.backend, facts.id)
            return None
        if not is_suited:
            self.spares.give_back(spare)
            self.destroy(None, facts.id)
            return None
        terms = {"spare": spare.id, "workspace": facts.session, "secret": call.session.secret, "fence": fence}
        try:
            exchange(
                spare.link, "adopt", terms | {"linger_seconds": self.lingering(facts)}, Message, briefly()
            )
        except CallFailedError:
            spare.link.close()
            self.destroy(spare.backend, facts.id)
            return None
        spare.link.session_secret = call.session.secret
        return self._activate(facts, spare.backend, spare.link)

    def _start_spare(self, spare: WarmEnvironment) -> GuestConnection:
        spec = self._spec(spare.id, spare.profile, spare.settings)
        return self._start(spare.backend, spec, spare.settings, fence=1)

    def _spec(self, environment: str, profile: str, settings: Settings) -> Spec:
        """That of an environment which no session has, and which ends with its stream."""
        address = self._store.address
        variables = {name: it for name, it in settings.variables.items() if not address.appears_in(it)}
        secret, listed = secrets.token_hex(16), settings.profile.security.secret_variables
        return Spec(environment, environment, profile, lambda _: None, secret, variables, 0, listed)

    def set_lifetimes(self, facts: EnvironmentSpec) -> None:
        set_lifetimes(self._store, self._records.lease(), facts)

    def lingering(self, facts: EnvironmentSpec) -> float:
        """Returns how long the environment's guest waits for a worker to come back."""
        return facts.lifetime_seconds if self._linger else 0

    def _reserve(self, facts: EnvironmentSpec, backend: Backend) -> int:
        self._places.note(backend, facts.place)
        fence = self._records.reserve(facts, destination_of(backend))
        self.made[facts.id] = self.used[facts.place] = backend
        return fence

    def _start(self, backend: Backend, spec: Spec, settings: Settings, fence: int) -> GuestConnection:
        if (link := self.greet(backend.create(spec), spec.id, spec.profile, spec.secret, fence)) is None:
            raise BackendError("Its guest did not answer")
        if given := _secrets_given(spec, settings):
            link.secrets = given
            try:
                exchange(link, "secrets", given, Message, briefly())
            except CallFailedError:
                link.close()
                raise BackendError("Its guest did not answer") from None
        return link

    def _activate(self, facts: EnvironmentSpec, backend: Backend, link: GuestConnection) -> Environment:
        try:
            record = self._records.activate(facts.id, destination_of(backend))
        except HermesTasksError:
            link.close()  # its record brings a sweep to it
            raise
        if record is None:
            link.close()
            self.destroy(backend, facts.id)
            raise call_error("broker_reset", started=False)
        return Environment(record, backend, link)

    def greet(
        self, stream: socket.socket, environment: str, profile: str, secret: str, fence: int
    ) -> GuestConnection | None:
        errors, has_crashed = 0, False

        def on_event(event: Frame) -> None:
            nonlocal errors, has_crashed
            if event.get("type") not in ("guest_error", "guest_crash"):
                self._notifier.tell(environment, mask(), event)
            elif event["type"] == "guest_crash" and not has_crashed:
                has_crashed = True
                log_guest_error(environment, event.get("text"), is_fatal=True, mask=mask())
                link.close("crashed")
            elif (errors := errors + 1) <= MAX_ERRORS_LOGGED:
                log_guest_error(environment, event.get("text"), is_fatal=False, mask=mask())

        def mask() -> Masker:
            masker = self._places.mask(profile).for_session(link.session_secret)
            masker.add(link.secrets)
            return masker

        def on_end() -> None:
            if link.fault and not has_crashed:
                logger.warning("The guest of the environment %s %s during a call.", environment, link.fault)
            self._on_link_end(environment, link)

        link = GuestConnection(stream, on_event, on_end)
        with suppress(GuestDisconnectedError, ProtocolError):
            if (refusal := link.greet(secret, fence, GREETING_SECONDS)) is None:
                return link
            logger.warning("The guest of the environment %s refused this worker's %r.", environment, refusal)
        link.close()
        return None

    def destroy(self, backend: Backend | None, environment: str) -> None:
        try:
            if backend is not None:
                backend.destroy(environment)
        except Exception as error:  # whatever a backend's fault, the record must go
            logger.warning("The environment %s is left for a sweep to remove. %s.", environment, error)
        self.made.pop(environment, None)
        self._notifier.flush()  # a process of which nothing more is heard counts as lost
        self._records.remove(environment)


def _secrets_given(spec: Spec, settings: Settings) -> dict[str, str]:
    """Only those that the environment has anyway. It must learn none of the worker's others."""
    password = settings.profile.terminal.sudo_password
    values = [*spec.variables.values(), password.get_secret_value() if password else ""]
    return {it: name for it, name in settings.secrets.items() if it and any(it in value for value in values)}


def _facts(
    environment: str, call: ClaimedCall, settings: Settings, backend: Backend, place: str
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
        borrowed=backend.borrowed_folder and digest_of(backend.borrowed_folder),
        **lifetimes_of(terminal),
    )


def lifetimes_of(terminal: Terminal) -> dict[str, Any]:
    """Returns the facts of an environment that can change while it runs."""
    return {
        "lifetime_seconds": terminal.lifetime_seconds,
        "max_age_seconds": terminal.max_age_seconds,
        "retention_seconds": terminal.workspace_retention_seconds,
    }
