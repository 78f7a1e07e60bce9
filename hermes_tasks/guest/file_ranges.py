"""Reads and writes parts of a file, which may be sparse."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator


def read_range(fd: int, offset: int, size: int) -> bytes:
    """Read `size` bytes, or fewer if the file ends first."""
    data = os.pread(fd, size, offset) if size else b""
    while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def iter_data_ranges(fd: int, status: os.stat_result) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each part of a file that is not a hole."""
    size, end = status.st_size, 0
    if status.st_blocks * 512 >= size or not hasattr(os, "SEEK_DATA"):
        yield 0, size
        return
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = max(start + 1, os.lseek(fd, start, os.SEEK_HOLE))
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest is a hole
                return
            start, end = end, size
        if start < size:
            yield start, min(end, size)


def write_range(fd: int, offset: int, data: bytes) -> None:
    while (count := os.pwrite(fd, data, offset)) < len(data):
        offset, data = offset + count, data[count:]
