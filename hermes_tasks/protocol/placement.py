"""Decides where a transfer's copy goes, and moves it there from its staging folder.

Symlinks are followed in the path that the caller gave. At and below the copy's own name, none is.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress

from .archive import ArchiveError, build_os_error


class Overlap:
    """What exists both in a staged copy and at its target."""

    def __init__(self) -> None:
        self.folders: list[tuple[str, int]] = []
        """The folders that will be merged into, each with the modification time that was sent for it."""
        self.files: list[str] = []
        """The regular files that will be replaced."""


def get_copy_name(source: str) -> str:
    """Return the name that the copy of `source` gets.

    An empty name means to copy only a folder's contents.
    """
    path = source.rstrip("/")
    name = os.path.basename(path)
    return "" if name in (".", "..") or path == "~" else name


def names_folder(path: str) -> bool:
    """Return whether `path` is a folder, or is spelled so that it can only be one."""
    return os.path.basename(path) in ("", ".", "..") or os.path.isdir(path)


def resolve_target(destination: str, name: str) -> str:
    """Return the path of the copy. Symlinks are followed in its folders, but not at the copy's own name."""
    if not name:
        return _resolve_folder(destination)
    folder, last = (destination, name) if names_folder(destination) else os.path.split(destination)
    return os.path.join(_resolve_folder(folder), last)


def _resolve_folder(folder: str) -> str:
    """Resolve a folder that may be missing. Like `mkdir -p`, refuse to create one through a dangling link."""
    existing = folder.rstrip("/")
    while existing not in ("", "/") and not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if existing:
        os.stat(existing)
    return os.path.realpath(folder)


def find_staging_parent(target: str) -> str:
    """Return the nearest existing folder on the target's file system.

    If the target is a folder, that is the target itself, because its parent may not be writable.
    """
    near = target if is_real_folder(target) else os.path.dirname(target)
    while not os.path.lexists(near):
        near = os.path.dirname(near)
    return near


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def check_kinds(is_folder: bool, target: str) -> int:
    """Raise an error if the existing `target` cannot be replaced or merged into. Return its mode."""
    mode = os.lstat(target).st_mode
    if is_folder and not stat.S_ISDIR(mode):
        kind = "is not a folder but a link" if stat.S_ISLNK(mode) else "is not a folder"
        raise ArchiveError(f"{target} {kind}, so a folder cannot take its place.", errno.ENOTDIR)
    if stat.S_ISDIR(mode) and not is_folder:
        raise ArchiveError(f"{target} is a folder, so a file cannot take its place.", errno.EISDIR)
    if not (is_folder or stat.S_ISLNK(mode) or stat.S_ISREG(mode)):
        raise ArchiveError(f"{target} is a pipe, a socket or a device, and is not replaced.", errno.EINVAL)
    if is_folder and not os.access(target, os.W_OK | os.X_OK):
        raise build_os_error(errno.EACCES, target)
    return mode


def compare(staged: str, target: str) -> Overlap:
    """Return what a staged copy shares with `target`. Raise an error if any of that cannot be replaced."""
    overlap = Overlap()
    pairs = [(staged, target)]
    while pairs:
        new, old = pairs.pop()
        if not os.path.lexists(old):
            continue
        info = os.lstat(new)
        mode = check_kinds(stat.S_ISDIR(info.st_mode), old)
        if stat.S_ISREG(mode):
            overlap.files.append(old)
        elif stat.S_ISDIR(mode):
            overlap.folders.append((old, info.st_mtime_ns))
            pairs += [(os.path.join(new, it), os.path.join(old, it)) for it in _list_staged_folder(new)]
    return overlap


def move(new: str, target: str) -> None:
    """Move a staged file or folder to `target`, merging into folders that already exist."""
    info = os.lstat(new)
    if not stat.S_ISDIR(info.st_mode):
        if stat.S_ISREG(info.st_mode) and os.path.lexists(target):
            with suppress(PermissionError), open(new, "rb", 0) as file:
                # Without fsync, a power cut could lose both the old and the new content.
                os.fsync(file.fileno())
        os.replace(new, target)
    elif is_real_folder(target):
        for name in _list_staged_folder(new):
            move(os.path.join(new, name), os.path.join(target, name))
    else:
        os.chmod(new, 0o700)  # moving a folder needs write permission on it
        os.rename(new, target)
        os.chmod(target, stat.S_IMODE(info.st_mode))
        set_mtime(target, info.st_mtime_ns)


def set_mtime(path: str, mtime_ns: int) -> None:
    """Set a modification time if the file system and the owner allow it. A symlink is not followed."""
    with suppress(OSError, NotImplementedError):
        os.utime(path, ns=(time.time_ns(), mtime_ns), follow_symlinks=False)


def copy_attributes(path: str, old: os.stat_result, replacement: str) -> None:
    """Give `replacement` the owner, the mode and the extended attributes of the file at `path`."""
    for owner in (old.st_uid, -1):
        with suppress(PermissionError):
            os.chown(replacement, owner, old.st_gid)
    os.chmod(replacement, stat.S_IMODE(old.st_mode))
    with suppress(OSError, AttributeError):  # ACLs are extended attributes, on systems that have them
        for name in os.listxattr(path):
            os.setxattr(replacement, name, os.getxattr(path, name))


def _list_staged_folder(folder: str) -> list[str]:
    """List a staged folder, whatever mode it was sent with."""
    os.chmod(folder, 0o700)
    return os.listdir(folder)
