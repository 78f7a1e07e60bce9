"""Turns a backend's raw stream into an authenticated connection to a guest."""

import logging
import socket
from contextlib import suppress

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.guest_connection import GuestConnection, GuestDisconnectedError
from hermes_tasks.environments.guest_events import GuestEventRouter
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.environments.replies import ProtocolError

logger = logging.getLogger(__name__)


class OtherProtocolError(BackendError):
    """The guest speaks another version of the protocol."""


class GuestConnector:
    """Performs the handshake with a new or a running guest, and sets up the handling of its events."""

    def __init__(self, provider: BackendProvider, process_events: ProcessEventWriter) -> None:
        self._provider = provider
        self._process_events = process_events

    def connect(
        self, stream: socket.socket, environment_id: str, profile: str, secret: str, fencing_token: int
    ) -> GuestConnection | None:
        """Return a connection over `stream`. If the guest refuses or is silent, close it and return None.

        Raises `OtherProtocolError` if that is why the guest refuses.
        """
        router = GuestEventRouter(environment_id, profile, self._provider, self._process_events)
        connection = GuestConnection(stream, router)
        with suppress(GuestDisconnectedError, ProtocolError):
            refusal = connection.handshake(secret, fencing_token, TIMINGS.guest_handshake_timeout)
            if refusal is None:
                return connection
            logger.warning(
                "The guest of the environment %s refused this worker's %r.", environment_id, refusal
            )
            if refusal == "protocol":
                connection.close()
                raise OtherProtocolError("Its guest speaks another protocol")
        connection.close()
        return None
