"""The worker's side of executions: requests that the guest keeps going when their connection ends."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import (
    Channel,
    GuestDisconnectedError,
    GuestMessage,
    Listener,
    environment_lost_error,
    short_deadline,
)
from hermes_tasks.environments.replies import AttachedMessage, ProtocolError, ReplyT, parse_as
from hermes_tasks.model.reasons import MOVED_REASONS, call_error, unknown_outcome_error
from hermes_tasks.model.result import CallFailedError, Message


class _NeverStartedError(Exception):
    """The guest has no execution with the id that the worker tried to attach to."""


@dataclass
class GuestRequest(Generic[ReplyT]):
    """A call's request to its guest. `send` waits for the reply, across any number of connections.

    With an `execution_id`, the guest keeps the request going, and each new connection attaches to it. Without
    one, the request must be safe to repeat, and is sent again.
    """

    name: str
    arguments: dict[str, Any]
    reply: type[ReplyT]
    cancel_scope: CancelScope
    reattach_seconds: float
    session_ref: str = ""
    notices: list[str] | None = None
    listener: Listener | None = None
    offsets: Mapping[str, int] = field(default_factory=dict)
    """How much of each kind of output has arrived. The listener keeps it up to date."""
    execution_id: str | None = None
    is_inherited: bool = False
    """Whether an earlier worker has started the execution."""
    is_nested: bool = False

    def __post_init__(self) -> None:
        self._channel: Channel | None = None
        self._has_attached = False
        self._deadline_lock = threading.Lock()

    def send(self, environment: Environment) -> ReplyT:
        """Return the guest's reply. Raise `CallFailedError` if the request fails, or if its guest is lost."""
        must_attach, give_up_at, is_last_wait = self.is_inherited, 0.0, False
        with self.cancel_scope.on_pause(self._send_deadline):
            while True:
                connection = environment.connection
                try:
                    return connection.exchange(
                        self._build_attach() if must_attach else self._build_start(),
                        self.reply,
                        self.cancel_scope,
                        self.notices,
                        self._on_message,
                    )
                except _NeverStartedError:
                    if self.is_inherited or self._channel is not None:  # it is known to have started
                        raise unknown_outcome_error() from None
                    must_attach = False
                except GuestDisconnectedError:
                    # A cancelled call gets new time only once, since a guest could keep hanging up.
                    if not is_last_wait:
                        is_last_wait = bool(self.cancel_scope.reason)
                        give_up_at = time.monotonic() + max(self.reattach_seconds, TIMINGS.guest_stop_timeout)
                    environment.wait_for_connection(connection, self.cancel_scope, give_up_at)
                    must_attach = self.execution_id is not None

    def _build_start(self) -> GuestMessage:
        self.cancel_scope.raise_if_cancelled()
        message: GuestMessage = {
            "op": self.name,
            "session_ref": self.session_ref,
            "arguments": self.arguments,
        }
        if self.execution_id is not None:
            message["execution"] = {
                "id": self.execution_id,
                "reattach_seconds": self.reattach_seconds,
                "deadline": self._describe_deadline(),
            }
        return message

    def _build_attach(self) -> GuestMessage:
        return {"op": "attach", "id": self.execution_id, "offsets": dict(self.offsets)}

    def _on_message(self, message: GuestMessage, channel: Channel) -> None:
        kind = message.get("kind")
        if kind == "unknown":
            raise _NeverStartedError
        self._channel = channel
        if kind == "abandoned" and self.cancel_scope.reason == "session_closed":
            raise call_error("session_closed")
        if kind == "abandoned":
            raise environment_lost_error("was out of reach for too long")
        if kind == "attached":
            self._on_attached(parse_as(AttachedMessage, message))
        if self.listener is not None:
            self.listener(message, channel)

    def _on_attached(self, attached: AttachedMessage) -> None:
        if self.execution_id is None:
            raise ProtocolError
        if attached.stop_reason:
            self.cancel_scope.cancel(attached.stop_reason)
        if attached.deadline and self.is_inherited and not self._has_attached:
            self.cancel_scope.cancel_after(attached.deadline.seconds, attached.deadline.reason)
        self._has_attached = True
        self._send_deadline()  # it may have been paused or resumed meanwhile

    def _send_deadline(self) -> None:
        with self._deadline_lock:  # so that the last message has the latest state
            if self._channel is not None and self.execution_id is not None:
                self._channel.send({"op": "deadline", "deadline": self._describe_deadline()})

    def _describe_deadline(self) -> dict[str, Any] | None:
        # The guest has a program's deadline already, and stops the nested calls along with the program.
        deadline = self.cancel_scope.get_deadline(inherited=not self.is_nested)
        return deadline._asdict() if deadline else None


class CallExecutions:
    """Names the executions of one top-level call and its nested calls, and knows which ones are inherited.

    A worker that takes a call over runs its code again from the start. The same requests then get the same
    ids, and attach to what the earlier worker has started instead of starting it again.
    """

    def __init__(self, inherited: Iterable[str] = (), environment: Environment | None = None) -> None:
        self._environment = environment
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._unattached: dict[str, set[str]] = {}
        """For each inherited call, the ids of its executions that this worker has not attached to."""
        self._on_last_attach: dict[str, Callable[[], object]] = {}
        for execution_id in inherited:
            self._unattached.setdefault(execution_id.partition(":")[0], set()).add(execution_id)

    def is_inherited(self, call_id: str) -> bool:
        """Return whether an earlier worker had passed the call through the gate, and started its work."""
        return call_id in self._unattached

    def has_unattached(self, call_id: str) -> bool:
        """Return whether the call has done something in the guest whose outcome this worker has not seen."""
        return bool(self._unattached.get(call_id))

    @contextmanager
    def defer_cancellation(self, call_id: str, cancel_scope: CancelScope) -> Iterator[CancelScope]:
        """Yield the scope in which to run a call. An inherited call's is cancelled only once it has attached.

        Until then a cancel would end the call as though nothing had run, and would not reach the guest.
        """
        if not self.is_inherited(call_id):
            yield cancel_scope
            return
        deferred = CancelScope.shielded(cancel_scope.root_session)

        def cancel_if_moved(reason: str) -> None:
            if reason in MOVED_REASONS:
                deferred.cancel(reason)

        with cancel_scope.on_cancel(cancel_if_moved), ExitStack() as link:
            self._on_last_attach[call_id] = lambda: link.enter_context(
                cancel_scope.on_cancel(deferred.cancel)
            )
            yield deferred

    def send(self, call_id: str, request: GuestRequest[ReplyT], environment: Environment) -> ReplyT:
        """Send a request as the call's next execution."""
        self._environment = environment
        counts, unattached = self._counts[call_id], self._unattached.get(call_id)
        counts[request.name] += 1
        request.execution_id = f"{call_id}:{request.name}:{counts[request.name]}"
        if unattached:
            if (
                request.execution_id not in unattached
            ):  # the call has taken another course than the first time
                raise unknown_outcome_error()
            request.is_inherited = True
            unattached.remove(request.execution_id)
            if not unattached:
                self._on_last_attach.pop(call_id)()
        if request.cancel_scope.reason in MOVED_REASONS:
            raise call_error(request.cancel_scope.reason)
        return request.send(environment)

    def end_nested(self, call_id: str, *, forget: bool) -> None:
        if self._counts.pop(call_id, None) and forget:
            self.forget(call_id)

    @property
    def is_used(self) -> bool:
        """Whether the guest may have any execution of these calls."""
        return self._environment is not None

    def get_cpu_time(self) -> tuple[str, int] | None:
        """Return the id of the call's environment, and the CPU milliseconds that its guest last reported."""
        environment = self._environment
        return (environment.record.id, environment.connection.cpu_ms) if environment else None

    def forget(self, call_id: str) -> None:
        """Let the guest drop a call's executions. Call this only when no takeover can need them any more."""
        if self._environment is not None:
            self._environment.connection.forget(call_id)

    def flush(self) -> None:
        """Return when the guest has received everything that was sent to it, or cannot be reached."""
        if self._environment is not None:
            with suppress(CallFailedError):
                self._environment.request("activity", {}, Message, short_deadline())
