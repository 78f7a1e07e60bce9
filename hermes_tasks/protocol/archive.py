"""A file or a folder as one stream of bytes. The guest and the client both write it and read it.

A record is a header (kind, mode, the name's length, size), a name, and for a file or a link `size` bytes. The
first has the total size. A folder's entries follow it, up to an `END`. A name is never a path, so no record
can say where to write. `tarfile` would hold whatever a header claims, and cannot be fed a chunk at a time.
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
"""A sender stops when this much of what it has sent has not been taken."""
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000
MAX_LINK_BYTES = 4096
MAX_SKIPS_NAMED = 15
_DRAFT = re.compile(r"\.hermes-[0-9a-f]{12}\.part")
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_WHY_LEFT_OUT = {
    SPECIAL: "is a pipe, a socket or a device",
    SENSITIVE: "is a sensitive path of the host",
    LINK: "is a link that may lead outside",
}


class ArchiveError(Exception):
    """The message is for whoever asked for the transfer."""


def get_copy_name(source: str) -> str:
    """The name that a copy takes. With none, a folder's content is copied in its place."""
    path = source.rstrip("/")
    name = os.path.basename(path)
    return "" if name in (".", "..") or path == "~" else name


def resolve_target(destination: str, name: str) -> str:
    """The path of the copy. Links are followed on the way to it, and one that is in its place is not."""
    if name and (os.path.isdir(destination) or os.path.basename(destination) in ("", ".", "..")):
        return os.path.join(os.path.realpath(destination), name)
    folder, last = os.path.split(destination)
    return os.path.join(os.path.realpath(folder), last) if name else os.path.realpath(destination)


def encode_record(kind: bytes, name: str = "", mode: int = 0, size: int = 0) -> bytes:
    encoded = os.fsencode(name)
    return HEADER.pack(kind, mode & 0o777, len(encoded), size) + encoded


class Packer:
    def __init__(self, source: str, admits: Callable[[str], bool] = bool) -> None:
        """`admits` is asked about each path inside a folder."""
        self._source = source
        self._admits = admits
        self.done = 0
        self.total = sum(info.st_size for kind, _, info in self._walk() if kind == FILE)

    def chunks(self) -> Generator[bytes, None, None]:
        held = bytearray(encode_record(TOTAL, size=self.total))
        for piece in self._pieces():
            held += piece
            while len(held) >= CHUNK_BYTES:
                yield bytes(held[:CHUNK_BYTES])
                del held[:CHUNK_BYTES]
        if held:
            yield bytes(held)

    def _pieces(self) -> Iterator[bytes]:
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
        # It may have become a pipe since it was listed.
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
        is_admitted = not depth or self._admits(path)
        kind = _KINDS.get(stat.S_IFMT(info.st_mode), SPECIAL) if is_admitted else SENSITIVE
        yield kind, path, info
        if kind == FOLDER:
            with os.scandir(path) as entries:
                for entry in entries:
                    if not _DRAFT.fullmatch(entry.name):  # it may be this very transfer's
                        yield from self._entries(entry.path, entry.stat(follow_symlinks=False), depth + 1)
            yield END, "", info


class Unpacker:
    """Builds the copy in a private folder, and touches `target` only in `commit`."""

    def __init__(self, target: str, admits: Callable[[str], bool] = bool, *, is_trusted: bool) -> None:
        """Unless the sender `is_trusted`, a link is kept only if it cannot lead out of the copy."""
        self.target = target
        self.done = self.total = 0
        self.is_complete = False
        self._admits = admits
        self._is_trusted = is_trusted
        self._skips: list[str] = []
        self._skipped = self._entries = 0
        self._held = bytearray()
        self._steps = self._unpack()
        # On the target's file system, and inside it if it is a folder, whose parent may not be ours.
        near = target if is_real_folder(target) else os.path.dirname(target)
        while not os.path.lexists(near):
            near = os.path.dirname(near)
        self._drafts: list[str] = []
        self._copy = self._new_draft(self._folder_for_draft(near))

    @property
    def skipped(self) -> list[str]:
        more = self._skipped - len(self._skips)
        return self._skips + [f"{more} more were left out."] * bool(more)

    def feed(self, data: bytes) -> None:
        self._held += data
        try:
            next(self._steps, None)
        except OSError as error:
            path = os.fsdecode(error.filename2 or error.filename or self._copy)
            raise OSError(error.errno, error.strerror, path.replace(self._copy, self.target, 1)) from None
        if self.is_complete and self._held:
            raise _malformed()

    def commit(self) -> None:
        if not self.is_complete:
            raise ArchiveError("The transfer ended early.")
        _check_fit(self._copy, self.target)
        make_folders(os.path.dirname(self.target))
        self._place()

    def close(self) -> None:
        self._steps.close()
        for draft in self._drafts:
            with suppress(OSError):
                remove_tree(draft)

    def _folder_for_draft(self, near: str) -> str:
        return near

    def _place(self) -> None:
        move(self._copy, self.target)

    def _new_draft(self, folder: str) -> str:
        """Makes a private folder in `folder`, and returns the path for a copy inside it."""
        draft = os.path.join(folder, f".hermes-{os.urandom(6).hex()}.part")
        try:
            os.mkdir(draft, 0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None
        self._drafts.append(draft)
        return os.path.join(draft, "copy")

    def _unpack(self) -> Generator[None, None, None]:
        """Yields whenever it needs more bytes, as do the next."""
        first, _, _, self.total = yield from self._record()
        kind, mode, _, size = yield from self._record()
        if first != TOTAL or kind not in (FILE, FOLDER):
            raise _malformed()
        if os.path.lexists(self.target):
            _check_kinds(kind == FOLDER, self.target)
        yield from self._entry(kind, mode, size, [], is_kept=True)
        self.is_complete = True

    def _entry(
        self, kind: bytes, mode: int, size: int, names: list[str], *, is_kept: bool
    ) -> Generator[None, None, None]:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise ArchiveError(f"A transfer can have at most {MAX_ENTRIES:,} files, folders and links.")
        _check_depth(len(names))
        if is_kept and names and not self._admits(os.path.join(self.target, *names)):
            self._skip(names, SENSITIVE)
            is_kept = False
        path = os.path.join(self._copy, *names) if is_kept else None
        if kind == FILE:
            yield from self._file(path, mode, size)
        elif kind == FOLDER:
            yield from self._folder(path, mode, names)
        elif kind == LINK and size <= MAX_LINK_BYTES:
            text = os.fsdecode((yield from self._take(size)))
            if path and (self._is_trusted or _stays_inside(text, len(names) - 1)):
                os.symlink(text, path)
            elif path:
                self._skip(names, LINK)
        elif kind not in (SPECIAL, SENSITIVE):
            raise _malformed()
        elif path:
            self._skip(names, kind)

    def _file(self, path: str | None, mode: int, size: int) -> Generator[None, None, None]:
        self.total = max(self.total, self.done + size)
        with open(path or os.devnull, "xb" if path else "wb") as file:
            while size:
                while not self._held:
                    yield
                count = file.write(self._held[:size])
                del self._held[:count]
                size -= count
                self.done += count
        if path:
            os.chmod(path, mode)

    def _folder(self, path: str | None, mode: int, names: list[str]) -> Generator[None, None, None]:
        if path:
            os.mkdir(path, 0o700)
        while True:
            kind, its_mode, name, size = yield from self._record()
            if kind == END:
                break
            if name in ("", ".", "..") or "/" in name or "\0" in name:
                raise _malformed()
            yield from self._entry(kind, its_mode, size, [*names, name], is_kept=bool(path))
        if path:
            os.chmod(path, mode)

    def _record(self) -> Generator[None, None, tuple[bytes, int, str, int]]:
        kind, mode, length, size = HEADER.unpack((yield from self._take(HEADER.size)))
        return kind, mode & 0o777, os.fsdecode((yield from self._take(length))), size

    def _take(self, count: int) -> Generator[None, None, bytes]:
        while len(self._held) < count:
            yield
        data = bytes(self._held[:count])
        del self._held[:count]
        return data

    def _skip(self, names: list[str], kind: bytes) -> None:
        self._skipped += 1
        if len(self._skips) < MAX_SKIPS_NAMED:
            self._skips.append(f"{'/'.join(names)[-300:]!r} {_WHY_LEFT_OUT[kind]}, and was left out.")


def _malformed() -> ArchiveError:
    return ArchiveError("What was sent is not a well-formed file or folder.")


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArchiveError(f"A transfer can be at most {MAX_DEPTH} folders deep.")


def _stays_inside(text: str, depth: int) -> bool:
    """`..` only at its start: after a name, which may be another link, it could lead anywhere."""
    parts = [it for it in text.split("/") if it not in ("", ".")]
    ups = parts.count("..")
    return text[:1] not in ("", "/") and "\0" not in text and ups <= depth and ".." not in parts[ups:]


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _names_in(folder: str) -> list[str]:
    """For a folder of the draft, whatever mode it came with."""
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


def _check_fit(new: str, target: str) -> None:
    if os.path.lexists(target):
        _check_kinds(is_real_folder(new), target)
        if is_real_folder(new):
            for name in _names_in(new):
                _check_fit(os.path.join(new, name), os.path.join(target, name))


def move(new: str, target: str) -> None:
    if is_real_folder(target):
        for name in _names_in(new):
            move(os.path.join(new, name), os.path.join(target, name))
    elif is_real_folder(new):
        mode = stat.S_IMODE(os.stat(new).st_mode)
        os.chmod(new, 0o700)  # moving a folder writes to it
        os.rename(new, target)
        os.chmod(target, mode)
    else:
        if os.path.lexists(target) and not os.path.islink(new):
            with suppress(PermissionError), open(new, "rb") as file:
                os.fsync(file.fileno())  # or a power cut could leave neither the old content nor the new
        os.replace(new, target)
