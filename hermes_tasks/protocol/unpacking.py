"""Reads archives, in the format of `archive.py`. Nothing in an archive is trusted."""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress

from . import links, placement
from .archive import (
    CONTENT,
    END,
    FILE,
    FOLDER,
    HEADER,
    LINK,
    MAX_ENTRIES,
    MAX_LINK_BYTES,
    PIECE,
    SENSITIVE,
    SPECIAL,
    TOTAL,
    UNKNOWN_SIZE,
    ArchiveError,
    check_depth,
)
from .folders import make_folders, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Generator, Tuple

    # The kind, the mode, the name, the size and the modification time.
    Record = Tuple[bytes, int, str, int, int]
    # A generator that yields whenever it needs more bytes.
    Parser = Generator[None, None, None]

MAX_SKIP_NOTICES = 15
_NO_DATA = memoryview(b"")
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_SKIP_REASONS = {
    SPECIAL: "is a pipe, a socket or a device",
    SENSITIVE: "is a sensitive path of the host",
    LINK: "is a link that may lead outside",
}


class BaseUnpacker:
    """Parses an archive as it arrives. `done` and `total` count bytes of file content.

    Call `feed` until `is_complete`, then `commit`, and `close` in any case.
    """

    def __init__(self) -> None:
        self.done = self.total = 0
        self.is_complete = False
        self._source = ""
        """The path that the sender says it has packed."""
        self._data = _NO_DATA
        self._offset = 0
        self._parser = self._parse()

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        """Consume the next bytes of the archive. No reference to `data` is kept."""
        self._data, self._offset = memoryview(data), 0
        try:
            next(self._parser, None)
            if self._offset < len(self._data):
                raise _build_malformed_error()
        finally:
            self._data, self._offset = _NO_DATA, 0

    def commit(self) -> None:
        if not self.is_complete:
            raise ArchiveError("The transfer ended early.")

    def close(self) -> None:
        self._parser.close()

    def _unpack(self, record: Record) -> Parser:
        """Consume the file or the folder that the archive holds."""
        raise NotImplementedError

    def _parse(self) -> Parser:
        first, _, self._source, self.total, _ = yield from self._read_record()
        record = yield from self._read_record()
        if first != TOTAL or record[0] not in (FILE, CONTENT, FOLDER):
            raise _build_malformed_error()
        yield from self._unpack(record)
        self.is_complete = True

    def _read_record(self) -> Generator[None, None, Record]:
        kind, mode, length, size, mtime_ns = HEADER.unpack((yield from self._read_bytes(HEADER.size)))
        return kind, mode & 0o777, os.fsdecode((yield from self._read_bytes(length))), size, mtime_ns

    def _read_bytes(self, count: int) -> Generator[None, None, bytes]:
        data = bytearray()
        while True:
            start = self._offset
            self._offset = min(start + count - len(data), len(self._data))
            data += self._data[start : self._offset]
            if len(data) == count:
                return bytes(data)
            yield

    def _copy_content(self, size: int, write: Callable[[memoryview], int]) -> Parser:
        """Pass a file's data to `write`, which returns how many bytes it has taken."""
        if size != UNKNOWN_SIZE:
            self.total = max(self.total, self.done + size)
            yield from self._copy_bytes(size, write)
            return
        while size:
            kind, _, _, size, _ = yield from self._read_record()
            if kind != PIECE:
                raise _build_malformed_error()
            yield from self._copy_bytes(size, write)

    def _copy_bytes(self, size: int, write: Callable[[memoryview], int]) -> Parser:
        while size:
            while self._offset == len(self._data):
                yield
            count = write(self._data[self._offset : min(self._offset + size, len(self._data))])
            self._offset += count
            self.done += count
            size -= count


class ContentUnpacker(BaseUnpacker):
    """Passes the content of an archive of one file to `write`, which returns how many bytes it has taken."""

    def __init__(self, write: Callable[[memoryview], int]) -> None:
        super().__init__()
        self._write = write

    def _unpack(self, record: Record) -> Parser:
        kind, _, _, size, _ = record
        if kind == FOLDER:
            raise _build_malformed_error()
        yield from self._copy_content(size, self._write)


class Unpacker(BaseUnpacker):
    """Unpacks an archive into a private staging folder. `target` is not touched until `commit`.

    Each entry is created exclusively, in a folder that this unpacker has just made. So nothing can be written
    through a symlink that came earlier in the archive.
    """

    def __init__(self, target: str, is_allowed: Callable[[str], bool] = bool, *, is_trusted: bool) -> None:
        """Create the staging folder.

        Entries for whose final path `is_allowed` is false are skipped. Unless the sender `is_trusted`, so are
        the symlinks that could expose this machine's files.
        """
        super().__init__()
        self.target = target
        self._is_allowed = is_allowed
        self._is_trusted = is_trusted
        self._is_content_only = False
        self._skip_notices: list[str] = []
        self._skip_count = self._entries = 0
        self._started_ns = time.time_ns()
        self._target_prefix = os.path.join(target, "")
        self._staging_folders: list[str] = []
        near = placement.find_staging_parent(target)
        self._staged_path = self._new_staged_path(self._choose_staging_parent(near))

    @property
    def skipped(self) -> list[str]:
        """Notices about the entries that were left out."""
        more = self._skip_count - len(self._skip_notices)
        if more:
            return [*self._skip_notices, f"{more} more were left out."]
        return list(self._skip_notices)

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        try:
            super().feed(data)
        except OSError as error:
            path = os.fsdecode(error.filename2 or error.filename or self._staged_path)
            raise OSError(
                error.errno, error.strerror, path.replace(self._staged_path, self.target, 1)
            ) from None

    def commit(self) -> None:
        super().commit()
        overlap = placement.compare(self._staged_path, self.target)
        make_folders(os.path.dirname(self.target))
        self._move_into_place(overlap)
        self.close()  # this comes first, because removing a staging folder changes its parent's time
        for folder, mtime_ns in overlap.folders:
            placement.set_mtime(folder, mtime_ns)

    def close(self) -> None:
        super().close()
        while self._staging_folders:
            with suppress(OSError):
                remove_tree(self._staging_folders.pop())

    def _choose_staging_parent(self, near: str) -> str:
        return near

    def _move_into_place(self, overlap: placement.Overlap) -> None:
        placement.move(self._staged_path, self.target)

    def _new_staged_path(self, folder: str) -> str:
        """Create a staging folder in `folder`, and return the path for a copy inside it."""
        staging = os.path.join(folder, f".hermes-{os.urandom(6).hex()}.part")
        try:
            os.mkdir(staging, 0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None
        self._staging_folders.append(staging)
        return os.path.join(staging, "copy")

    def _unpack(self, record: Record) -> Parser:
        kind, mode, _, size, mtime_ns = record
        if os.path.lexists(self.target):
            placement.check_kinds(kind == FOLDER, self.target)
        self._entries = 1
        if kind == FOLDER:
            yield from self._unpack_folder(self._staged_path, mode, mtime_ns, "", 0)
        else:
            self._is_content_only = kind == CONTENT
            yield from self._unpack_file(self._staged_path, None if kind == CONTENT else mode, size, mtime_ns)

    def _unpack_folder(self, path: str | None, mode: int, mtime_ns: int, prefix: str, depth: int) -> Parser:
        """Create a folder at `path`, or discard it if that is None. `prefix` is its path within the copy."""
        if path:
            os.mkdir(path, 0o700)
        while True:
            record = yield from self._read_record()
            kind, _, name, _, _ = record
            if kind == END:
                break
            if name in ("", ".", "..") or "/" in name or "\0" in name:
                raise _build_malformed_error()
            yield from self._unpack_entry(record, path and f"{path}/{name}", prefix + name, depth + 1)
        if path:
            os.chmod(path, mode)
            placement.set_mtime(path, mtime_ns)

    def _unpack_entry(self, record: Record, path: str | None, relative: str, depth: int) -> Parser:
        kind, mode, _, size, mtime_ns = record
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            message = f"A transfer can have at most {MAX_ENTRIES:,} files, folders and links."
            raise ArchiveError(message, errno.EFBIG)
        check_depth(depth)
        if path and not self._is_allowed(self._target_prefix + relative):
            self._skip(relative, SENSITIVE)
            path = None
        if kind == FILE:
            yield from (
                self._unpack_file(path, mode, size, mtime_ns) if path else self._copy_content(size, len)
            )
        elif kind == FOLDER:
            yield from self._unpack_folder(path, mode, mtime_ns, relative + "/", depth)
        elif kind == LINK and size <= MAX_LINK_BYTES:
            text = os.fsdecode((yield from self._read_bytes(size)))
            if path:
                self._make_link(path, relative, text, mtime_ns)
        elif kind not in (SPECIAL, SENSITIVE):
            raise _build_malformed_error()
        elif path:
            self._skip(relative, kind)

    def _unpack_file(self, path: str, mode: int | None, size: int, mtime_ns: int) -> Parser:
        """Create a file. Without a `mode`, it gets the default mode and the current time."""
        fd = os.open(path, _CREATE_FLAGS, 0o666)
        try:
            yield from self._copy_content(size, lambda data: os.write(fd, data))
            if mode is not None:
                os.fchmod(fd, mode)
                with suppress(OSError):  # some file systems keep no times
                    os.utime(fd, ns=(self._started_ns, mtime_ns))
        finally:
            os.close(fd)

    def _make_link(self, path: str, relative: str, text: str, mtime_ns: int) -> None:
        if not text or "\0" in text:
            raise _build_malformed_error()
        kept = text if self._is_trusted else links.make_safe(text, relative, self._source, self.target)
        if kept is None:
            self._skip(relative, LINK)
        else:
            os.symlink(kept, path)
            placement.set_mtime(path, mtime_ns)

    def _skip(self, relative: str, kind: bytes) -> None:
        self._skip_count += 1
        if len(self._skip_notices) < MAX_SKIP_NOTICES:
            self._skip_notices.append(f"{relative[-300:]!r} {_SKIP_REASONS[kind]}, and was left out.")


def _build_malformed_error() -> ArchiveError:
    return ArchiveError("What was sent is not a well-formed file or folder.")
