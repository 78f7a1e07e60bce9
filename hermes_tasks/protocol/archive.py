"""The archive format of uploads and downloads. The client and the guest each write and read it.

An archive is a stream of records. A record has a header (kind, mode, length of the name, size), a name and,
for a file or a symlink, `size` bytes of data. The first record gives the total size. A folder's entries
follow the folder, up to an `END` record. A name is never a path, so no record can choose where it is written.

`tarfile` is not used, because it buffers whatever a header claims and cannot be fed one chunk at a time.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import struct
from contextlib import suppress

from .folders import make_folders, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Generator, Iterator

HEADER = struct.Struct(">cHHQ")
TOTAL, FILE, FOLDER, END, LINK, SPECIAL, SENSITIVE = b"T", b"F", b"D", b"E", b"L", b"P", b"S"
CHUNK_BYTES = 256 * 1024
WINDOW_BYTES = 4 * CHUNK_BYTES
"""A sender pauses when this many of its bytes are unacknowledged."""
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000
MAX_LINK_BYTES = 4096
MAX_SKIP_NOTICES = 15
_STAGING_NAME = re.compile(r"\.hermes-[0-9a-f]{12}\.part")
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_SKIP_REASONS = {
    SPECIAL: "is a pipe, a socket or a device",
    SENSITIVE: "is a sensitive path of the host",
    LINK: "is a link that may lead outside",
}


class ArchiveError(Exception):
    """A transfer failed. The message is shown to whoever asked for the transfer."""


def get_copy_name(source: str) -> str:
    """Return the name that the copy of `source` gets.

    An empty name means to copy only a folder's contents.
    """
    path = source.rstrip("/")
    name = os.path.basename(path)
    return "" if name in (".", "..") or path == "~" else name


def resolve_target(destination: str, name: str) -> str:
    """Return the path of the copy. Symlinks are followed in its folders, but not at the copy's own name."""
    if name and (os.path.isdir(destination) or os.path.basename(destination) in ("", ".", "..")):
        return os.path.join(os.path.realpath(destination), name)
    folder, last = os.path.split(destination)
    return os.path.join(os.path.realpath(folder), last) if name else os.path.realpath(destination)


def encode_record(kind: bytes, name: str = "", mode: int = 0, size: int = 0) -> bytes:
    encoded = os.fsencode(name)
    return HEADER.pack(kind, mode & 0o777, len(encoded), size) + encoded


class Packer:
    """Reads a file or a folder as an archive. `done` and `total` count bytes of file content."""

    def __init__(self, source: str, is_allowed: Callable[[str], bool] = bool) -> None:
        """Measure `source`.

        Paths inside it for which `is_allowed` is false are marked as sensitive and not read.
        """
        self._source = source
        self._is_allowed = is_allowed
        self.done = 0
        self.total = sum(info.st_size for kind, _, info in self._walk() if kind == FILE)

    def chunks(self) -> Generator[bytes, None, None]:
        buffer = bytearray(encode_record(TOTAL, size=self.total))
        for piece in self._iter_pieces():
            buffer += piece
            while len(buffer) >= CHUNK_BYTES:
                yield bytes(buffer[:CHUNK_BYTES])
                del buffer[:CHUNK_BYTES]
        if buffer:
            yield bytes(buffer)

    def _iter_pieces(self) -> Iterator[bytes]:
        for kind, path, info in self._walk():
            name = os.path.basename(path)
            if kind == FILE:
                yield from self._file(path, name)
            elif kind == LINK:
                text = os.fsencode(os.readlink(path))
                yield encode_record(LINK, name, size=len(text)) + text
            else:
                yield encode_record(kind, name, info.st_mode)

    def _file(self, path: str, name: str) -> Iterator[bytes]:
        # Open without blocking, in case the file has become a pipe since it was listed.
        with open(path, "rb", 0, opener=lambda it, flags: os.open(it, flags | os.O_NONBLOCK)) as file:
            info = os.fstat(file.fileno())
            left = info.st_size
            self.total = max(self.total, self.done + left)
            yield encode_record(FILE, name, info.st_mode, left)
            while left:
                data = file.read(min(left, CHUNK_BYTES))
                if not data:
                    raise ArchiveError(f"{path} became shorter while it was read.")
                left -= len(data)
                self.done += len(data)
                yield data

    def _walk(self) -> Iterator[tuple[bytes, str, os.stat_result]]:
        info = os.stat(self._source)
        if not (stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode)):
            raise ArchiveError(f"{self._source} is neither a file nor a folder.")
        return self._entries(self._source, info, 0)

    def _entries(
        self, path: str, info: os.stat_result, depth: int
    ) -> Iterator[tuple[bytes, str, os.stat_result]]:
        _check_depth(depth)
        is_allowed = not depth or self._is_allowed(path)
        kind = _KINDS.get(stat.S_IFMT(info.st_mode), SPECIAL) if is_allowed else SENSITIVE
        yield kind, path, info
        if kind == FOLDER:
            with os.scandir(path) as entries:
                for entry in entries:
                    # A staging folder may belong to this same transfer.
                    if not _STAGING_NAME.fullmatch(entry.name):
                        yield from self._entries(entry.path, entry.stat(follow_symlinks=False), depth + 1)
            yield END, "", info


class Unpacker:
    """Unpacks an archive into a private staging folder. `target` is not touched until `commit`.

    Call `feed` until `is_complete`, then `commit`, and `close` in any case.
    """

    def __init__(self, target: str, is_allowed: Callable[[str], bool] = bool, *, is_trusted: bool) -> None:
        """Create the staging folder.

        Unless the sender `is_trusted`, symlinks that may lead outside are skipped.
        """
        self.target = target
        self.done = self.total = 0
        self.is_complete = False
        self._is_allowed = is_allowed
        self._is_trusted = is_trusted
        self._skip_notices: list[str] = []
        self._skip_count = self._entries = 0
        self._buffer = bytearray()
        self._parser = self._unpack()
        # Stage on the target's file system. If the target is a folder, stage inside it, because its parent
        # may not be writable.
        near = target if is_real_folder(target) else os.path.dirname(target)
        while not os.path.lexists(near):
            near = os.path.dirname(near)
        self._staging_folders: list[str] = []
        self._staged_path = self._new_staged_path(self._choose_staging_parent(near))

    @property
    def skipped(self) -> list[str]:
        """Notices about the entries that were left out."""
        more = self._skip_count - len(self._skip_notices)
        if more:
            return [*self._skip_notices, f"{more} more were left out."]
        return list(self._skip_notices)

    def feed(self, data: bytes) -> None:
        self._buffer += data
        try:
            next(self._parser, None)
        except OSError as error:
            path = os.fsdecode(error.filename2 or error.filename or self._staged_path)
            raise OSError(
                error.errno, error.strerror, path.replace(self._staged_path, self.target, 1)
            ) from None
        if self.is_complete and self._buffer:
            raise _malformed_error()

    def commit(self) -> None:
        if not self.is_complete:
            raise ArchiveError("The transfer ended early.")
        _check_conflicts(self._staged_path, self.target)
        make_folders(os.path.dirname(self.target))
        self._move_into_place()

    def close(self) -> None:
        self._parser.close()
        for staging in self._staging_folders:
            with suppress(OSError):
                remove_tree(staging)

    def _choose_staging_parent(self, near: str) -> str:
        return near

    def _move_into_place(self) -> None:
        move(self._staged_path, self.target)

    def _new_staged_path(self, folder: str) -> str:
        """Create a staging folder in `folder`, and return the path for a copy inside it."""
        staging = os.path.join(folder, f".hermes-{os.urandom(6).hex()}.part")
        try:
            os.mkdir(staging, 0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None
        self._staging_folders.append(staging)
        return os.path.join(staging, "copy")

    def _unpack(self) -> Generator[None, None, None]:
        """Parse the archive.

        This generator, like those that it calls, yields whenever it needs more bytes.
        """
        first, _, _, self.total = yield from self._read_record()
        kind, mode, _, size = yield from self._read_record()
        if first != TOTAL or kind not in (FILE, FOLDER):
            raise _malformed_error()
        if os.path.lexists(self.target):
            _check_kinds(kind == FOLDER, self.target)
        yield from self._unpack_entry(kind, mode, size, [], is_kept=True)
        self.is_complete = True

    def _unpack_entry(
        self, kind: bytes, mode: int, size: int, names: list[str], *, is_kept: bool
    ) -> Generator[None, None, None]:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise ArchiveError(f"A transfer can have at most {MAX_ENTRIES:,} files, folders and links.")
        _check_depth(len(names))
        if is_kept and names and not self._is_allowed(os.path.join(self.target, *names)):
            self._skip(names, SENSITIVE)
            is_kept = False
        path = os.path.join(self._staged_path, *names) if is_kept else None
        if kind == FILE:
            yield from self._file(path, mode, size)
        elif kind == FOLDER:
            yield from self._unpack_folder(path, mode, names)
        elif kind == LINK and size <= MAX_LINK_BYTES:
            text = os.fsdecode((yield from self._read_bytes(size)))
            if path and (self._is_trusted or _stays_inside(text, len(names) - 1)):
                os.symlink(text, path)
            elif path:
                self._skip(names, LINK)
        elif kind not in (SPECIAL, SENSITIVE):
            raise _malformed_error()
        elif path:
            self._skip(names, kind)

    def _file(self, path: str | None, mode: int, size: int) -> Generator[None, None, None]:
        self.total = max(self.total, self.done + size)
        with open(path or os.devnull, "xb" if path else "wb") as file:
            while size:
                while not self._buffer:
                    yield
                count = file.write(self._buffer[:size])
                del self._buffer[:count]
                size -= count
                self.done += count
        if path:
            os.chmod(path, mode)

    def _unpack_folder(self, path: str | None, mode: int, names: list[str]) -> Generator[None, None, None]:
        if path:
            os.mkdir(path, 0o700)
        while True:
            kind, entry_mode, name, size = yield from self._read_record()
            if kind == END:
                break
            if name in ("", ".", "..") or "/" in name or "\0" in name:
                raise _malformed_error()
            yield from self._unpack_entry(kind, entry_mode, size, [*names, name], is_kept=bool(path))
        if path:
            os.chmod(path, mode)

    def _read_record(self) -> Generator[None, None, tuple[bytes, int, str, int]]:
        kind, mode, length, size = HEADER.unpack((yield from self._read_bytes(HEADER.size)))
        return kind, mode & 0o777, os.fsdecode((yield from self._read_bytes(length))), size

    def _read_bytes(self, count: int) -> Generator[None, None, bytes]:
        while len(self._buffer) < count:
            yield
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    def _skip(self, names: list[str], kind: bytes) -> None:
        self._skip_count += 1
        if len(self._skip_notices) < MAX_SKIP_NOTICES:
            self._skip_notices.append(f"{'/'.join(names)[-300:]!r} {_SKIP_REASONS[kind]}, and was left out.")


def _malformed_error() -> ArchiveError:
    return ArchiveError("What was sent is not a well-formed file or folder.")


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArchiveError(f"A transfer can be at most {MAX_DEPTH} folders deep.")


def _stays_inside(text: str, depth: int) -> bool:
    """Return whether a symlink with this text, `depth` folders down, points inside the copy.

    `..` is allowed only at the start. After a name, which may be another symlink, it could lead anywhere.
    """
    parts = [it for it in text.split("/") if it not in ("", ".")]
    ups = parts.count("..")
    return text[:1] not in ("", "/") and "\0" not in text and ups <= depth and ".." not in parts[ups:]


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _list_staged_folder(folder: str) -> list[str]:
    """List a staged folder, whatever mode it was sent with."""
    os.chmod(folder, 0o700)
    return os.listdir(folder)


def _check_kinds(is_folder: bool, target: str) -> None:
    if is_folder and not is_real_folder(target):
        raise ArchiveError(f"{target} is not a folder, so a folder cannot take its place.")
    if is_real_folder(target) and not is_folder:
        raise ArchiveError(f"{target} is a folder, so a file cannot take its place.")
    if not (is_folder or os.path.islink(target) or os.path.isfile(target)):
        raise ArchiveError(f"{target} is a pipe, a socket or a device, and is not replaced.")
    if is_folder and not os.access(target, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), target)


def _check_conflicts(new: str, target: str) -> None:
    """Raise an error if anything in the staged copy cannot replace what is at `target`."""
    if os.path.lexists(target):
        _check_kinds(is_real_folder(new), target)
        if is_real_folder(new):
            for name in _list_staged_folder(new):
                _check_conflicts(os.path.join(new, name), os.path.join(target, name))


def move(new: str, target: str) -> None:
    """Move a staged file or folder to `target`, merging into folders that already exist."""
    if is_real_folder(target):
        for name in _list_staged_folder(new):
            move(os.path.join(new, name), os.path.join(target, name))
    elif is_real_folder(new):
        mode = stat.S_IMODE(os.stat(new).st_mode)
        os.chmod(new, 0o700)  # moving a folder needs write permission on it
        os.rename(new, target)
        os.chmod(target, mode)
    else:
        if os.path.lexists(target) and not os.path.islink(new):
            with suppress(PermissionError), open(new, "rb") as file:
                # Without fsync, a power cut could lose both the old and the new content.
                os.fsync(file.fileno())
        os.replace(new, target)
