"""Keeps a long sequence of rows in a file, so that it takes no memory."""

import marshal
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

Row = tuple[Any, ...]
"""A plain tuple of bytes and numbers."""
_SIZE = struct.Struct(">I")
_BLOCK_BYTES = 128 * 1024
_ROW_OVERHEAD_BYTES = 100
_MARSHAL_VERSION = 2
"""Later versions depend on reference counts, so equal rows would have different checksums."""


class SpoolWriter:
    """Appends rows to `file`, in blocks."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = self.checksum = 0
        """The number of rows, and the CRC-32 of all that has been written."""
        self._file = file
        self._rows: list[Row] = []
        self._size = 0

    def add(self, row: Row, size: int) -> None:
        """Append a row whose fields of varying length have about `size` bytes."""
        self._rows.append(row)
        self.count += 1
        self._size += size + _ROW_OVERHEAD_BYTES
        if self._size > _BLOCK_BYTES:
            self._write_block()

    def finish(self) -> None:
        if self._rows:
            self._write_block()
        self._write_block()  # an empty block marks the end
        self._file.flush()

    def _write_block(self) -> None:
        block = marshal.dumps(self._rows, _MARSHAL_VERSION)
        block = _SIZE.pack(len(block)) + block
        self._rows, self._size, self.checksum = [], 0, zlib.crc32(block, self.checksum)
        self._file.write(block)


def read_blocks(file: IO[bytes]) -> Iterator[list[Row]]:
    """Yield a spool's blocks from its start. Several readers can use one file at once."""
    offset = 0
    while True:
        (size,) = _SIZE.unpack(os.pread(file.fileno(), _SIZE.size, offset))
        if not (rows := marshal.loads(os.pread(file.fileno(), size, offset + _SIZE.size))):
            return
        yield rows
        offset += _SIZE.size + size


def read_rows(file: IO[bytes]) -> Iterator[Row]:
    for rows in read_blocks(file):
        yield from rows
