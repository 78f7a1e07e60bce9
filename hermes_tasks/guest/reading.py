"""Reads lines from a file in bounded memory, however long the file or a line is."""

from __future__ import annotations

import io
import os
import stat
from contextlib import contextmanager

from .requests import RequestError
from .text import as_utf8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO, Iterator

BLOCK_BYTES = 1024 * 1024
_BUFFER_BYTES = 64 * 1024


def open_regular(path: str) -> io.BufferedReader:
    """Open a regular file. Refuse anything else, because a pipe or a device might never end."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise RequestError(f"{path} is {'a directory' if stat.S_ISDIR(mode) else 'not a regular file'}.")
    raw = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    return io.BufferedReader(raw, _BUFFER_BYTES)


@contextmanager
def open_text(path: str) -> Iterator[io.BufferedReader]:
    """Open a file as a stream of UTF-8. A binary file reads as empty."""
    with open_regular(path) as file:
        yield as_utf8(file) or io.BufferedReader(io.BytesIO())


def read_line(file: BinaryIO, max_bytes: int) -> bytes:
    """Read the next line, truncated to `max_bytes` plus its newline."""
    return _skip_rest_of_line(file, file.readline(max_bytes))


def _skip_rest_of_line(file: BinaryIO, line: bytes) -> bytes:
    """Skip to the end of a truncated line, and return `line` with the newline that ended it, if any."""
    rest = line
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(BLOCK_BYTES)
    return line if line.endswith(b"\n") or not rest else line + b"\n"


def take_lines(file: BinaryIO, limit: int, line_bytes: int, room: int) -> list[bytes]:
    """Read up to `limit` lines, each truncated to `line_bytes`. Stop once they total `room` bytes."""
    lines = []
    for _ in range(limit):
        line = file.readline(line_bytes)
        if line[-1:] != b"\n":
            line = _skip_rest_of_line(file, line)
        if not line:
            break
        lines.append(line)
        room -= len(line)
        if room <= 0:
            break
    return lines


def skip_lines(file: io.BufferedReader, count: int | None) -> int:
    """Skip `count` lines, or all lines if it is None. Return how many were skipped."""
    skipped = 0
    last = b"\n"
    while count is None or skipped < count:
        block = file.peek()
        if not block:
            return skipped + (last != b"\n")
        newlines = block.count(b"\n")
        if count is not None and skipped + newlines >= count:
            file.read(len(block) - len(block.split(b"\n", count - skipped)[-1]))
            return count
        file.read(len(block))
        skipped += newlines
        last = block[-1:]
    return skipped
