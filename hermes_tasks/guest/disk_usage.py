"""Measures how much disk space a session's files occupy."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from ..protocol import process_tree
from ..protocol.folders import walk_tree
from .mounted_files import list_mount_points

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

MIB = 1024 * 1024
ENTRY_BYTES = 4096
"""The minimum charge for a file or a folder, because a disk can also run out of inodes."""
_READABLE = stat.S_IRUSR | stat.S_IXUSR


def estimate_disk_usage(length: int) -> int:
    """Return how much a file of this length counts against the quota."""
    return max(1, -(-length // ENTRY_BYTES)) * ENTRY_BYTES


def estimate_freed_bytes(path: str) -> int:
    with suppress(OSError):
        status = os.lstat(path)
        return max(status.st_blocks * 512, ENTRY_BYTES) if status.st_nlink == 1 else 0
    return 0


class UsageScan:
    """One scan of a session's files. The results are in the attributes once `steps` is exhausted.

    `own` totals the session's own folders. Borrowed folders are host folders that the session may write to,
    and `added` totals only their files that have changed since `started_at`.
    """

    def __init__(
        self,
        own: list[str],
        borrowed: list[str],
        *,
        started_at: float,
        recent_from: float,
        release: bool,
        unlock: bool,
    ) -> None:
        """Prepare a scan.

        With `release`, the scan frees the space that recent files have preallocated and not written. With
        `unlock`, it makes an unreadable folder readable while it scans inside.
        """
        self.own = self.added = 0
        self.recent = 0
        """The bytes in files that have changed since `recent_from`."""
        self.preallocated = 0
        """The part of `recent` that `fallocate` has reserved and nothing has written."""
        self.is_complete = True
        self._roots = {os.path.realpath(it): it in own for it in (*own, *borrowed)}
        self._started_at = started_at
        self._recent_from = recent_from
        self._release = release
        self._unlock = unlock
        self._counted: set[tuple[int, int]] = set()
        self._boundaries: set[tuple[int, int]] = set()
        self._modes: dict[int, int] = {}

    def steps(self) -> Iterator[None]:
        """Run the scan, yielding after each entry so that the caller can do other work."""
        for root in self._roots:
            with suppress(OSError):
                self._boundaries.add(_file_id(os.stat(root)))
        devices = {device for device, _ in self._boundaries}
        inside = tuple(os.path.join(root, "") for root in self._roots)
        for path in (it for it in list_mount_points() if it.startswith(inside)):
            # A writable mount of the same disk, such as an image's volume, is counted.
            with suppress(OSError):
                if os.stat(path).st_dev not in devices or os.statvfs(path).f_flag & os.ST_RDONLY:
                    self._boundaries.add(_file_id(os.stat(path)))
        for root, is_own in self._roots.items():
            try:
                for folder, name, status in walk_tree(root, self._open_folder, lambda _: None):
                    if self._modes:
                        self._restore_mode(name, folder, status)
                    if is_own or status.st_ctime >= self._started_at:
                        self._count(name, folder, status, is_own=is_own)
                    yield
                self._restore_mode(root, None, os.stat(root))
            except OSError as error:  # unless the root itself failed, a folder changed during the walk
                self.is_complete &= error.filename == root
        yield from self._count_deleted_files(devices)

    def _count_deleted_files(self, devices: set[int]) -> Iterator[None]:
        """Count deleted files that are still open, because they still occupy their space."""
        for pid in process_tree.list_descendants():
            with suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        status = os.stat(f"/proc/{pid}/fd/{number}")
                        if not status.st_nlink and status.st_dev in devices:
                            self._count(f"/proc/{pid}/fd/{number}", None, status, is_own=True)
                    yield

    def _count(self, name: str, folder: int | None, status: os.stat_result, *, is_own: bool) -> None:
        size = max(status.st_blocks * 512, ENTRY_BYTES)
        if status.st_nlink != 1 and not stat.S_ISDIR(status.st_mode):
            if _file_id(status) in self._counted:
                return
            self._counted.add(_file_id(status))
        if status.st_ctime >= self._recent_from:
            if size > ENTRY_BYTES * 16 and stat.S_ISREG(status.st_mode):
                with suppress(OSError):
                    preallocated = _count_preallocated(name, folder, size)
                    if preallocated and self._release:
                        size = _release(name, folder)
                    else:
                        self.preallocated += preallocated
            self.recent += size
        if is_own:
            self.own += size
        else:
            self.added += size

    def _open_folder(self, name: str, parent: int | None) -> int:
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if parent is not None and _file_id(status) in self._boundaries:
            raise OSError(errno.EXDEV, "It is a mount point, or is counted by itself")
        # A session must not be able to hide files by removing its own permission to read a folder.
        is_locked = status.st_mode & _READABLE != _READABLE and stat.S_ISDIR(status.st_mode)
        if self._unlock and is_locked and not os.access(name, os.R_OK | os.X_OK, dir_fd=parent):
            os.chmod(name, stat.S_IMODE(status.st_mode) | _READABLE, dir_fd=parent)
            self._modes[status.st_ino] = stat.S_IMODE(status.st_mode)
        return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)

    def _restore_mode(self, name: str, folder: int | None, status: os.stat_result) -> None:
        if (mode := self._modes.pop(status.st_ino, None)) is not None:
            with suppress(OSError):
                if stat.S_IMODE(os.stat(name, dir_fd=folder).st_mode) == mode | _READABLE:
                    os.chmod(name, mode, dir_fd=folder)


def _file_id(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _iter_holes(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each range of a file that was never written."""
    size, end = os.fstat(fd).st_size, 0
    while end < size and (start := os.lseek(fd, end, os.SEEK_HOLE)) < size:
        try:
            end = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            end = size
        yield start, end


def _count_preallocated(name: str, folder: int | None, occupied: int) -> int:
    """Return a file's allocated but unwritten bytes, or 0 unless they are most of the file.

    Some file systems allocate ahead of an ordinary writer, and that should not count.
    """
    fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
    try:
        written = os.fstat(fd).st_size - sum(end - start for start, end in _iter_holes(fd))
    finally:
        os.close(fd)
    return occupied - written if occupied > 2 * written + 16 * ENTRY_BYTES else 0


def _release(name: str, folder: int | None) -> int:
    """Free the unwritten ranges of a file, without changing its contents.

    Return the space that it then takes.
    """
    import ctypes
    import fcntl
    import signal

    punch_hole_and_keep_size = 3
    libc = ctypes.CDLL(None)
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    fd = os.open(name, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    try:
        # The kernel refuses a file lease while another process has the file open, and blocks new opens while
        # it is held.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        for start, end in list(_iter_holes(fd)):
            fallocate(fd, punch_hole_and_keep_size, ctypes.c_int64(start), ctypes.c_int64(end - start))
        os.ftruncate(fd, os.fstat(fd).st_size)  # this frees the space that was preallocated past the end
        return max(os.fstat(fd).st_blocks * 512, ENTRY_BYTES)
    finally:
        os.close(fd)
