"""Attaches this worker to running environments, and keeps the table of those that it holds."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from hermes_tasks.backends.base import Backend
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.connector import GuestConnector
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.provisioner import Provisioner
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store import recovery
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentStore

MAX_HANDSHAKES = 6
"""A handshake can fail with the transport. Only if it fails on one new stream after another is the guest at
fault. Those that end in silence take long, so there are at most two of them."""
MIN_DISCONNECT_INTERVAL = 5
"""After a connection that ends sooner, only a call or a sweep reconnects. That prevents a loop."""


class Attacher:
    """Opens and closes the connections to sessions' guests. `Lifecycle` decides when, and holds the lock."""

    def __init__(
        self,
        store: Store,
        provider: BackendProvider,
        records: EnvironmentStore,
        connector: GuestConnector,
        provisioner: Provisioner,
    ) -> None:
        self.held: dict[str, Environment] = {}
        """The environments that this worker holds, by id. One whose stream has been cut is still held."""
        self.reconnect: Callable[[Environment], None] = lambda _: None
        """Has a held environment whose connection has ended checked in the background. It must not block."""
        self._store = store
        self._provider = provider
        self._records = records
        self._connector = connector
        self._provisioner = provisioner

    def attach(self, record: EnvironmentRecord, backend: Backend) -> Environment | None:
        """Become the holder of a running environment. Return None if its guest is gone or does not answer.

        Raises `BackendError` if the backend cannot reach it, which says nothing about the guest.
        """
        if self.was_taken_over(record):
            self.detach(record.id)
        connection = self._connect_as_holder(record, backend)
        if connection is None:
            return None
        # The guest would keep calls that have ended without a result, and go on running their commands.
        with suppress(HermesTasksError):
            for call_id in recovery.find_ended(self._store, connection.calls_at_start):
                connection.forget(call_id)
        if environment := self.held.get(record.id):
            environment.replace_connection(connection)
        else:
            environment = Environment(record, backend, connection)
            environment.is_retired = not record.is_current
        self._provisioner.created[record.id] = backend
        self.hold(environment)
        return environment

    def hold(self, environment: Environment) -> None:
        """Add an environment to `held`, and watch for the end of its connection."""
        self.held[environment.record.id] = environment
        environment.request_reconnect = partial(self.reconnect, environment)
        environment.connection.add_disconnect_callback(partial(self._on_disconnect, environment.record.id))

    def detach(self, environment_id: str) -> None:
        """Stop holding an environment, which goes on running."""
        self._provisioner.forget(environment_id)
        if held := self.held.pop(environment_id, None):
            held.mark_lost("was taken over by another worker")
            held.connection.ping(only_to_forget=True)
            held.connection.close()

    def is_holder(self, record: EnvironmentRecord) -> bool:
        """Return whether the last attach to the guest was made under this worker's current lease."""
        return record.holder == self._records.lease()

    def was_taken_over(self, record: EnvironmentRecord) -> bool:
        """Return whether this worker has an unused connection from before the environment's holder changed.

        If calls are using it, the other holder has not lasted, and they need a new connection instead.
        """
        held = self.held.get(record.id)
        return held is not None and not held.has_calls and not self.is_holder(record)

    def find_backend(self, record: EnvironmentRecord) -> Backend | None:
        """Return a backend that reaches the environment's place, preferably with its profile's settings."""
        if held := self.held.get(record.id):
            return held.backend
        group = self._provider.reachable_places().get(record.place)
        if group is None:
            return None
        with suppress(CallFailedError):  # the profile has been removed
            terminal = self._provider.settings(record.profile).profile.terminal
            if terminal in group.terminals:
                return self._provider.backend(terminal)
        return group.backend

    def _connect_as_holder(self, record: EnvironmentRecord, backend: Backend) -> GuestConnection | None:
        """Become the holder and connect. Start again if this worker has stopped being the holder meanwhile.

        A freeze can cause that. A refusal then says nothing about the guest, and a sweep would close the
        connection.
        """
        while True:
            fencing_token = self._records.hold(record.id, record.lifetime_seconds / 2)
            if fencing_token is None:
                raise call_error("worker_lost", started=False)
            with ExitStack() as unless_held:
                if connection := self._connect(record, backend, fencing_token):
                    unless_held.callback(connection.close)
                current = self._records.read(record.id)
                if current and current.is_held and self.is_holder(current):
                    unless_held.pop_all()
                    return connection

    def _connect(
        self, record: EnvironmentRecord, backend: Backend, fencing_token: int
    ) -> GuestConnection | None:
        seconds_waited = 0.0
        for _ in range(MAX_HANDSHAKES):
            stream = backend.attach(record.id)
            if stream is None:
                return None
            began = time.monotonic()
            connection = self._connector.connect(
                stream, record.id, record.profile, record.secret, fencing_token
            )
            seconds_waited += time.monotonic() - began
            if connection is not None or seconds_waited >= 2 * TIMINGS.guest_handshake_timeout:
                return connection
        return None

    def _on_disconnect(self, environment_id: str, connection: GuestConnection) -> None:
        held = self.held.get(environment_id)
        if held is not None and held.connection is connection:
            previous, held.disconnected_at = held.disconnected_at, time.monotonic()
            if connection.fault or held.disconnected_at - previous >= MIN_DISCONNECT_INTERVAL:
                self.reconnect(held)
