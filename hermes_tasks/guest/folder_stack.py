"""Moves through a tree by descriptors, so that no symlink is followed and no path is too long."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

READ, WRITE = os.R_OK | os.X_OK, os.R_OK | os.W_OK | os.X_OK
"""The kinds of access to a folder."""
_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MAX_OPEN_LEVELS = 32
_CLOSED = -1


class _Level:
    def __init__(self, name: bytes, fd: int, status: os.stat_result, is_unlocked: bool) -> None:
        self.name = name
        self.fd = fd
        self.status = status
        self.is_unlocked = is_unlocked
        self.on_leave: Callable[[int], object] | None = None


class FolderStack:
    """The folders from `root` down to the current one, whose descriptor is `fd`.

    With `may_unlock`, a folder of this user that lacks the permissions for `access` has them while entered.
    If a deep folder is moved away while one inside it is current, it gets an `fd` on which every call fails.
    """

    def __init__(
        self, root: bytes, access: int, *, parent: int | None = None, may_unlock: bool = True
    ) -> None:
        self.fd = _CLOSED
        self._parent = parent
        self.depth = -1
        """The depth of the entries in the current folder. Those in the root have 0."""
        self._access = access
        self._may_unlock = may_unlock
        self._levels: list[_Level] = []
        self.root_status = self.enter(root)

    def __enter__(self) -> FolderStack:
        return self

    def __exit__(self, *_: object) -> None:
        while self._levels:
            self._levels[-1].on_leave = None
            self._leave()

    @property
    def device(self) -> int:
        return self._levels[-1].status.st_dev

    def enter(self, name: bytes, on_leave: Callable[[int], object] | None = None) -> os.stat_result:
        """Make a folder in the current one current, and return its status.

        `on_leave` is called with its descriptor when `leave_to` leaves it.
        """
        parent, bits = self.fd if self._levels else self._parent, self._access << 6
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        is_unlocked = (
            self._may_unlock
            and status.st_mode & bits != bits
            and status.st_uid == os.geteuid()
            and not os.access(name, self._access, dir_fd=parent)
        )
        if is_unlocked:
            change_mode(name, parent, status.st_mode | stat.S_IRWXU)
        try:
            fd = _open_searchable(name, parent)
        except OSError:
            if is_unlocked:
                change_mode(name, parent, status.st_mode)
            raise
        if len(self._levels) > _MAX_OPEN_LEVELS:
            os.close(self.fd)
            self._levels[-1].fd = _CLOSED
        self._levels.append(_Level(name, fd, status, is_unlocked))
        self._levels[-1].on_leave, self.fd, self.depth = on_leave, fd, self.depth + 1
        return status

    def leave_to(self, depth: int) -> None:
        while self.depth > depth:
            self._leave()

    def _leave(self) -> None:
        level = self._levels.pop()
        self.depth -= 1
        if self._levels:
            if self._levels[-1].fd == _CLOSED:
                self._levels[-1].fd = self._reopen(level.fd)
            self.fd = self._levels[-1].fd
        try:
            # A mode that somebody has set in the meantime is kept.
            with suppress(OSError):
                if level.is_unlocked and os.fstat(level.fd).st_mode == level.status.st_mode | stat.S_IRWXU:
                    os.fchmod(level.fd, stat.S_IMODE(level.status.st_mode))
            if level.on_leave is not None:
                level.on_leave(level.fd)
        finally:
            if level.fd != _CLOSED:
                os.close(level.fd)

    def _reopen(self, child: int) -> int:
        """Open the current folder again: as the parent of `child` or, if that was moved, by its name."""
        with suppress(OSError):
            if os.path.samestat(os.stat("..", dir_fd=child), self._levels[-1].status):
                return os.open("..", _FLAGS, dir_fd=child)
        fd = os.dup(self._levels[_MAX_OPEN_LEVELS - 1].fd)
        for level in self._levels[_MAX_OPEN_LEVELS:]:
            try:
                inner = os.open(level.name, _FLAGS, dir_fd=fd)
            except OSError:
                return _CLOSED
            finally:
                os.close(fd)
            fd = inner
        return fd


def _open_searchable(name: bytes, parent: int | None) -> int:
    fd = os.open(name, _FLAGS, dir_fd=parent)
    try:
        os.stat(".", dir_fd=fd)
    except OSError:
        os.close(fd)
        raise
    return fd


def list_names(folder: int) -> Iterator[bytes]:
    return iter(sorted(map(os.fsencode, os.listdir(folder))))


def open_file(
    name: bytes, folder: int, status: os.stat_result, *, may_unlock: bool = True
) -> tuple[int, bool]:
    """Open a file to read it. Return its descriptor, and whether its mode had to be changed for a moment."""
    try:
        return os.open(name, _FILE_FLAGS, dir_fd=folder), False
    except PermissionError:
        if not may_unlock or status.st_uid != os.geteuid() or status.st_mode & stat.S_IRUSR:
            raise
    change_mode(name, folder, status.st_mode | stat.S_IRUSR)
    try:
        return os.open(name, _FILE_FLAGS, dir_fd=folder), True
    finally:
        change_mode(name, folder, status.st_mode)


def change_mode(name: bytes, parent: int | None, mode: int) -> None:
    """Set the mode of a file or a folder, without following a symlink that has replaced it."""
    if not hasattr(os, "O_PATH"):
        os.chmod(name, stat.S_IMODE(mode), dir_fd=parent, follow_symlinks=False)
        return
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if stat.S_ISLNK(os.fstat(handle).st_mode):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode))
    finally:
        os.close(handle)
