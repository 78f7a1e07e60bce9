"""Makes the worker itself the other end of a request's byte channels, in place of a client."""

from collections.abc import Callable

from hermes_tasks.environments.guest_connection import Channel, GuestMessage
from hermes_tasks.environments.inbox import MAX_UNREAD_PACKET_BYTES
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.protocol.channels import MAX_CHANNELS, ByteChannel, ChannelError, collect, deliver

_WINDOW_BYTES = MAX_UNREAD_PACKET_BYTES // (MAX_CHANNELS + 2)
"""Small enough that the inbox never drops a packet, since no heartbeat would reveal the loss."""


class ChannelEndpoint:
    """A request's `listener` that holds the ends of its byte channels.

    `step` reads and writes the channels on the request's thread, and returns whether it moved anything. It is
    called after each message from the guest and each `Channel.wake`, until it returns False. The channels
    survive a cut stream, but not the worker, so an operation that uses this is not recoverable.
    """

    def __init__(self, step: Callable[[list[ByteChannel]], bool], channels: int = 1) -> None:
        self._step = step
        self._channels = [ByteChannel(_WINDOW_BYTES) for _ in range(channels)]

    def __call__(self, message: GuestMessage, channel: Channel) -> None:
        kind, payload = message.get("kind"), message.get("data")
        if kind == "packets" and isinstance(payload, bytes | bytearray):
            try:
                deliver(self._channels, payload)
            except ChannelError as error:
                raise ProtocolError from error
        elif kind != "wake":
            return
        has_moved = True
        while has_moved:
            has_moved = self._step(self._channels)
            for due in collect(self._channels):
                channel.send_packets(due)
