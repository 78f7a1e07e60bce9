"""The format of the stdio proxy's output.

Other programs can write to the same stream. Docker's daemon reports its own errors there, and so may a
process that a login's start-up file has left running. Their text must not pass for the guest's, so the proxy
sends its output in chunks:

    data length (4 bytes, big-endian) | data | a fixed trailer (8 bytes)

Text between two chunks makes an impossible length, and text inside a chunk displaces its trailer.
"""

from __future__ import annotations

MAX_DATA_BYTES = 128 * 1024
_LENGTH_BYTES = 4
_TRAILER = b"\xfe\x9d\xc0hts\xf5\xb7"


class ForeignOutputError(Exception):
    """The stream holds bytes that the proxy did not write."""


def encode(data: bytes) -> bytes:
    """Return `data` as one or more chunks."""
    pieces = (data[start : start + MAX_DATA_BYTES] for start in range(0, len(data), MAX_DATA_BYTES))
    return b"".join(part for it in pieces for part in (len(it).to_bytes(_LENGTH_BYTES, "big"), it, _TRAILER))


def take(buffer: bytearray) -> bytes | None:
    """Remove the first chunk from `buffer` and return its data, or return None if it is incomplete."""
    if len(buffer) < _LENGTH_BYTES:
        return None
    length = int.from_bytes(buffer[:_LENGTH_BYTES], "big")
    if not 0 < length <= MAX_DATA_BYTES:
        raise ForeignOutputError
    end = _LENGTH_BYTES + length
    if len(buffer) < end + len(_TRAILER):
        return None
    if not buffer.startswith(_TRAILER, end):
        raise ForeignOutputError
    data = bytes(memoryview(buffer)[_LENGTH_BYTES:end])
    del buffer[: end + len(_TRAILER)]
    return data
