"""The guest's ends of byte channels, and the pumps between them and file descriptors."""

from __future__ import annotations

import os
import socket
import stat
from contextlib import suppress

from ..protocol.channels import PACKET_BYTES, WINDOW_BYTES, ByteChannel, ChannelError, collect, deliver
from .loop import READ, WRITE, EventLoop
from .requests import Request, RequestError, encode_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Callback = Callable[[], object]

MAX_DRAIN_BYTES = 4 * 1024 * 1024
"""More than a pipe or a socket can hold. It ends the last read of a descriptor whose writer never pauses."""


def _do_nothing() -> None:
    pass


class GuestChannel(ByteChannel):
    """A byte channel on the event loop. Connect it to descriptors, or use it from `on_change`."""

    def __init__(self, loop: EventLoop, flush_soon: Callback, window: int) -> None:
        super().__init__(window)
        self.on_change: Callback = _do_nothing
        """Called when data, a half-close or room may have arrived, and after each read of the source."""
        self._loop = loop
        self._flush_soon = flush_soon
        self._source: int | None = None
        self._sink: int | None = None
        self._on_source_end: Callback = _do_nothing
        self._on_sink_end: Callback = _do_nothing
        self._unwritten = memoryview(b"")
        self._discards_input = False

    def write(self, data: bytes) -> None:
        super().write(data)
        self._flush_soon()

    def write_eof(self) -> None:
        super().write_eof()
        self._flush_soon()

    def read(self, limit: int = PACKET_BYTES) -> bytes:
        self._flush_soon()
        return super().read(limit)

    def read_from(self, fd: int, on_end: Callback | None = None) -> None:
        """Send what `fd` yields, as fast as the peer reads. At its end, half-close and close `fd`."""
        os.set_blocking(fd, False)
        self._source, self._on_source_end = fd, on_end or _do_nothing
        self._watch_source()

    def write_to(self, fd: int, on_end: Callback | None = None) -> None:
        """Write what the peer sends to `fd`, and close `fd` at the peer's half-close.

        If the descriptor's reader goes away first, the rest is discarded.
        """
        os.set_blocking(fd, False)
        self._sink, self._on_sink_end = fd, on_end or _do_nothing
        self._write_sink()

    def drain(self) -> None:
        """Queue what the source holds now, even beyond the window."""
        self._on_source_end = _do_nothing
        left = MAX_DRAIN_BYTES
        while left > 0 and (count := self._read_source(PACKET_BYTES)):
            left -= count

    def close(self) -> None:
        """Close both descriptors, without calling their `on_end`. Further input is discarded."""
        self.on_change = self._on_source_end = self._on_sink_end = _do_nothing
        self.close_source()
        self._close_sink()

    def close_source(self) -> None:
        fd, self._source = self._source, None
        if fd is not None:
            self._loop.watch(fd, READ, None)
            os.close(fd)

    def resume(self) -> None:
        """Continue the pumps after packets have arrived."""
        self._watch_source()
        self._write_sink()
        self.on_change()

    def _watch_source(self) -> None:
        if self._source is not None:
            self._loop.watch(self._source, READ, self._on_readable if self.room else None)

    def _on_readable(self) -> None:
        if self.room:
            self._read_source(min(self.room, PACKET_BYTES))
        self._watch_source()
        self.on_change()

    def _read_source(self, limit: int) -> int:
        if self._source is None:
            return 0
        try:
            data = os.read(self._source, limit)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal or a reset socket signals its end with an error
            data = b""
        if data:
            self.write(data)
        else:
            self.close_source()
            self.write_eof()
            self._on_source_end()
        return len(data)

    def _write_sink(self) -> None:
        while self._discards_input and self.readable:
            self.read()
        if self._sink is None:
            return
        try:
            while self._unwritten or self.readable:
                self._flush_soon()
                self._unwritten = self._unwritten or memoryview(self.read_piece())
                self._unwritten = self._unwritten[os.write(self._sink, self._unwritten) :]
        except BlockingIOError:
            self._loop.watch(self._sink, WRITE, self._write_sink)
        except OSError:
            self._close_sink()
        else:
            self._loop.watch(self._sink, WRITE, None)
            if self.at_eof:
                self._close_sink()

    def _close_sink(self) -> None:
        fd, self._sink, self._unwritten = self._sink, None, memoryview(b"")
        self._discards_input = True
        self._write_sink()
        if fd is None:
            return
        self._loop.watch(fd, WRITE, None)
        if stat.S_ISSOCK(os.fstat(fd).st_mode):  # a duplicate for the other direction may keep it open
            with socket.socket(fileno=fd) as stream, suppress(OSError):
                stream.shutdown(socket.SHUT_WR)
        else:
            os.close(fd)
        self._on_sink_end()


class ChannelGroup:
    """The byte channels that share a channel of the stream. They send once per turn of the loop."""

    def __init__(
        self, loop: EventLoop, count: int, send_packets: Callable[[bytes], object], window: int = WINDOW_BYTES
    ) -> None:
        self._loop = loop
        self._send_packets = send_packets
        self._is_flush_due = False
        self.channels = [GuestChannel(loop, self._flush_soon, window) for _ in range(count)]
        for channel in self.channels:
            channel.announce()  # the first packet tells the peer that this end is open
        self._flush_soon()

    @property
    def is_acknowledged(self) -> bool:
        return not any(channel.unacknowledged for channel in self.channels)

    def receive(self, payload: bytes) -> None:
        deliver(self.channels, payload)
        for channel in self.channels:
            channel.resume()
        self._flush_soon()

    def probe(self) -> None:
        for channel in self.channels:
            channel.announce(probe=True)
        self._flush_soon()

    def flush(self) -> None:
        self._is_flush_due = False
        for payload in collect(self.channels):
            self._send_packets(payload)

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_later(0, self.flush)


class RequestChannels(ChannelGroup):
    """The byte channels of a request. They hold its final message until the peer has every byte."""

    def __init__(self, loop: EventLoop, request: Request, count: int, window: int) -> None:
        super().__init__(loop, count, request.send_packets, window)
        self._request = request
        self._final: dict[str, Any] | None = None
        self._is_cancelled = request.is_cancelled

    def receive(self, payload: bytes) -> None:
        try:
            super().receive(payload)
        except ChannelError as error:
            self._abort(RequestError(f"The environment refused the other end of a channel: {error}."))
        except Exception as error:  # from a handler's callback, which must not end the guest
            self._abort(error)
        self._release()

    def finish(self, message: dict[str, Any]) -> None:
        """Close the descriptors, and send the final message once it cannot overtake any bytes."""
        if self._final is None:
            self._final = message
            for channel in self.channels:
                channel.drain()
                channel.close()
            self._release()

    def cancel(self) -> None:
        """Stop waiting for acknowledgements, since the reader may be stalled or gone."""
        self._is_cancelled = True
        self._release()

    def _abort(self, error: Exception) -> None:
        self.finish(encode_error(error))
        self._request.cancel()

    def _release(self) -> None:
        if self._final is None or not (self.is_acknowledged or self._is_cancelled):
            return
        self.flush()
        is_cut_short = self._final["kind"] == "done" and not self.is_acknowledged
        self._request.send_final({"kind": "stopped"} if is_cut_short else self._final)
        for channel in self.channels:
            channel.discard_output()


def open_channels(
    loop: EventLoop, request: Request, count: int = 1, window: int = WINDOW_BYTES
) -> list[GuestChannel]:
    """Open the byte channels of a request. The other end must use the same `count`."""
    group = request.channels = RequestChannels(loop, request, count, window)
    request.on_attach.append(lambda _: group.probe())
    return group.channels
