"""Answers the tool calls of a Python program. `guest/tool_socket.py` is the other end."""

import threading
from collections import deque
from functools import partial

from pydantic import Field, InstanceOf

from hermes_tasks.codemode.nested import NestedCalls, to_program_value
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.guest_connection import MAX_UNANSWERED_BYTES, Channel, GuestMessage
from hermes_tasks.environments.replies import ProtocolError, parse_as
from hermes_tasks.model.result import Message, Result
from hermes_tasks.tools.context import ToolContext


class _CallMessage(Message):
    """A `call` message from the guest. The body holds the arguments as JSON."""

    number: int = Field(gt=0)
    tool: str = Field(max_length=300)
    replies_received: int
    body: InstanceOf[Payload]


class _HistoryMessage(Message):
    """What the guest tells a worker that takes the program over. The body holds the checkpoints."""

    last_sent: int = Field(ge=0, lt=2**40)
    replies_received: int
    seconds: float = Field(ge=0, allow_inf_nan=False)
    body: InstanceOf[Payload]


class ProgramCalls:
    """Starts each of a program's calls once, and keeps each reply until the guest has it."""

    def __init__(self, context: ToolContext, nested: NestedCalls) -> None:
        self.inherited_seconds = 0.0
        """How long the program had run when this worker took it over."""
        self._context = context
        self._nested = nested
        self._last_number = 0
        self._channel: Channel | None = None
        self._unconfirmed: deque[GuestMessage] = deque()
        self._confirmed_count = 0
        self._lock = threading.Lock()
        """Keeps the replies in one order, so that the guest's count says which of them it has."""

    def on_attached(self, channel: Channel) -> None:
        """Continue on a new connection, and repeat the replies that may have been lost with the last."""
        with self._lock:
            self._channel = channel
            for reply in self._unconfirmed:
                channel.send(reply)

    def on_history(self, message: GuestMessage) -> None:
        history, context = parse_as(_HistoryMessage, message), self._context
        context.checkpoints.restore(context, history.body)
        context.nested_calls.inherit(history.last_sent)
        self._nested.count = max(self._nested.count, context.checkpoints.last_number)
        self._confirmed_count = history.replies_received  # it includes earlier workers' replies
        self.inherited_seconds = history.seconds

    def on_call(self, message: GuestMessage, channel: Channel) -> None:
        call = parse_as(_CallMessage, message)
        self._channel = channel
        self._confirm(call.replies_received)
        if call.number <= self._last_number:  # the guest repeats its unanswered calls on each connection
            return
        self._last_number = call.number
        if self._nested.held_bytes + call.body.size > MAX_UNANSWERED_BYTES:
            raise ProtocolError
        self._nested.start(call.tool, call.body, partial(self._reply, call.number), call.number)

    def _confirm(self, count: int) -> None:
        # Only this thread removes replies. It takes no lock, since a large reply may be holding that.
        while self._unconfirmed and self._confirmed_count < count:
            self._unconfirmed.popleft()
            self._confirmed_count += 1

    def _reply(self, number: int, result: Result) -> None:
        context = self._context
        with self._lock:
            checkpoint = context.checkpoints.build_checkpoint(context, f"{context.id}.{number}")
            reply = {
                "op": "reply",
                "number": number,
                "value": to_program_value(result),
                "checkpoint": checkpoint,
            }
            self._unconfirmed.append(reply)
            assert self._channel is not None
            self._channel.send(reply)
