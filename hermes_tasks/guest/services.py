"""Byte channels that the guest opens, to services that its worker has registered."""

from __future__ import annotations

import itertools
import os

from ..protocol import frames
from ..protocol.channels import ChannelError
from .channels import ChannelGroup
from .loop import EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class ServiceChannels:
    """The channels that the guest has opened on one connection. They end with that connection."""

    def __init__(
        self,
        loop: EventLoop,
        send: Callable[[int, dict[str, Any]], None],
        send_packets: Callable[[int, bytes], None],
    ) -> None:
        self._loop = loop
        self._send = send
        self._send_packets = send_packets
        self._groups: dict[int, ChannelGroup] = {}
        self._count = itertools.count()

    def connect(self, service: str, fd: int) -> None:
        """Connect the socket `fd` to a service, and take it over. It is closed if the worker refuses."""
        try:
            sink = os.dup(fd)
        except OSError:
            os.close(fd)
            return
        number = frames.FIRST_GUEST_CHANNEL + next(self._count) % frames.FIRST_GUEST_CHANNEL
        self._send(number, {"kind": "open", "service": service})
        group = self._groups[number] = ChannelGroup(self._loop, 1, lambda it: self._send_packets(number, it))
        group.channels[0].read_from(fd)
        group.channels[0].write_to(sink)

    def receive(self, number: int, payload: bytes) -> None:
        if number in self._groups:
            try:
                self._groups[number].receive(payload)
            except ChannelError as error:
                raise frames.FrameError(str(error)) from None

    def end(self, number: int) -> None:
        """Handle the worker's `close`. After a half-close, the bytes before it are still written."""
        group = self._groups.pop(number, None)
        if group is None:
            return
        (channel,) = group.channels
        if channel.has_peer_closed:
            channel.close_source()
        else:
            channel.close()
        channel.discard_output()

    def close(self) -> None:
        for number in list(self._groups):
            self.end(number)
