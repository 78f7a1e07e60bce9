"""Starts a guest through a backend."""

import logging
import secrets
from collections.abc import Collection

from hermes_tasks.backends.base import Backend, BackendError, Spec
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.connector import GuestConnector
from hermes_tasks.environments.guest_connection import GuestConnection, short_deadline
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.result import CallFailedError, Message

logger = logging.getLogger(__name__)


class GuestLauncher:
    """Starts a guest and connects to it, for a session or for the warm pool. It writes nothing to Redis."""

    def __init__(
        self, broker: BrokerAddress, connector: GuestConnector, store_secrets: Collection[str]
    ) -> None:
        self._store_secrets = store_secrets
        self._warned: set[str] = set()
        self._broker = broker
        self._connector = connector

    def build_spec(self, environment_id: str, profile: str, settings: ProfileSettings) -> Spec:
        """Return the spec of an environment that has no session, and that exits when its stream closes."""
        # A command that knew the broker's address or password could reach other sessions' records.
        variables = {name: it for name, it in settings.variables.items() if not self._broker.appears_in(it)}
        for name in [name for name, it in variables.items() if self._has_store_secret(it)]:
            del variables[name]
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("No command is given %s, since it holds a key of the store.", name)
        return Spec(
            id=environment_id,
            workspace=environment_id,
            profile=profile,
            progress=lambda _: None,
            secret=secrets.token_hex(16),
            variables=variables,
            linger_seconds=0,
            secret_variables=settings.profile.security.secret_variables,
        )

    def _has_store_secret(self, value: str) -> bool:
        # A short key, as a test server may have, could be part of any value.
        return any(it in value if len(it) >= 8 else it == value for it in self._store_secrets)

    def launch(
        self, backend: Backend, spec: Spec, settings: ProfileSettings, fencing_token: int
    ) -> GuestConnection:
        """Start a guest and return the connection to it. After an error, the caller must destroy it."""
        stream = backend.create(spec)
        connection = self._connector.connect(stream, spec.id, spec.profile, spec.secret, fencing_token)
        if connection is None:
            raise BackendError("Its guest did not answer")
        # The guest repeats these to each later worker, which must mask them even if the profile has changed.
        if known_secrets := _secrets_in_environment(spec, settings):
            connection.secrets = known_secrets
            try:
                connection.request("secrets", known_secrets, Message, short_deadline())
            except CallFailedError:
                connection.close()
                raise BackendError("Its guest did not answer") from None
        return connection


def _secrets_in_environment(spec: Spec, settings: ProfileSettings) -> dict[str, str]:
    """Return the secrets that the environment already holds. It must not learn the worker's others."""
    password = settings.profile.terminal.sudo_password
    values = [*spec.variables.values(), password.get_secret_value() if password else ""]
    return {
        secret: name
        for secret, name in settings.secrets.items()
        if secret and any(secret in value for value in values)
    }
