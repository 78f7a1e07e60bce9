"""A live environment that this worker holds, as the tools use it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from hermes_tasks.backends.base import Backend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.guest_connection import (
    STOP_TIMEOUT,
    Channel,
    GuestConnection,
    GuestDisconnectedError,
    GuestMessage,
)
from hermes_tasks.environments.replies import FailureReply, FinalMessage, ProtocolError, ReplyT, parse_as
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.store.environments import EnvironmentRecord

Listener = Callable[[GuestMessage, Channel], None]
_FINAL_KINDS = ("done", "failed", "stopped")


class Environment:
    def __init__(self, record: EnvironmentRecord, backend: Backend, connection: GuestConnection) -> None:
        self.record = record
        self.backend = backend
        self.connection = connection
        self.edit_lock = threading.Lock()
        """Held from loading a file to writing it, so that concurrent edits do not refuse each other."""
        self.is_retired = False
        self.has_lost_files = False
        self._active_calls = 0
        self._total_calls = 0
        self._changed = threading.Condition()
        self._memory_check_lock = threading.Lock()
        self._ran_out_of_memory: bool | None = None

    @property
    def is_alive(self) -> bool:
        return not (self.connection.ended.is_set() or self.connection.fault)

    @property
    def secrets(self) -> Mapping[str, str]:
        """Each secret that it was ever given, with its name. Its profile may no longer have them."""
        return self.connection.secrets

    def enter(self) -> bool:
        """Takes it for a call, unless it is dead or retired."""
        with self._changed:
            if self.is_retired or not self.is_alive:
                return False
            self._active_calls += 1
            self._total_calls += 1
            return True

    def leave(self) -> bool:
        """Says whether it was only waiting for this call, and can now be destroyed."""
        with self._changed:
            self._active_calls -= 1
            self._changed.notify_all()
            return self.is_retired and not self._active_calls

    def retire(self, timeout: float = 0) -> bool:
        """No more calls may enter. Says whether those inside have left."""
        with self._changed:
            self.is_retired = True
            return self._changed.wait_for(lambda: not self._active_calls, timeout)

    def retire_if(self, is_idle: Callable[[], bool]) -> bool:
        """Only if no call is inside, and none came while `is_idle` was finding out."""
        total_calls = self._total_calls
        if self._active_calls or not is_idle():
            return False
        with self._changed:
            return self._total_calls == total_calls and self.retire()

    def request(
        self,
        operation: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        cancel_scope: CancelScope,
        *,
        shell: str = "",
        notices: list[str] | None = None,
        listener: Listener | None = None,
    ) -> ReplyT:
        try:
            return exchange(
                self.connection, operation, arguments, reply, cancel_scope, shell, notices, listener
            )
        except CallFailedError as error:
            if error.code == "environment_lost" and self.ran_out_of_memory():
                raise _environment_lost("ran out of memory") from None
            raise

    def ran_out_of_memory(self) -> bool:
        """Whether that is why its link ended. The answer is kept, since `destroy` removes the evidence."""
        with self._memory_check_lock:
            if self._ran_out_of_memory is None:
                has_died = self.connection.fault in (None, "ended")
                self._ran_out_of_memory = has_died and self.backend.ran_out_of_memory(self.record.id)
            return self._ran_out_of_memory


def exchange(
    connection: GuestConnection,
    operation: str,
    arguments: dict[str, Any],
    reply: type[ReplyT],
    cancel_scope: CancelScope,
    shell: str = "",
    notices: list[str] | None = None,
    listener: Listener | None = None,
) -> ReplyT:
    cancel_scope.raise_if_cancelled()
    try:
        with ExitStack() as reserved:  # the last message's memory, until it has been read
            with connection.channel() as channel:
                channel.send({"op": operation, "session_ref": shell, "arguments": arguments})
                for message in reserved.enter_context(closing(channel.messages(cancel_scope))):
                    if message.get("kind") in _FINAL_KINDS:
                        break
                    if listener is not None:
                        listener(message, channel)
            return _parse_final_message(message, reply, cancel_scope, [] if notices is None else notices)
    except ProtocolError:
        connection.close("sent garbage")
    except GuestDisconnectedError:
        pass
    raise _environment_lost(connection.fault or "ended")


def _environment_lost(cause: str) -> CallFailedError:
    message = f"The environment {cause} during the call. Check what the call did before you run it again."
    return CallFailedError("environment_lost", message)


def short_deadline() -> CancelScope:
    until = CancelScope()
    until.cancel_after(STOP_TIMEOUT, "time_limit")
    return until


def _parse_final_message(
    message: GuestMessage, reply: type[ReplyT], cancel_scope: CancelScope, notices: list[str]
) -> ReplyT:
    final = parse_as(FinalMessage, message)
    notices += final.notices
    if final.kind == "stopped":
        raise call_error(cancel_scope.reason or "requested")
    if final.kind == "failed":
        failure = parse_as(FailureReply, message)
        raise CallFailedError(failure.code, failure.message, value=failure.details)
    return parse_as(reply, message)
