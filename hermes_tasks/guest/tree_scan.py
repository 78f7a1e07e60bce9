"""Lists a tree, and reads the files that the worker does not know. `protocol/trees.py` has the format."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import time
from contextlib import suppress

from ..protocol import trees
from ..protocol.archive import STAGING_NAME
from ..protocol.folders import remove_tree
from ..protocol.trees import CHUNK_BYTES, EXTENT, EXTENT_HEADER, SEPARATOR, STAMP, STATUS, read_exactly
from .file_ranges import iter_data_ranges, read_range
from .folder_stack import READ, FolderStack, list_names, open_file
from .mounted_files import list_mount_points

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Callable, Iterable, Iterator

RESTORE_STAGING = re.compile(rb"\.hermes-[0-9a-f]{12}\.restore")
"""The name of the folder in a tree's root in which a restore prepares its changes."""
MAX_SILENT_SECONDS = 0.1
"""A listing is flushed this often. A write is also how a scan learns that it has been cancelled."""
_SECOND = 10**9
_TICK_NS, _COARSE_TICK_NS = _SECOND // 40, 2 * _SECOND
"""How far a file's time may be behind the clock, and the same on a file system that keeps whole seconds."""
_WRITE_NS_PER_BYTE = 10
"""A write sets a file's time when it starts, and is assumed to take no longer than this."""
_ATTEMPTS = 3
_GONE = (errno.ENOENT, errno.EBADF, errno.ESTALE)
_REPLACED = (errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO, errno.EAGAIN)
_MAX_TIME = 2**63 - 1


class TreeRoot:
    """A folder to scan or to restore, and what to leave out of it."""

    def __init__(self, path: str) -> None:
        self.path = os.fsencode(path)
        self.excluded: Iterable[str] = ()
        """Paths within it, such as its mount points."""
        self.is_allowed: Callable[[str], bool] | None = None
        self.is_borrowed = False
        self.keeps_owners = False
        self.is_own: Callable[[str, os.stat_result], bool] | None = None
        """Tells the session's entries from foreign ones, such as those of a container's image."""


def get_stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    mtime = status.st_mtime_ns
    if not -_MAX_TIME <= mtime <= _MAX_TIME:
        mtime = _MAX_TIME if mtime > 0 else -_MAX_TIME
    return status.st_size, mtime, status.st_ctime_ns, status.st_ino


class Lister:
    """Sends a tree's listing without the content of its files, as after a restore.

    A restored file has an old modification time, which any write changes. So it is racy only if that time is
    recent too, or if the file has changed since the listing began.
    """

    def __init__(self, root: TreeRoot, sink: IO[bytes]) -> None:
        self._root = root
        self._sink = sink
        self._started_at = time.time_ns()
        self._foreign_flag = 0
        """`IS_FOREIGN` if the entry that is being visited is not the session's."""
        self._excluded = {os.fsencode(it).replace(b"/", SEPARATOR) for it in root.excluded}

    def run(self) -> None:
        if os.path.lexists(self._root.path):
            with FolderStack(self._root.path, READ, may_unlock=not self._root.is_borrowed) as self._stack:
                self._walk()
        self._sink.write(trees.END + bytes([self._root.keeps_owners]))
        self._sink.flush()

    def _walk(self) -> None:
        levels = [(b"", list_names(self._stack.fd))]
        flush_at = 0.0
        while levels:
            prefix, names = levels[-1]
            self._stack.leave_to(len(levels) - 1)
            for name in names:
                inner = self._visit(prefix + name, name)
                if time.monotonic() > flush_at:
                    self._sink.flush()
                    flush_at = time.monotonic() + MAX_SILENT_SECONDS
                if inner is not None:
                    levels.append((prefix + name + SEPARATOR, inner))
                    break
            else:
                levels.pop()

    def _visit(self, path: bytes, name: bytes) -> Iterator[bytes] | None:
        """Send one entry. If it is a folder, enter it and return its names."""
        depth, is_own, self._foreign_flag = self._stack.depth, self._root.is_own, 0
        if self._is_excluded(path, name):
            self._send_left_out(trees.EXCLUDED, name)
            return None
        for _ in range(_ATTEMPTS if len(path) <= trees.MAX_PATH_BYTES else 0):
            try:
                status = os.stat(name, dir_fd=self._stack.fd, follow_symlinks=False)
                if is_own is not None:
                    relative = os.fsdecode(path.replace(SEPARATOR, b"/"))
                    self._foreign_flag = 0 if is_own(relative, status) else trees.IS_FOREIGN
                if stat.S_ISREG(status.st_mode):
                    self._send_file(path, name, status)
                elif stat.S_ISDIR(status.st_mode):
                    return self._enter(path, name, status)
                else:
                    self._send_special(name, status)
                return None
            except OSError as error:
                self._stack.leave_to(depth)
                if error.errno in _GONE:
                    return None
                if error.errno not in _REPLACED:
                    break
        self._send_left_out(trees.UNREADABLE, name)
        return None

    def _is_excluded(self, path: bytes, name: bytes) -> bool:
        if path in self._excluded:
            return True
        if name.startswith(b".hermes-") and (
            RESTORE_STAGING.fullmatch(path) or STAGING_NAME.fullmatch(os.fsdecode(name))
        ):
            return True
        is_allowed = self._root.is_allowed
        return is_allowed is not None and not is_allowed(self._get_full_path(path))

    def _enter(self, path: bytes, name: bytes, status: os.stat_result) -> Iterator[bytes] | None:
        if status.st_dev != self._stack.device and self._is_mount_point(path):
            self._send_left_out(trees.EXCLUDED, name)
            return None
        depth = self._stack.depth
        status = self._stack.enter(name)
        names = list_names(self._stack.fd)
        self._send(trees.FOLDER, 0, depth, name, status)
        return names

    def _is_mount_point(self, path: bytes) -> bool:
        """Return whether a folder on another device is a mount point, unlike a btrfs subvolume."""
        mounts = list_mount_points()
        return not mounts or self._get_full_path(path) in mounts

    def _get_full_path(self, path: bytes) -> str:
        return os.fsdecode(os.path.join(self._root.path, path.replace(SEPARATOR, b"/")))

    def _send_file(self, path: bytes, name: bytes, status: os.stat_result) -> None:
        now = self._started_at
        is_racy = status.st_ctime_ns > now or abs(now - status.st_mtime_ns) < _get_tick(status)
        self._send(trees.FILE, trees.IS_RACY if is_racy else 0, self._stack.depth, name, status)

    def _send_special(self, name: bytes, status: os.stat_result) -> None:
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(name, dir_fd=self._stack.fd)
            if not 0 < len(target) <= trees.MAX_TARGET_BYTES:
                raise OSError(errno.ENAMETOOLONG, "The target cannot be stored")
            self._sink.write(EXTENT + EXTENT_HEADER.pack(0, len(target)) + target)
            self._send(trees.SYMLINK, 0, self._stack.depth, name, status, len(target))
        elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            kind = trees.FIFO if stat.S_ISFIFO(status.st_mode) else trees.SOCKET
            self._send(kind, 0, self._stack.depth, name, status)
        else:
            self._send_left_out(trees.UNREADABLE, name)

    def _send_left_out(self, kind: bytes, name: bytes) -> None:
        header = STATUS.pack(kind, self._foreign_flag, self._stack.depth, len(name), 0, 0, 0, 0, 0, 0, 0)
        self._sink.write(header + name)

    def _send(
        self,
        kind: bytes,
        flags: int,
        depth: int,
        name: bytes,
        status: os.stat_result,
        size: int | None = None,
    ) -> None:
        root, stamp = self._root, get_stamp(status)
        if status.st_nlink > 1 and kind == trees.FILE:
            flags |= trees.HAS_LINKS
        flags |= self._foreign_flag
        if size is not None:
            stamp = (size, stamp[1], stamp[2], stamp[3])
        owner = (status.st_uid, status.st_gid) if root.keeps_owners else (0, 0)
        self._sink.write(
            STATUS.pack(kind, flags, depth, len(name), status.st_mode & 0o7777, *owner, *stamp) + name
        )


class Scanner(Lister):
    """Sends a tree's listing, with the content of each file that `source` does not list as known.

    `pids` are the session's processes. A file that one of them has mapped can change and keep its stamp.
    """

    def __init__(self, root: TreeRoot, source: IO[bytes], sink: IO[bytes], pids: list[int]) -> None:
        super().__init__(root, sink)
        self._known = _read_known(source)
        self._next_known: tuple[bytes, tuple[int, ...]] | None = (b"", ())
        self._mapped = _list_mapped_inodes(pids)
        self._open = _list_open_inodes(pids)
        self._sent_links: set[tuple[int, int, int, int]] = set()

    def run(self) -> None:
        if not self._root.is_borrowed:
            remove_abandoned_staging(self._root.path)
        super().run()

    def _send_file(self, path: bytes, name: bytes, status: os.stat_result) -> None:
        while self._next_known is not None and self._next_known[0] < path:
            self._next_known = next(self._known, None)
        stamp = get_stamp(status)
        if self._foreign_flag:
            flags = 0
        elif self._next_known == (path, stamp) and status.st_ino not in self._mapped:
            flags = trees.IS_KNOWN
        elif stamp in self._sent_links:
            flags = trees.IS_REPEATED | self._judge(status)
        else:
            self._read_file(name, status)
            return
        self._send(trees.FILE, flags, self._stack.depth, name, status)

    def _read_file(self, name: bytes, status: os.stat_result) -> None:
        fd, is_unlocked = open_file(name, self._stack.fd, status, may_unlock=not self._root.is_borrowed)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EAGAIN, "It is no longer a file")
            if status.st_size > trees.MAX_FILE_BYTES:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            if status.st_size > CHUNK_BYTES:
                size = self._send_large_content(fd, status)
                is_steady = get_stamp(os.fstat(fd)) == get_stamp(status)
            else:
                status, size, is_steady = self._send_small_content(fd, status)
        finally:
            os.close(fd)
        is_steady = is_steady and size == status.st_size
        self._send(
            trees.FILE,
            self._judge(status) if is_steady else trees.IS_RACY,
            self._stack.depth,
            name,
            status,
            size,
        )
        # Unlocking a file again for its next link would change the stamp that was just sent.
        if is_steady and status.st_nlink > 1 and (size > trees.MAX_RESENT_BYTES or is_unlocked):
            self._sent_links.add(get_stamp(status))

    def _send_small_content(self, fd: int, status: os.stat_result) -> tuple[os.stat_result, int, bool]:
        """Send a file of one chunk. Return its status, the size sent, and whether it held still."""
        for _ in range(_ATTEMPTS):
            before, data = status, read_range(fd, 0, status.st_size)
            status = os.fstat(fd)
            is_steady = status.st_ctime_ns == before.st_ctime_ns and status.st_size == before.st_size
            if is_steady or status.st_size > CHUNK_BYTES:
                break
        if data:
            self._sink.write(EXTENT + EXTENT_HEADER.pack(0, len(data)))
            self._sink.write(data)
        return before, len(data), is_steady

    def _send_large_content(self, fd: int, status: os.stat_result) -> int:
        """Send a file up to the size that it had when it was opened. Return where it ended."""
        try:
            for offset, end in iter_data_ranges(fd, status):
                while offset < end:
                    wanted = min(end - offset, CHUNK_BYTES - offset % CHUNK_BYTES)
                    if data := read_range(fd, offset, wanted):
                        self._sink.write(EXTENT + EXTENT_HEADER.pack(offset, len(data)))
                        self._sink.write(data)
                    offset += len(data)
                    if len(data) < wanted:
                        return offset
        except OSError:  # after extents, the only other record that may follow is `UNREADABLE`
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from None
        return status.st_size

    def _judge(self, status: os.stat_result) -> int:
        """Return `IS_RACY` if a change after the scan began could have left the file's stamp as it is."""
        margin = _get_tick(status)
        if status.st_ino in self._open or self._root.is_borrowed:
            margin += min(status.st_size, status.st_blocks * 512) * _WRITE_NS_PER_BYTE
        is_racy = status.st_ctime_ns + margin > self._started_at or status.st_ino in self._mapped
        return trees.IS_RACY if is_racy else 0


def remove_abandoned_staging(root: bytes) -> None:
    """Remove what restores have left that were killed. A running restore holds a lock on its folder."""
    names: list[bytes] = []
    with suppress(OSError):
        names = os.listdir(root)
    for name in filter(RESTORE_STAGING.fullmatch, names):
        with suppress(OSError), FolderStack(os.path.join(root, name), READ) as staging:
            if try_to_lock(staging.fd):
                remove_tree(os.fsdecode(os.path.join(root, name)))


def try_to_lock(fd: int) -> bool:
    """Return False if another process has locked a folder. Some file systems have no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _get_tick(status: os.stat_result) -> int:
    return _TICK_NS if status.st_ctime_ns % (_SECOND // 100) else _COARSE_TICK_NS


def _list_mapped_inodes(pids: Iterable[int]) -> set[int]:
    inodes: set[int] = set()
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            inodes.update(map(int, re.findall(rb" .w.s \w+ \w+:\w+ (\d+) ", maps.read())))
    return inodes


def _list_open_inodes(pids: Iterable[int]) -> set[int]:
    inodes: set[int] = set()
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    inodes.add(link.stat().st_ino)
    return inodes


def _read_known(source: IO[bytes]) -> Iterator[tuple[bytes, tuple[int, ...]]]:
    while True:
        paths_size, stamps_size = trees.KNOWN.unpack(read_exactly(source, trees.KNOWN.size))
        if not paths_size:
            return
        paths = read_exactly(source, paths_size).split(b"/")
        yield from zip(paths, STAMP.iter_unpack(read_exactly(source, stamps_size)))
