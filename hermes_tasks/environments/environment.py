"""A running environment that this worker holds."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from hermes_tasks.backends.base import Backend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.guest_connection import GuestConnection, Listener, environment_lost_error
from hermes_tasks.environments.replies import ReplyT
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol.known_secrets import merge_secrets
from hermes_tasks.store.environments import EnvironmentRecord


class Environment:
    """A running environment: its record, its backend, the connection to its guest, and its running calls."""

    def __init__(self, record: EnvironmentRecord, backend: Backend, connection: GuestConnection) -> None:
        self.record = record
        self.backend = backend
        self.connection = connection
        self.edit_lock = threading.Lock()
        """Held from loading a file until writing it, so that concurrent edits do not conflict."""
        self.is_retired = False
        self.has_lost_files = False
        """Whether the workspace was empty at the start, although the session had left files in it."""
        self._active_calls = 0
        self._total_calls = 0
        self._changed = threading.Condition()
        self._memory_check_lock = threading.Lock()
        self._ran_out_of_memory: bool | None = None

    @property
    def is_alive(self) -> bool:
        return not (self.connection.ended.is_set() or self.connection.fault)

    @property
    def has_calls(self) -> bool:
        return self._active_calls > 0

    @property
    def secrets(self) -> Mapping[str, str]:
        """The name of each secret value that the guest was ever given, even if its profile has dropped it."""
        return self.connection.secrets

    def remember_secrets(self, secrets: dict[str, str]) -> None:
        """Add to `secrets` those that the guest is about to be given."""
        with self._changed:
            if not secrets.keys() <= self.connection.secrets.keys():
                self.connection.secrets = merge_secrets(self.connection.secrets, secrets)

    def enter(self) -> bool:
        """Count a call as running here. Return False instead if the environment is dead or retired."""
        with self._changed:
            if self.is_retired or not self.is_alive:
                return False
            self._active_calls += 1
            self._total_calls += 1
            return True

    def leave(self) -> bool:
        """Count a call as finished. Return True if it was the last call of a retired environment."""
        with self._changed:
            self._active_calls -= 1
            self._changed.notify_all()
            return self.is_retired and not self._active_calls

    def retire(self, timeout: float = 0) -> bool:
        """Refuse new calls, and return whether the running ones finished within `timeout` seconds."""
        with self._changed:
            self.is_retired = True
            return self._changed.wait_for(lambda: not self._active_calls, timeout)

    def retire_if(self, is_idle: Callable[[], bool]) -> bool:
        """Retire the environment if it is idle and no call entered while `is_idle` was running."""
        total_calls = self._total_calls
        if self._active_calls or not is_idle():
            return False
        with self._changed:
            return self._total_calls == total_calls and self.retire()

    def request(
        self,
        name: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        cancel_scope: CancelScope,
        *,
        session_ref: str = "",
        notices: list[str] | None = None,
        listener: Listener | None = None,
    ) -> ReplyT:
        """Call `GuestConnection.request`. If the guest dies for lack of memory, say so in the error."""
        try:
            return self.connection.request(
                name, arguments, reply, cancel_scope, session_ref, notices, listener
            )
        except CallFailedError as error:
            if error.code == "environment_lost" and self.ran_out_of_memory():
                raise environment_lost_error("ran out of memory") from None
            raise

    def ran_out_of_memory(self) -> bool:
        """Return whether the guest was killed for lack of memory.

        The answer is cached, because destroying the environment removes the evidence.
        """
        with self._memory_check_lock:
            if self._ran_out_of_memory is None:
                has_died = self.connection.fault in (None, "ended")
                self._ran_out_of_memory = has_died and self.backend.ran_out_of_memory(self.record.id)
            return self._ran_out_of_memory
