"""Writes in place to a file that is a mount point, because no other file can be renamed over it."""

from __future__ import annotations

import errno
import os
import re
from contextlib import ExitStack, suppress

from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO, Iterable


def list_mount_points() -> set[str]:
    """Return all mount points. `os.path.ismount` would miss a bind mount from the same file system."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        escaped = [line.split(b" ")[4] for line in mounts]
        paths = (re.sub(rb"\\(\d{3})", lambda it: bytes([int(it[1], 8)]), path) for path in escaped)
        return set(map(os.fsdecode, paths))
    return set()


def make_temporary_path(folder: str) -> str:
    return os.path.join(folder, f".hermes-{os.urandom(6).hex()}.tmp")


def back_up(path: str, folders: Iterable[str]) -> str:
    """Copy a file into the first writable folder of `folders`, and return the copy's path."""
    import shutil

    for backup in map(make_temporary_path, folders):
        try:
            fd = os.open(backup, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(fd, "wb") as copy, open(path, "rb") as file:
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(fd)
        except OSError:
            with suppress(OSError):
                os.unlink(backup)
        else:
            return backup
    raise RequestError(f"{path} is a mount point and no backup of it could be made, so it was not written.")


def overwrite(path: str, content: BinaryIO) -> None:
    import shutil

    try:
        with open(path, "r+b") as file:
            # Write the part past the old end first, so that a full disk fails before any old byte is
            # overwritten.
            for start in (file.seek(0, os.SEEK_END), 0):
                content.seek(file.seek(start))
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def overwrite_all(pairs: list[tuple[str, str]], backups_in: str) -> None:
    """Copy each `(source, destination)` pair in place. If one fails, restore all the destinations."""
    backups = []
    with ExitStack() as undo:
        for source, path in pairs:
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, "The file is read-only", path)
            backups.append(back_up(path, [backups_in, "/tmp"]))
            undo.callback(restore, backups[-1], path)
            with open(source, "rb") as content:
                overwrite(path, content)
        undo.pop_all()
    for backup in backups:
        os.unlink(backup)


def restore(backup: str, path: str) -> None:
    """Copy a backup's content back, and remove the backup. If the copy fails, the backup is kept."""
    import shutil

    try:
        with open(backup, "rb") as copy, open(path, "r+b") as file:
            shutil.copyfileobj(copy, file)
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        raise RequestError(
            f"The write failed, and {path} could not be restored ({error.strerror}). "
            f"Its old content is in {backup}."
        ) from None
    os.unlink(backup)
