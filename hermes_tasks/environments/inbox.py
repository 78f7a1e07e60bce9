"""Buffers and parses the messages that a guest sends on one channel.

A message is one line of JSON, optionally followed by a raw body. The guest is not trusted, so there are
limits on the size of the buffer and on the memory that parsing can take.
"""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from tempfile import SpooledTemporaryFile
from typing import Any

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.protocol.channels import WINDOW_BYTES

GuestMessage = dict[str, Any]
MAX_UNREAD_BYTES = 128 * 1024 * 1024
MAX_UNREAD_PACKET_BYTES = 3 * WINDOW_BYTES
"""Further packets are dropped. Their byte channel sends them again."""
MAX_VALUES = 200_000
"""In one message. However short its JSON, a parsed value can take `_BYTES_PER_VALUE` of memory."""
_BYTES_PER_VALUE = 100
_MAX_IN_MEMORY_BYTES = 128 * 1024
_OVERHEAD_BYTES = 2000  # counted for each message, so that their number is bounded too
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


class Inbox:
    """A channel's unread messages. The reader thread adds frames, and the request's thread takes messages.

    The reader thread serves every channel and must never wait for room, so large or many messages are spooled
    to a temporary file.
    """

    def __init__(self) -> None:
        self.ready: SimpleQueue[bytes | range | GuestMessage | None] = SimpleQueue()
        """Complete messages: as bytes, as a range of the spool, or parsed. None only wakes the thread."""
        self._spool: SpooledTemporaryFile[bytes] | None = None
        self._start = self._end = 0
        """The range in the spool of the message that is still arriving."""
        self._unread_bytes = self._unread_packet_bytes = 0
        self._is_closed = False
        self._lock = threading.Lock()

    def add(self, piece: bytes, *, is_last: bool) -> None:
        """Append one frame. Raise `ProtocolError` if the guest has sent too much that is still unread."""
        with self._lock:
            if self._is_closed:
                return
            self._unread_bytes += len(piece) + (_OVERHEAD_BYTES if is_last else 0)
            if self._unread_bytes > MAX_UNREAD_BYTES:
                raise ProtocolError
            if is_last and self._start == self._end and self._unread_bytes <= _MAX_IN_MEMORY_BYTES:
                self.ready.put(piece)
                return
            self._spool = self._spool or SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
            self._spool.seek(self._end)
            self._end += self._spool.write(piece)
            if is_last:
                self.ready.put(range(self._start, self._end))
                self._start = self._end

    def add_packets(self, payload: bytes) -> None:
        """Append a frame of packets, as the message `packets`, unless too many are unread."""
        with self._lock:
            if not self._is_closed and self._unread_packet_bytes < MAX_UNREAD_PACKET_BYTES:
                self._unread_packet_bytes += len(payload) + _OVERHEAD_BYTES
                self.ready.put({"kind": "packets", "data": payload})

    @contextmanager
    def read_message(self, entry: bytes | range | GuestMessage, root_session: str) -> Iterator[GuestMessage]:
        """Yield an entry of `ready` as a message, whose `body`, if it has one, is a `Payload`.

        The message's memory is reserved from the worker's budget until the block ends.
        """
        if isinstance(entry, dict):
            if entry["kind"] == "packets":
                with self._lock:
                    self._unread_packet_bytes -= len(entry["data"]) + _OVERHEAD_BYTES
            yield entry
            return
        text, body = self._take(entry)
        # The wait for memory cannot be cancelled, because the reply to a cancel must be read too.
        with reserve(_estimate_parse_memory(text), CancelScope.shielded(root_session)):
            message = parse_message(text.read())
            message.pop("body", None)
            yield message if body is None else message | {"body": body}

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._drop_spool()

    def _take(self, entry: bytes | range) -> tuple[Payload, Payload | None]:
        """Remove an entry from the inbox, and return its line of JSON and its body."""
        chunks = iter([entry]) if isinstance(entry, bytes) else self._read_spool(entry)
        rest: list[bytes] = []

        def first_line() -> Iterator[bytes]:
            for chunk in chunks:
                line, found, after = chunk.partition(b"\n")
                yield line
                if found:
                    rest.append(after)
                    return

        text = Payload(first_line())
        body = Payload(it for part in (rest, chunks) for it in part) if rest else None
        with self._lock:
            self._unread_bytes -= len(entry) + _OVERHEAD_BYTES
            if isinstance(entry, range) and entry.stop == self._end:
                self._drop_spool()
        return text, body

    def _read_spool(self, span: range) -> Iterator[bytes]:
        for start in span[::CHUNK_BYTES]:
            with self._lock:
                assert self._spool is not None
                self._spool.seek(start)
                chunk = self._spool.read(min(CHUNK_BYTES, span.stop - start))
            yield chunk

    def _drop_spool(self) -> None:
        if self._spool is not None:
            self._spool.close()
        self._spool, self._start, self._end = None, 0, 0


def parse_message(text: bytes, max_values: int = MAX_VALUES) -> GuestMessage:
    """Parse a JSON object. Raise `ProtocolError` if it is invalid or has more than `max_values` values."""
    if len(text) > max_values and _count_separators(text) > max_values:  # recount without the strings
        outside, strings = _STRING.subn(b"", text, count=max_values)
        if strings == max_values or _count_separators(outside) > max_values:
            raise ProtocolError
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProtocolError from error
    if not isinstance(message, dict):
        raise ProtocolError
    return message


def _estimate_parse_memory(text: Payload) -> int:
    """Estimate the memory for the raw bytes, the decoded text and the parsed values together.

    A single character outside ASCII can make Python store a whole string at four bytes per character.
    """
    if text.size < 4096:
        return 0
    values, width = 0, 1
    for chunk in text.chunks():
        values += _count_separators(chunk)
        if not chunk.isascii() or b"\\u" in chunk:
            width = 4
    return text.size * (1 + 2 * width) + min(values, MAX_VALUES) * _BYTES_PER_VALUE


def _count_separators(text: bytes) -> int:
    """Count JSON's opening brackets and separators, which is an upper bound on the number of values."""
    return len(text) - len(text.translate(None, b"[{,:"))
