"""Moves, copies and removes a tree's entries, and sets their attributes. No symlink is followed."""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress
from functools import partial

from ..protocol.trees import CHUNK_BYTES
from .file_ranges import iter_data_ranges, read_range, write_range
from .folder_stack import READ, WRITE, FolderStack, change_mode, list_names, open_file
from .tree_scan import TreeRoot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Attributes = tuple[int, int, int, int]
    """The mode, the owner, the group and the modification time."""

UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
"""What a file system answers if it lacks a feature."""
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


def get_attributes(status: os.stat_result) -> Attributes:
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, status.st_mtime_ns


def set_attributes(
    root: TreeRoot,
    name: bytes | int,
    folder: int | None,
    new: Attributes,
    old: Attributes | None = None,
    *,
    is_symlink: bool = False,
) -> None:
    """Set those attributes of an entry or a descriptor that differ from `old`. No symlink is followed.

    A time or an owner is left as it is if this user or this file system cannot set it.
    """
    mode, uid, gid, mtime = new
    where: dict[str, Any] = {} if isinstance(name, int) else {"dir_fd": folder, "follow_symlinks": False}
    needs_mode = not is_symlink and (old is None or mode != old[0])
    if root.keeps_owners and (old is None or (uid, gid) != old[1:3]):
        needs_mode = not is_symlink  # a change of owner clears the set-user-ID bit
        with suppress(OSError):
            os.chown(name, uid, gid, **where)
    try:
        if old is None or mtime != old[3]:
            with suppress(PermissionError):
                os.utime(name, ns=(time.time_ns(), mtime), **where)
        if needs_mode and isinstance(name, int):
            os.fchmod(name, mode)
        elif needs_mode and isinstance(name, bytes):
            change_mode(name, folder, mode)
    except OSError as error:
        if error.errno == errno.EPERM and old is not None:  # it belongs to another user
            raise
        if error.errno not in UNSUPPORTED:
            raise


def move(root: TreeRoot, name: bytes, folder: int, new_name: bytes, new_folder: int) -> None:
    """Rename an entry, or else copy and remove it.

    Renaming is refused for an image's folder on overlayfs, between btrfs subvolumes, and by early Landlock.
    """
    try:
        _rename(name, folder, new_name, new_folder)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.ENOSYS):
            raise
        copy(root, name, folder, new_name, new_folder)
        remove(name, folder)


def _rename(name: bytes, folder: int, new_name: bytes, new_folder: int) -> None:
    try:
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
        return
    except PermissionError:
        mode = os.lstat(name, dir_fd=folder).st_mode
        if not stat.S_ISDIR(mode) or mode & stat.S_IWUSR:
            raise
    change_mode(name, folder, mode | stat.S_IWUSR)  # moving a folder needs write permission on it
    try:
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
        name, folder = new_name, new_folder
    finally:
        change_mode(name, folder, mode)


def copy(root: TreeRoot, name: bytes, folder: int, new_name: bytes, new_folder: int) -> None:
    """Copy an entry with all that it holds, except sockets. If that fails, leave nothing of the copy."""
    try:
        if _copy_one(root, name, folder, new_name, new_folder):
            _copy_contents(root, name, folder, new_name, new_folder)
    except OSError as error:
        if error.errno != errno.EEXIST:
            with suppress(OSError):
                remove(new_name, new_folder)
        raise


def _copy_contents(root: TreeRoot, name: bytes, folder: int, new_name: bytes, new_folder: int) -> None:
    def finish(status: os.stat_result, fd: int) -> None:
        set_attributes(root, fd, None, get_attributes(status))

    with FolderStack(name, READ, parent=folder) as old, FolderStack(
        new_name, WRITE, parent=new_folder
    ) as new:
        levels = [list_names(old.fd)]
        while levels:
            old.leave_to(len(levels) - 1)
            new.leave_to(len(levels) - 1)
            if (inner := next(levels[-1], None)) is None:
                levels.pop()
            elif _copy_one(root, inner, old.fd, inner, new.fd):
                new.enter(inner, partial(finish, old.enter(inner)))
                levels.append(list_names(old.fd))
        finish(old.root_status, new.fd)


def _copy_one(root: TreeRoot, name: bytes, folder: int, new_name: bytes, new_folder: int) -> bool:
    """Copy an entry. If it is a folder, only create an empty one, and return True."""
    status = os.lstat(name, dir_fd=folder)
    is_symlink = stat.S_ISLNK(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(new_name, 0o700, dir_fd=new_folder)
        return True
    if is_symlink:
        os.symlink(os.readlink(name, dir_fd=folder), new_name, dir_fd=new_folder)
    elif stat.S_ISFIFO(status.st_mode):
        os.mkfifo(new_name, 0o600, dir_fd=new_folder)
    elif stat.S_ISREG(status.st_mode):
        source, _ = open_file(name, folder, status)
        with open(source, "rb", 0), open(
            os.open(new_name, NEW_FILE, 0o600, dir_fd=new_folder), "wb", 0
        ) as file:
            for start, end in iter_data_ranges(source, status):
                for offset in range(start, end, CHUNK_BYTES):
                    write_range(
                        file.fileno(), offset, read_range(source, offset, min(CHUNK_BYTES, end - offset))
                    )
            file.truncate(status.st_size)
    else:
        return False
    set_attributes(root, new_name, new_folder, get_attributes(status), is_symlink=is_symlink)
    return False


def remove(name: bytes, folder: int) -> None:
    """Remove an entry with all that it holds, whatever its modes."""
    if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        os.unlink(name, dir_fd=folder)
        return
    with FolderStack(name, WRITE, parent=folder) as stack:
        levels = [(name, list_names(stack.fd))]
        while (inner := next(levels[-1][1], None)) is not None or len(levels) > 1:
            if inner is None:
                stack.leave_to(stack.depth - 1)
                os.rmdir(levels.pop()[0], dir_fd=stack.fd)
            elif stat.S_ISDIR(os.lstat(inner, dir_fd=stack.fd).st_mode):
                stack.enter(inner)
                levels.append((inner, list_names(stack.fd)))
            else:
                os.unlink(inner, dir_fd=stack.fd)
    os.rmdir(name, dir_fd=folder)
