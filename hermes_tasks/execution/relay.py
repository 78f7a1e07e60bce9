"""Relays a request's byte channels between the guest and the client.

The channels' state is at their two ends. The relay only checks packets and passes them on, and may drop any.
Another worker's relay can therefore take its place at any point.
"""

import threading
from collections import deque
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.guest_connection import Channel, GuestMessage, Listener
from hermes_tasks.environments.replies import ProtocolError, ReplyT
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import frames
from hermes_tasks.protocol.channels import INITIAL_WINDOW_BYTES, WINDOW_BYTES, ChannelError, parse_packets
from hermes_tasks.store.mailbox import Address, Envelope, Heartbeat, Kind
from hermes_tasks.tools.context import ToolContext

MAX_SILENT_HEARTBEATS = 15
DISCONNECTED_WEIGHT = 4
"""How many silent heartbeats one counts as, if the client does not even subscribe."""
MESSAGE_OVERHEAD_BYTES = 512
"""Counted for each message, so that their number is bounded too."""
_CUT_OFF_MESSAGE = "The call was cut off, because its client or the broker went away."


def relay(
    call: RunningCall,
    context: ToolContext,
    name: str,
    arguments: dict[str, Any],
    reply: type[ReplyT],
    *,
    channels: int = 1,
    until: CancelScope | None = None,
    stall_timeout: float | None = None,
    listener: Listener | None = None,
) -> ReplyT:
    """Send a request as `context.request` does, and relay its byte channels until the guest replies.

    There is no time limit but `until`. The request fails if the client goes away, or if no byte moves for
    `stall_timeout` seconds. `listener` gets the guest's other messages.
    """
    with (
        (until or context.cancel_scope).child() as scope,
        closing(_Relay(call, scope, channels, stall_timeout, listener)) as running,
    ):
        try:
            return context.request(name, arguments, reply, until=scope, listener=running.on_guest_message)
        except CallFailedError as error:
            if error.code == "cancelled" and running.failure:
                raise running.failure from None
            raise


def peek_input(call: RunningCall, context: ToolContext, size: int) -> bytes:
    """Return up to `size` of the bytes that the client has written to channel 0, before any are relayed.

    They are not acknowledged, so a later `relay` still delivers them.
    """
    with context.cancel_scope.child() as scope, closing(_Peek(call, scope)) as peek:
        return peek.read(size)


class _ClientWatch:
    """Holds a link to a call's client, and cancels a scope when that client has gone."""

    def __init__(self, call: RunningCall, cancel_scope: CancelScope) -> None:
        self.failure: CallFailedError | None = None
        """Why this object cancelled the scope."""
        try:
            self._client = Address.decode(call.parse_arguments()["mailbox"])
        except (KeyError, TypeError, ValueError):  # such as a transfer that was queued before an upgrade
            raise CallFailedError("tool_failed", _CUT_OFF_MESSAGE, started=False) from None
        self._cancel_scope = cancel_scope
        # Time is counted in heartbeats, so that a worker that was paused does not blame its client.
        self._silent_heartbeats = 0.0
        self._is_broker_down = False
        self._link = call.dependencies.links.create(self)

    def on_envelope(self, envelope: Envelope) -> None:
        self._silent_heartbeats = 0
        self._client = envelope.sender

    def on_heartbeat_due(self) -> Heartbeat | None:
        raise NotImplementedError

    def close(self) -> None:
        self._link.close()

    def _on_heartbeat_sent(self, has_subscriber: bool | None) -> None:
        self._is_broker_down = has_subscriber is None
        if self._is_broker_down:
            share_of_timeout = TIMINGS.channel_heartbeat_interval / TIMINGS.outage_timeout
            self._silent_heartbeats += MAX_SILENT_HEARTBEATS * share_of_timeout
        else:
            self._silent_heartbeats += 1 if has_subscriber else DISCONNECTED_WEIGHT
        if self._silent_heartbeats > MAX_SILENT_HEARTBEATS:
            self._fail(CallFailedError("tool_failed", _CUT_OFF_MESSAGE))

    def _fail(self, failure: CallFailedError) -> None:
        if not self._cancel_scope.reason:
            self.failure = failure
            self._cancel_scope.cancel("requested")


class _Relay(_ClientWatch):
    """Passes packets both ways on the request's thread, since a write to either side can block."""

    def __init__(
        self,
        call: RunningCall,
        cancel_scope: CancelScope,
        channel_count: int,
        stall_timeout: float | None,
        listener: Listener | None,
    ) -> None:
        super().__init__(call, cancel_scope)
        self._channel_count = channel_count
        self._stall_timeout = stall_timeout
        self._listener = listener
        self._guest: Channel | None = None
        self._lock = threading.Lock()
        self._for_guest: deque[memoryview] = deque()
        self._for_guest_bytes = 0
        # The client echoes the total that it has seen. The rest may be waiting in Redis.
        self._published_bytes = self._echoed_bytes = 0
        self._limits: dict[int, int] = {}
        """For each channel, the offset up to which the client lets the guest send."""
        self._positions: dict[int, int] = {}
        """For each channel, a sum of the client's offsets that grows whenever bytes move."""
        self._stalled_heartbeats = 0

    def on_guest_message(self, message: GuestMessage, channel: Channel) -> None:
        is_first, self._guest = self._guest is None, channel
        if is_first:
            self._link.start()
        kind, payload = message.get("kind"), message.get("data")
        if kind == "packets" and isinstance(payload, bytes | bytearray):
            self._check(payload)
            self._publish(payload)
            frames.recycle(payload)
        elif kind != "wake" and self._listener is not None:
            self._listener(message, channel)
        while self._for_guest:
            waiting = self._for_guest.popleft()
            channel.send_packets(waiting)
            with self._lock:
                self._for_guest_bytes -= len(waiting) + MESSAGE_OVERHEAD_BYTES

    def on_envelope(self, envelope: Envelope) -> None:
        try:
            packets = parse_packets(envelope.payload, self._channel_count)
        except ChannelError as error:
            self._fail(CallFailedError("tool_failed", f"The client was refused: {error}."))
            return
        super().on_envelope(envelope)
        with self._lock:
            self._echoed_bytes = max(self._echoed_bytes, envelope.number)
            for packet in packets:
                self._limits[packet.number] = max(self._limits.get(packet.number, 0), packet.limit)
                position = packet.offset + len(packet.data) + packet.received + packet.limit
                if position > self._positions.get(packet.number, 0):
                    self._positions[packet.number], self._stalled_heartbeats = position, 0
            if not packets or self._is_too_much(self._for_guest_bytes, WINDOW_BYTES):
                return
            self._for_guest_bytes += len(envelope.payload) + MESSAGE_OVERHEAD_BYTES
        self._for_guest.append(envelope.payload)
        if self._guest is not None:
            self._guest.wake()

    def on_heartbeat_due(self) -> Heartbeat | None:
        self._stalled_heartbeats += 1
        timeout = self._stall_timeout
        if (
            timeout is not None
            and (self._stalled_heartbeats - 1) * TIMINGS.channel_heartbeat_interval > timeout
        ):
            message = f"The transfer stood still for {timeout:g} s, the profile's terminal.timeout."
            self._fail(CallFailedError("timeout", message, reason="time_limit", started=True))
        return Heartbeat(self._client, self._published_bytes, on_sent=self._on_heartbeat_sent)

    def close(self) -> None:
        super().close()
        self._for_guest.clear()

    def _is_too_much(self, backlog: int, window: int) -> bool:
        """Return whether more is waiting than a sender that keeps to its windows would have sent."""
        return backlog > (self._channel_count + 1) * window

    def _check(self, payload: bytes | bytearray) -> None:
        try:
            packets = parse_packets(payload, self._channel_count)
        except ChannelError as error:
            raise ProtocolError from error
        for packet in packets:
            # After a takeover, the limit is not known until the client has answered.
            if (
                packet.number in self._limits
                and packet.offset + len(packet.data) > self._limits[packet.number]
            ):
                raise ProtocolError

    def _publish(self, payload: bytes | bytearray) -> None:
        """Send a payload to the client, unless too much that it has not read may be waiting in Redis."""
        client = self._client
        window = WINDOW_BYTES if client.is_dedicated else INITIAL_WINDOW_BYTES
        if self._is_too_much(self._published_bytes - self._echoed_bytes, window) or self._is_broker_down:
            return
        total = self._published_bytes + len(payload) + MESSAGE_OVERHEAD_BYTES
        # After a failure, only heartbeats are tried. Each attempt can take long, and would delay a cancel.
        self._is_broker_down = self._link.send(client, Kind.PACKETS, total, payload) is None
        self._published_bytes = total


class _Peek(_ClientWatch):
    """Asks the client for copies of its input, one piece at a time. Each heartbeat repeats the question."""

    def __init__(self, call: RunningCall, cancel_scope: CancelScope) -> None:
        super().__init__(call, cancel_scope)
        self._data = bytearray()
        self._answers: SimpleQueue[Envelope | None] = SimpleQueue()

    def read(self, size: int) -> bytes:
        self._link.start()
        with self._cancel_scope.on_cancel(lambda _: self._answers.put(None)):
            while len(self._data) < size:
                self._link.send(self._client, Kind.PEEK, len(self._data))
                if not (piece := self._wait_for_answer()):
                    break
                self._data += piece
        return bytes(self._data[:size])

    def on_envelope(self, envelope: Envelope) -> None:
        super().on_envelope(envelope)
        self._answers.put(envelope)

    def on_heartbeat_due(self) -> Heartbeat | None:
        return Heartbeat(self._client, len(self._data), kind=Kind.PEEK, on_sent=self._on_heartbeat_sent)

    def _wait_for_answer(self) -> memoryview:
        while True:
            if self.failure is not None:
                raise CallFailedError("tool_failed", _CUT_OFF_MESSAGE, started=False)
            self._cancel_scope.raise_if_cancelled()
            with suppress(Empty):
                answer = self._answers.get(timeout=self._cancel_scope.remaining())
                if answer is not None and answer.number == len(self._data):
                    return answer.payload
