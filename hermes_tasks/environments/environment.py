"""A running environment that this worker holds."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from hermes_tasks.backends.base import Backend, ImageBackend
from hermes_tasks.backends.limits import MIB
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.guest_connection import GuestConnection, environment_lost_error
from hermes_tasks.environments.replies import ReplyT
from hermes_tasks.model.reasons import MOVED_REASONS, call_error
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
        self.disconnected_at = -math.inf
        self.request_reconnect: Callable[[], None] = lambda: None
        """Starts an attempt to attach again, in the background."""
        self.has_lost_files = False
        """Whether the workspace was empty at the start, although the session had left files in it."""
        self.has_ephemeral_files = isinstance(backend, ImageBackend) or bool(backend.terminal.confine)
        """Whether its home folder may have files that end with it. Each save finds out."""
        self.finished_calls = 0
        """It grows at least once with each call that ends."""
        self.last_call_ended = -math.inf
        self._active_calls = 0
        self._total_calls = 0
        self._changed = threading.Condition()
        self._loss: str | None = None
        self._is_settled = threading.Event()
        """Set when the current connection has been replaced, or when none will follow."""

    @property
    def is_alive(self) -> bool:
        return not (self.connection.ended.is_set() or self.connection.fault)

    @property
    def is_lost(self) -> bool:
        """Whether its calls cannot go on. One that is neither alive nor lost may yet be reached again."""
        return bool(self._loss or self.connection.fault)

    @property
    def has_calls(self) -> bool:
        return self._active_calls > 0

    @property
    def disk_quota(self) -> int:
        """The bytes that its session may use, or 0 if there is no limit."""
        terminal = self.backend.terminal
        return (
            terminal.container_disk * MIB
            if terminal.is_sandboxed or isinstance(self.backend, ImageBackend)
            else 0
        )

    @property
    def secrets(self) -> Mapping[str, str]:
        """The name of each secret value that the guest was ever given, even if its profile has dropped it."""
        return self.connection.secrets

    def remember_secrets(self, secrets: dict[str, str]) -> None:
        """Add to `secrets` those that the guest is about to be given."""
        with self._changed:
            self.connection.remember_secrets(secrets)

    def enter(self, *, even_if_retired: bool = False) -> bool:
        """Count a call as running here. Return False instead if the environment is dead or retired."""
        with self._changed:
            if (self.is_retired and not even_if_retired) or not self.is_alive:
                return False
            self._active_calls += 1
            self._total_calls += 1
            return True

    def leave(self) -> bool:
        """Count a call as finished. Return True if it was the last call of a retired environment."""
        with self._changed:
            self.count_finished_call()
            self._active_calls -= 1
            self._changed.notify_all()
            return self.is_retired and not self._active_calls

    def count_finished_call(self) -> None:
        """Note that a call has ended, so that a save is due."""
        with self._changed:
            self.finished_calls += 1
            self.last_call_ended = time.monotonic()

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
        self, name: str, arguments: dict[str, Any], reply: type[ReplyT], cancel_scope: CancelScope
    ) -> ReplyT:
        """Send a request of the worker's own on the current connection. See `GuestConnection.request`."""
        return self.connection.request(name, arguments, reply, cancel_scope)

    def replace_connection(self, connection: GuestConnection) -> None:
        """Continue on a new connection to the same guest, and wake the calls that wait for one."""
        with self._changed:
            # A request with new secrets may have been lost with the old connection, and is sent again.
            connection.secrets = merge_secrets(connection.secrets, self.connection.secrets)
            self.connection, was_settled, self._is_settled = connection, self._is_settled, threading.Event()
        was_settled.set()

    def mark_lost(self, cause: str) -> None:
        """Fail the calls that wait for a connection. `cause` is a phrase such as "ran out of memory"."""
        self._loss = self._loss or cause
        self._is_settled.set()

    def wait_for_connection(
        self, ended: GuestConnection, cancel_scope: CancelScope, give_up_at: float
    ) -> None:
        """Return when another connection has replaced `ended`. Raise `CallFailedError` if none will in time.

        A cancelled call keeps waiting, so that the cancel reaches the guest.
        """
        while self.connection is ended or self._loss:
            is_settled = self._is_settled
            check_still_waiting(cancel_scope, give_up_at, self._loss or ended.fault)
            if self.connection is ended and not is_settled.wait(TIMINGS.reconnect_interval):
                self.request_reconnect()


def check_still_waiting(cancel_scope: CancelScope, give_up_at: float, loss: str | None) -> None:
    """Raise `CallFailedError` if a call should no longer wait for its environment to be reached."""
    reason = cancel_scope.reason
    if reason in MOVED_REASONS or (reason == "session_closed" and loss):
        raise call_error(str(reason))
    if loss:
        raise environment_lost_error(loss)
    if reason in ("deadline", "shutdown") or time.monotonic() >= give_up_at:
        raise environment_lost_error("could not be reached any more")
