"""The wire format between a worker and a guest.

A frame is a 9-byte header (payload length, channel, whether more follows) and a payload. A message is one
JSON object on one line, sent as one or more frames on its channel. Raw bytes may follow it after a line
break, and are then its `body`. Frames of different channels may interleave.
"""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

PROTOCOL = 2
CONTROL_CHANNEL = 0
HEADER = struct.Struct(">IIB")
MAX_FRAME_BYTES = 64 * 1024
MAX_MESSAGE_BYTES = 96 * 1024 * 1024
MAX_CALL_BYTES = 17 * 1024 * 1024
"""Of a program's call. The worker applies the exact limit on arguments, which is lower."""
MAX_UNANSWERED_BYTES = 18 * 1024 * 1024
"""Of all the calls of one program that the worker has. The guest holds back the rest."""


class FrameError(Exception):
    """The peer broke the format, so nothing more that it sends can be trusted."""


def encode(channel: int, message: dict[str, Any]) -> Iterator[bytes]:
    fields = {name: value for name, value in message.items() if name != "body"}
    # Passing surrogates keeps the names and variables of a system that is not all UTF-8.
    parts = [json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")]
    if "body" in message:
        parts += [b"\n", message["body"]]
    size = sum(map(len, parts))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return split(channel, parts)


def split(channel: int, parts: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the frames of one message, which is given in parts of any size."""
    piece = b""
    for part in parts:
        taken = 0
        while taken < len(part):
            if len(piece) == MAX_FRAME_BYTES:
                yield HEADER.pack(MAX_FRAME_BYTES, channel, True) + piece
                piece = b""
            room = MAX_FRAME_BYTES - len(piece)
            piece += part[taken : taken + room]
            taken += room
    yield HEADER.pack(len(piece), channel, False) + piece


def parse(payload: bytes) -> dict[str, Any]:
    text, has_body, body = payload.partition(b"\n")
    try:
        message = json.loads(text.decode("utf-8", "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise FrameError("a message is not JSON") from error
    if not isinstance(message, dict):
        raise FrameError("a message is not an object")
    return {**message, "body": body} if has_body else message


class FrameReader:
    """Turns received bytes into frames: each is its channel, its payload and whether more follows."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes, bool]]:
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            length, channel, more = HEADER.unpack_from(self._buffer)
            # Only a last frame may be short, so the count of held pieces is bounded with their bytes.
            if length > MAX_FRAME_BYTES or more > 1 or (more and length < MAX_FRAME_BYTES):
                raise FrameError("a frame has an impossible header")
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            piece = bytes(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            yield channel, piece, bool(more)


class MessageDecoder:
    """Turns received bytes into whole payloads, and holds at most `limit` bytes of unfinished ones."""

    def __init__(self, limit: int = 2 * MAX_MESSAGE_BYTES) -> None:
        self.limit = limit
        self._reader = FrameReader()
        self._unfinished: dict[int, list[bytes]] = {}
        self._buffered_bytes = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        payloads = []
        for channel, piece, more in self._reader.feed(data):
            if self._buffered_bytes + len(piece) > self.limit:
                raise FrameError("a message is too large")
            if more:
                self._unfinished.setdefault(channel, []).append(piece)
                self._buffered_bytes += len(piece)
            else:
                earlier = self._unfinished.pop(channel, [])
                self._buffered_bytes -= len(earlier) * MAX_FRAME_BYTES
                payloads.append((channel, b"".join([*earlier, piece])))
        return payloads
