"""Writes archives, in the format of `archive.py`."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import closing

from .archive import (
    CHUNK_BYTES,
    CONTENT,
    END,
    FILE,
    FOLDER,
    HEADER,
    LINK,
    PIECE,
    SENSITIVE,
    SPECIAL,
    STAGING_NAME,
    TOTAL,
    UNKNOWN_SIZE,
    ArchiveError,
    check_depth,
    encode_record,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Generator, Iterator, Optional, Tuple

    # The kind, the path, the descriptor of the parent folder, and the name in that folder.
    Entry = Tuple[bytes, str, Optional[int], str]

READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
"""Opening with these does not block, even if the file has become a pipe since it was checked."""


class BasePacker:
    """Produces an archive in chunks. `done` and `total` count bytes of file content."""

    done = 0
    total = 0

    def chunks(self, size: int = CHUNK_BYTES) -> Generator[bytes, None, None]:
        """Yield the archive in chunks of at most `size` bytes.

        Small parts are joined. One that fills a chunk is passed on without a copy.
        """
        pending: list[bytes] = []
        room = size
        with closing(self._iter_parts(size)) as parts:
            for part in parts:
                if len(part) > room and pending:
                    yield b"".join(pending)
                    pending, room = [], size
                rest = part
                while len(rest) >= size:
                    yield rest[:size]
                    rest = rest[size:]
                if rest:
                    pending.append(rest)
                    room -= len(rest)
        if pending:
            yield b"".join(pending)

    def _iter_parts(self, size: int) -> Generator[bytes, None, None]:
        """Yield the archive's records and data, reading at most `size` bytes at a time."""
        raise NotImplementedError

    def _iter_pieces(self, read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
        """Yield the records for data of unknown size."""
        while True:
            data = read(max(size - HEADER.size, 1))
            self.done += len(data)
            yield encode_record(PIECE, size=len(data))
            if not data:
                return
            yield data


class ContentPacker(BasePacker):
    """Packs whatever `read` returns, until it returns nothing, as one file with no mode and no time."""

    def __init__(self, read: Callable[[int], bytes], expected_size: int = 0) -> None:
        self.total = expected_size
        self._read = read

    def _iter_parts(self, size: int) -> Generator[bytes, None, None]:
        yield encode_record(TOTAL, size=self.total)
        yield encode_record(CONTENT, size=UNKNOWN_SIZE)
        yield from self._iter_pieces(self._read, size)


class Packer(BasePacker):
    """Packs a file or a folder. The source itself may be a symlink, but none inside a folder is followed."""

    def __init__(self, source: str, is_allowed: Callable[[str], bool] = bool) -> None:
        """Measure `source`.

        Paths inside it for which `is_allowed` is false are marked as sensitive and not read.
        """
        self._source = source
        self._is_allowed = is_allowed
        with closing(self._walk()) as entries:
            for kind, path, folder, name in entries:
                if kind == FILE:
                    try:
                        self.total += _stat(folder, name).st_size
                    except OSError as error:
                        raise _with_path(error, path) from None

    def _iter_parts(self, size: int) -> Generator[bytes, None, None]:
        yield encode_record(TOTAL, os.path.realpath(self._source), size=self.total)
        with closing(self._walk()) as entries:
            for kind, path, folder, name in entries:
                try:
                    if kind == FILE:
                        yield from self._iter_file(path, folder, name, size)
                    else:
                        yield _encode_entry(kind, folder, name)
                except OSError as error:
                    raise _with_path(error, path) from None

    def _iter_file(self, path: str, folder: int | None, name: str, size: int) -> Iterator[bytes]:
        fd = _open(folder, name, READ_FLAGS)
        try:
            info = os.fstat(fd)
            if not stat.S_ISREG(info.st_mode):
                raise _build_special_error(path)
            if folder is None and not info.st_blocks:  # as in /proc and /sys, where sizes are made up
                yield encode_record(FILE, "", info.st_mode, UNKNOWN_SIZE, info.st_mtime_ns)
                yield from self._iter_pieces(lambda count: os.read(fd, count), size)
                return
            left = info.st_size
            self.total = max(self.total, self.done + left)
            yield encode_record(FILE, "" if folder is None else name, info.st_mode, left, info.st_mtime_ns)
            while left:
                data = os.read(fd, min(left, size))
                if not data:
                    raise ArchiveError(f"{path} became shorter while it was read.")
                left -= len(data)
                self.done += len(data)
                yield data
        finally:
            os.close(fd)

    def _walk(self) -> Generator[Entry, None, None]:
        mode = os.stat(self._source).st_mode
        if stat.S_ISDIR(mode):
            yield from self._walk_folder(self._source, None, self._source, 0)
        elif stat.S_ISREG(mode):
            yield FILE, self._source, None, self._source
        else:
            raise _build_special_error(self._source)

    def _walk_folder(self, path: str, parent: int | None, name: str, depth: int) -> Iterator[Entry]:
        """Walk by descriptor, so that a symlink that replaces a folder meanwhile is not followed."""
        yield FOLDER, path, parent, name
        try:
            folder = _open(parent, name, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise _with_path(error, path) from None
        prefix = os.path.join(path, "")
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if STAGING_NAME.fullmatch(entry.name):  # it may belong to this same transfer
                        continue
                    check_depth(depth + 1)
                    inner = prefix + entry.name
                    kind = _get_kind(entry) if self._is_allowed(inner) else SENSITIVE
                    if kind == FOLDER:
                        yield from self._walk_folder(inner, folder, entry.name, depth + 1)
                    else:
                        yield kind, inner, folder, entry.name
        finally:
            os.close(folder)
        yield END, path, parent, ""


def _encode_entry(kind: bytes, folder: int | None, name: str) -> bytes:
    """Return the record of anything but a file."""
    if kind not in (FOLDER, LINK):
        return encode_record(kind, name)
    info = _stat(folder, name)
    text = os.fsencode(os.readlink(name, dir_fd=folder)) if kind == LINK else b""
    return (
        encode_record(kind, "" if folder is None else name, info.st_mode, len(text), info.st_mtime_ns) + text
    )


def _get_kind(entry: os.DirEntry[str]) -> bytes:
    if entry.is_file(follow_symlinks=False):
        return FILE
    if entry.is_dir(follow_symlinks=False):
        return FOLDER
    return LINK if entry.is_symlink() else SPECIAL


def _stat(folder: int | None, name: str) -> os.stat_result:
    return os.stat(name, dir_fd=folder, follow_symlinks=folder is None)


def _open(folder: int | None, name: str, flags: int) -> int:
    return os.open(name, flags if folder is None else flags | os.O_NOFOLLOW, dir_fd=folder)


def _with_path(error: OSError, path: str) -> OSError:
    return OSError(error.errno, error.strerror, path)


def _build_special_error(path: str) -> ArchiveError:
    return ArchiveError(f"{path} is neither a file nor a folder.", errno.EINVAL)
