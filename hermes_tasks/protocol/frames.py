"""Encodes messages as frames, and decodes them again. The package's docstring describes the format."""

from __future__ import annotations

import json
import struct
from collections import deque
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, Iterator

PROTOCOL = 2
CONTROL_CHANNEL = 0
FIRST_GUEST_CHANNEL = 2**31
"""The guest opens the channels from this number up, and the worker those below it."""
HEADER = struct.Struct(">IIB")
LAST, MORE, PACKETS = 0, 1, 2
"""The kinds of frame: the end of a message, an earlier part of one, and packets of byte channels."""
MAX_FRAME_BYTES = 64 * 1024
MAX_PACKETS_FRAME_BYTES = 513 * 1024
"""It has room for `channels.PACKET_BYTES` of data and the packets' headers."""
MAX_MESSAGE_BYTES = 96 * 1024 * 1024
MAX_CALL_BYTES = 17 * 1024 * 1024
"""The largest tool call that a program can send. The worker applies the exact limit, which is lower."""
MAX_UNANSWERED_BYTES = 18 * 1024 * 1024
"""The total size of one program's calls that the worker has not answered. The guest queues further calls."""
_spare_buffers: deque[bytearray] = deque(maxlen=8)


class FrameError(Exception):
    """The peer violated the format, so the rest of its stream cannot be trusted."""


def encode(channel: int, message: dict[str, Any]) -> Iterator[bytes]:
    """Return the frames of a message. Its `body`, if it has one, is sent as raw bytes after the JSON."""
    fields = {name: value for name, value in message.items() if name != "body"}
    # "surrogatepass" preserves file names and variables that are not valid UTF-8.
    parts = [json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")]
    if "body" in message:
        parts += [b"\n", message["body"]]
    size = sum(map(len, parts))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return split(channel, parts)


def split(channel: int, parts: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the frames of one message whose payload is given in parts of any size."""
    piece = b""
    for part in parts:
        taken = 0
        while taken < len(part):
            if len(piece) == MAX_FRAME_BYTES:
                yield HEADER.pack(MAX_FRAME_BYTES, channel, MORE) + piece
                piece = b""
            room = MAX_FRAME_BYTES - len(piece)
            piece += part[taken : taken + room]
            taken += room
    yield HEADER.pack(len(piece), channel, LAST) + piece


def encode_packets(channel: int, payload: bytes) -> bytes:
    """Return the frame for a payload of byte channels."""
    return HEADER.pack(len(payload), channel, PACKETS) + payload


def parse(payload: bytes) -> dict[str, Any]:
    """Decode a message's complete payload. Raw bytes after the JSON become its `body`."""
    text, has_body, body = payload.partition(b"\n")
    try:
        message = json.loads(text.decode("utf-8", "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise FrameError("a message is not JSON") from error
    if not isinstance(message, dict):
        raise FrameError("a message is not an object")
    return {**message, "body": body} if has_body else message


def recycle(payload: object) -> None:
    """Let any `FrameReader` overwrite a payload of packets that nothing refers to any more.

    A worker maps each large buffer afresh, and the page faults would cost as much as relaying its bytes.
    """
    if isinstance(payload, bytearray) and len(payload) > MAX_FRAME_BYTES:
        _spare_buffers.append(payload)


def _take_buffer(length: int) -> bytearray:
    with suppress(IndexError):
        if length > MAX_FRAME_BYTES and len(spare := _spare_buffers.pop()) == length:
            return spare
    return bytearray(length)


class FrameReader:
    """Splits received bytes into frames. Each is a channel, a payload and a kind."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._packets: tuple[int, Any] | None = None
        """The channel and the payload of an unfinished frame of packets."""
        self.unfilled = memoryview(bytearray())
        """The missing part of that payload. To save a copy, read into this and call `advance`."""

    def advance(self, count: int) -> Iterator[tuple[int, bytes, int]]:
        """Note that `count` bytes were put in `unfilled`, and yield their frame if it is complete."""
        self.unfilled = self.unfilled[count:]
        if self._packets is not None and not self.unfilled:
            (channel, payload), self._packets, self.unfilled = self._packets, None, memoryview(bytearray())
            yield channel, payload, PACKETS

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, bytes, int]]:
        """Yield the frames that `data` completes. A payload of packets may be a `bytearray`."""
        if self.unfilled:
            count = min(len(data), len(self.unfilled))
            self.unfilled[:count], data = memoryview(data)[:count], memoryview(data)[count:]
            yield from self.advance(count)
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            length, channel, kind = HEADER.unpack_from(self._buffer)
            # Only a message's last frame may be short, so a limit on buffered bytes also limits the number of
            # pieces.
            longest = MAX_PACKETS_FRAME_BYTES if kind == PACKETS else MAX_FRAME_BYTES
            if length > longest or kind > PACKETS or (kind == MORE and length < longest):
                raise FrameError("a frame has an impossible header")
            end = HEADER.size + length
            if len(self._buffer) < end:
                if kind == PACKETS:
                    start, self._buffer = memoryview(self._buffer)[HEADER.size :], bytearray()
                    self._packets = (channel, _take_buffer(length))
                    self.unfilled = memoryview(self._packets[1])
                    self.unfilled[: len(start)] = start
                    self.unfilled = self.unfilled[len(start) :]
                return
            with memoryview(self._buffer) as view:
                piece = bytes(view[HEADER.size : end])
            del self._buffer[:end]
            yield channel, piece, kind


class MessageDecoder:
    """Joins received frames into complete payloads, buffering at most `limit` bytes of unfinished ones."""

    def __init__(self, limit: int = 2 * MAX_MESSAGE_BYTES) -> None:
        self.limit = limit
        self.on_packets: Callable[[int, bytes], object] | None = None
        """Receives the channel and the payload of each frame of packets. Without it, they are an error."""
        self._reader = FrameReader()
        self._unfinished: dict[int, list[bytes]] = {}
        self._buffered_bytes = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        payloads = []
        for channel, piece, kind in self._reader.feed(data):
            if kind == PACKETS:
                if self.on_packets is None:
                    raise FrameError("no byte channel is open")
                self.on_packets(channel, piece)
            elif self._buffered_bytes + len(piece) > self.limit:
                raise FrameError("a message is too large")
            elif kind == MORE:
                self._unfinished.setdefault(channel, []).append(piece)
                self._buffered_bytes += len(piece)
            else:
                earlier = self._unfinished.pop(channel, [])
                self._buffered_bytes -= len(earlier) * MAX_FRAME_BYTES
                payloads.append((channel, b"".join([*earlier, piece])))
        return payloads
