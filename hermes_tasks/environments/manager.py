"""The environments of the sessions that this worker owns: finding, starting and ending them."""

import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from hermes_tasks.backends.base import Backend, BackendError, Spec
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.link import PULSE_SECONDS, Link, LinkLostError
from hermes_tasks.environments.notifier import Notifier
from hermes_tasks.environments.replies import GarbageError
from hermes_tasks.model.endings import ending
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store import sessions
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store

START_SECONDS = 30
ATTACH_SECONDS = 10
NEEDS_PYTHON = "It needs Python 3.8 or later: install one there, or give its path in terminal.python"
RESET_NOTICE = (
    "The environment was restarted. Its files are kept; "
    "the directory, exported variables and background processes are not."
)


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    environment: Environment | None = None
    was_started: bool = False


class Environments:
    def __init__(self, store: Store, backends: dict[str, Backend], *, linger: bool) -> None:
        """Without `linger`, a guest ends with its worker instead of waiting for the next."""
        self._store = store
        self._backends = backends
        self._linger = linger
        self._notifier = Notifier(store)
        self._slots: dict[str, _Slot] = {}
        # A call that was claimed just before its session closed must not bring the environment back.
        self._closed: deque[str] = deque(maxlen=1000)
        threading.Thread(target=self._pulse, name="guest-pulse", daemon=True).start()

    def place(self, profile: Profile) -> str:
        backend = self._backends.get(profile.terminal.backend)
        return "nowhere" if backend is None else backend.place

    def acquire(self, call: ClaimedCall, profile: Profile, notices: list[str]) -> Environment:
        token = call.session.token
        slot = self._slots.get(token) or self._slots.setdefault(token, _Slot())
        with slot.lock:
            current = slot.environment
            # A newer fence means that the session has had another owner since.
            if current and not (current.link.ended.is_set() or current.link.fault):
                if current.fence >= call.session.fence:
                    return current
                current.link.close()
            if token in self._closed:
                self._slots.pop(token, None)
                raise ending("session_closed", started=False)
            backend, spec = self._backend(profile), self._spec(call, profile)
            slot.environment = self._attach(backend, spec, call.session.fence)
            if slot.environment is None:
                slot.environment = self._create(backend, spec, call.session.fence)
                if call.session.had_environment or slot.was_started:
                    notices.append(RESET_NOTICE)
            slot.was_started = True
            return slot.environment

    def close(self, call: ClaimedCall, profile: Profile) -> None:
        spec = self._spec(call, profile)
        self._closed.append(spec.token)
        slot = self._slots.pop(spec.token, None) or _Slot()
        if (backend := self._backends.get(profile.terminal.backend)) is None:
            return
        with slot.lock:
            environment = slot.environment
            if environment is None or environment.link.ended.is_set():
                environment = self._attach(backend, spec, call.session.fence)
            if environment is not None:
                environment.link.ask_to_exit()
            backend.destroy(spec)

    def let_go(self) -> None:
        """Drops every link. The guests kill their foreground work and wait for their next owner."""
        for link in self._links():
            link.close()

    def _links(self) -> list[Link]:
        environments = (slot.environment for slot in list(self._slots.values()))
        return [environment.link for environment in environments if environment]

    def _pulse(self) -> None:
        while True:
            time.sleep(PULSE_SECONDS)
            for link in self._links():
                link.pulse()

    def _backend(self, profile: Profile) -> Backend:
        name = profile.terminal.backend
        if name not in self._backends:
            message = f"This worker has no backend '{name}'. It has: {', '.join(self._backends)}."
            raise CallFailedError("backend_unavailable", message)
        return self._backends[name]

    def _spec(self, call: ClaimedCall, profile: Profile) -> Spec:
        session = call.session
        return Spec(
            profile=call.profile,
            session=session.key.partition(".")[0],  # a closed session's key has its token added
            token=session.token,
            secret=session.secret,
            terminal=profile.terminal,
            cwd=session.cwd,
            linger_seconds=profile.terminal.lifetime_seconds if self._linger else 0,
        )

    def _attach(self, backend: Backend, spec: Spec, fence: int) -> Environment | None:
        stream = backend.attach(spec)
        return None if stream is None else self._greet(stream, backend, spec, fence, ATTACH_SECONDS)

    def _create(self, backend: Backend, spec: Spec, fence: int) -> Environment:
        backend.destroy(spec)  # whatever is left of one that could not be attached to
        try:
            sessions.record_environment(
                self._store, spec.session, spec.token, spec.terminal.backend, backend.place
            )
            environment = self._greet(backend.create(spec), backend, spec, fence, START_SECONDS)
            if environment is None:
                said = backend.explain(spec)
                raise BackendError(NEEDS_PYTHON + (f". It said: {said}" if said else ""))
        except (BackendError, BrokerUnavailableError) as error:
            backend.destroy(spec)
            # The model reads this, and must not learn the broker's address.
            cause = error if isinstance(error, BackendError) else "The broker is unavailable"
            message = f"The environment could not be started, so nothing was run. {cause}."
            raise CallFailedError("backend_unavailable", message) from None
        return environment

    def _greet(
        self, stream: socket.socket, backend: Backend, spec: Spec, fence: int, patience: float
    ) -> Environment | None:
        link = Link(stream, partial(self._notifier.tell, spec), partial(backend.detached, spec))
        try:
            refusal = link.greet(spec.secret, fence, patience)
        except (LinkLostError, GarbageError):
            refusal = "silence"
        if refusal is None:
            return Environment(link, fence, partial(backend.destroy, spec))
        link.close()
        if refusal == "fence":
            raise ending("worker_lost", started=False)
        return None
