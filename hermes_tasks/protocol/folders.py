"""Walks, creates and removes folder trees of any depth.

`os.walk`, `os.makedirs` and `shutil.rmtree` are recursive, and fail on a tree that one command can create.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

_FOLDER_FLAGS = os.O_DIRECTORY | os.O_NOFOLLOW


def stat_tree(root: str) -> Iterator[os.stat_result]:
    """Yield the status of everything below `root`, following no symlinks and skipping what is unreadable."""
    with suppress(OSError):
        for _, _, status in walk_tree(os.path.realpath(root), _open_folder, lambda _: None):
            yield status


def list_folder(folder: str) -> list[str]:
    """Return the names in a folder, or none if it is missing. An unreadable folder raises `OSError`."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def get_latest_mtime(workspace: str) -> float:
    """Return the latest mtime of a folder and everything in it, or 0 if the folder is empty or missing.

    Times in the future are ignored, because they come from unpacked archives and not from changes.
    """
    latest = time.time() + 60
    times = (it.st_mtime if it.st_mtime < latest else 0.0 for it in stat_tree(workspace))
    newest = max(times, default=None)
    if newest is None:
        return 0.0
    with suppress(OSError):
        if newest < (own := os.stat(workspace).st_mtime) < latest:
            return own
    return newest


def remove_tree(root: str | os.PathLike[str]) -> None:
    """Remove `root` and everything in it, whatever the permissions, following no symlinks.

    A missing `root` is not an error. If something cannot be removed, remove the rest and raise an `OSError`
    that names only `root`.
    """
    path = os.fspath(root)
    errors: list[OSError] = []

    def record_error(error: OSError) -> None:
        if not (errors or isinstance(error, FileNotFoundError)):
            errors.append(error)

    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        for folder, name, status in walk_tree(path, _open_for_removal, record_error):
            try:
                if stat.S_ISDIR(status.st_mode):
                    os.rmdir(name, dir_fd=folder)
                else:
                    os.unlink(name, dir_fd=folder)
            except OSError as error:
                record_error(error)
        os.rmdir(path)
    except OSError as error:
        record_error(error)
    if errors and os.path.lexists(path):
        raise OSError(errors[0].errno, errors[0].strerror, path)


def find_missing_folders(path: str) -> list[str]:
    """Return the folders that must be created for `path` to exist as a folder, outermost first."""
    missing = []
    while path and not os.path.isdir(path):
        missing.append(path)
        path = os.path.dirname(path)
    return missing[::-1]


def make_folders(path: str) -> None:
    """Create a folder and its missing parents."""
    for folder in find_missing_folders(path):
        try:
            os.mkdir(folder)
        except FileExistsError:
            if folder == path and not os.path.isdir(folder):
                raise


def walk_tree(
    root: str, open_folder: Callable[[str, int | None], int], on_error: Callable[[OSError], None]
) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield each entry as its parent's descriptor, its name and its status, with contents first.

    The walk keeps one folder open and climbs back through `..`, so neither the limit on open descriptors nor
    the limit on a path's length applies.
    """
    folder = open_folder(root, None)
    try:
        levels = [("", os.fstat(folder), os.listdir(folder))]
        while levels[-1][2] or len(levels) > 1:
            if not levels[-1][2]:
                name, status, _ = levels.pop()
                folder = _replace_fd(folder, _open_folder("..", folder))
                if not os.path.samestat(os.fstat(folder), levels[-1][1]):
                    raise OSError(errno.ESTALE, "A folder was moved during the walk")
                yield folder, name, status
                continue
            name = levels[-1][2].pop()
            try:
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            except OSError as error:
                on_error(error)
                continue
            if stat.S_ISDIR(status.st_mode):
                try:
                    inner, names = _list_entered_folder(open_folder(name, folder))
                except OSError as error:
                    on_error(error)
                else:
                    folder = _replace_fd(folder, inner)
                    levels.append((name, os.fstat(folder), names))
                    continue
            yield folder, name, status
    finally:
        os.close(folder)


def _list_entered_folder(folder: int) -> tuple[int, list[str]]:
    try:
        os.stat("..", dir_fd=folder)  # without search permission, the walk could not climb back out
        return folder, os.listdir(folder)
    except OSError:
        os.close(folder)
        raise


def _replace_fd(old: int, new: int) -> int:
    os.close(old)
    return new


def _open_folder(name: str, parent: int | None) -> int:
    return os.open(name, os.O_RDONLY | _FOLDER_FLAGS, dir_fd=parent)


def _open_for_removal(name: str, parent: int | None) -> int:
    if os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        with suppress(OSError):  # another user's folder may still be accessible
            _unlock(name, parent)
    return _open_folder(name, parent)


def _unlock(name: str, parent: int | None) -> None:
    """Give the owner full access to a folder, without following a symlink that has replaced it."""
    if not hasattr(os, "O_PATH"):
        os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)
        return
    handle = os.open(name, os.O_PATH | _FOLDER_FLAGS, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{handle}", stat.S_IRWXU)
    finally:
        os.close(handle)
