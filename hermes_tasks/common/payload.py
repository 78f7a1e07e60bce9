"""`Payload`: bytes that a call holds while it waits, kept in a temporary file if they are large."""

import codecs
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

INLINE_BYTES = 64 * 1024
CHUNK_BYTES = 64 * 1024
MAX_INLINE_PAYLOADS = 256
"""How many payloads of over `_TINY_BYTES` may be in memory at once. Further ones go to files."""
_TINY_BYTES = 4096
_inline: "weakref.WeakSet[Payload]" = weakref.WeakSet()


class Payload:
    """A sequence of bytes that stays in memory while it is small, and otherwise moves to a file.

    Once it is complete, any thread may read it. The file is anonymous, and is closed when the payload is
    garbage-collected.
    """

    def __init__(self, data: bytes | Iterable[bytes] = b"") -> None:
        self.size = 0
        self._data = b""
        self._file: IO[bytes] | None = None
        for chunk in [data] if isinstance(data, bytes) else data:
            self.append(chunk)

    def append(self, chunk: bytes) -> None:
        """Add a chunk. Only the thread that creates the payload may do so, before it shares the payload."""
        self.size += len(chunk)
        if self._file is None and self._stays_inline():
            self._data += chunk
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(self._data)
            self._data = b""
            _inline.discard(self)
        self._file.write(chunk)
        self._file.flush()

    def _stays_inline(self) -> bool:
        if self.size <= _TINY_BYTES:
            return True
        if len(_inline) < MAX_INLINE_PAYLOADS:
            _inline.add(self)
        return self.size <= INLINE_BYTES and self in _inline

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[type["Payload"], tuple[bytes]]:
        return Payload, (self.read(),)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `start`, or by default everything. Reserve the memory first."""
        size = self.size if size is None else size
        return os.pread(self._file.fileno(), size, start) if self._file else self._data[start : start + size]

    def text(self) -> str:
        """Return everything as text. That can take four times the size, and six times during decoding."""
        return self.read().decode()

    def chunks(self) -> Iterator[bytes]:
        return (self.read(start, CHUNK_BYTES) for start in range(0, self.size, CHUNK_BYTES))

    def text_chunks(self) -> Iterator[str]:
        return codecs.iterdecode(self.chunks(), "utf-8")
