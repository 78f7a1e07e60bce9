"""Handles the events that a guest sends without being asked."""

import logging

from hermes_tasks.backends.crashes import log_guest_error
from hermes_tasks.environments.guest_connection import GuestConnection, GuestMessage
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.masking.masker import Masker

MAX_ERRORS_LOGGED = 10
"""For each connection. The first crash is logged even after this limit is reached."""
logger = logging.getLogger(__name__)


class GuestEventRouter:
    """The `ConnectionObserver` of one connection: it logs the guest's errors and queues process events."""

    def __init__(
        self, environment_id: str, profile: str, provider: BackendProvider, process_events: ProcessEventWriter
    ) -> None:
        self._environment_id = environment_id
        self._profile = profile
        self._provider = provider
        self._process_events = process_events
        self._error_count = 0
        self._has_crashed = False

    def on_event(self, connection: GuestConnection, event: GuestMessage) -> None:
        if event.get("type") == "cpu_time":
            self._process_events.enqueue_cpu_time(self._environment_id, event)
        elif event.get("type") not in ("guest_error", "guest_crash"):
            self._process_events.enqueue(self._environment_id, self._masker(connection), event)
        elif event["type"] == "guest_crash" and not self._has_crashed:
            self._has_crashed = True
            self._log_error(connection, event, is_fatal=True)
            connection.close("crashed")
        else:
            self._error_count += 1
            if self._error_count <= MAX_ERRORS_LOGGED:
                self._log_error(connection, event, is_fatal=False)

    def on_disconnect(self, connection: GuestConnection) -> None:
        if connection.fault and not self._has_crashed:
            logger.warning(
                "The guest of the environment %s %s during a call.", self._environment_id, connection.fault
            )
        elif connection.was_interrupted and not connection.fault:
            logger.warning("The connection to the environment %s ended during a call.", self._environment_id)

    def _log_error(self, connection: GuestConnection, event: GuestMessage, *, is_fatal: bool) -> None:
        mask = self._masker(connection)
        log_guest_error(self._environment_id, event.get("text"), is_fatal=is_fatal, mask=mask)

    def _masker(self, connection: GuestConnection) -> Masker:
        """Return a masker for the profile's current secrets and for all that this guest was ever given."""
        masker = self._provider.masker(self._profile).for_session(connection.session_secret)
        masker.add(connection.secrets)
        return masker
