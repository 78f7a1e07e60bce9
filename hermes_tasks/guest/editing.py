"""The guest's part of a file edit: it loads the files, and later applies the worker's changes atomically.

The worker plans the edit in between. A stamp (inode, size and mtime) detects a file that changed meanwhile.
"""

from __future__ import annotations

import errno
import io
import os
from contextlib import ExitStack, suppress

from ..protocol.folders import find_missing_folders
from ..protocol.placement import copy_attributes, names_folder
from . import mounted_files
from .path_guard import resolve_parent
from .reading import open_regular
from .requests import RequestError
from .text import SNIFF_BYTES, detect_encoding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def load(path: str, max_bytes: int) -> dict[str, Any]:
    """Return a path's location, link target and stamp, and up to `max_bytes` of the file if it exists."""
    if names_folder(path):
        raise RequestError(f"{path} is a directory.")
    metadata: dict[str, Any] = {
        "path": resolve_parent(path),
        "target": os.path.realpath(path),
        "stamp": _read_stamp(path),
    }
    if metadata["stamp"] is not None:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(max(min(max_bytes, size or max_bytes), SNIFF_BYTES))
            metadata.update(size=size, data=data[:max_bytes], encoding=detect_encoding(data))
    return metadata


def commit(steps: list[dict[str, Any]], stamps: dict[str, Any], workspace: str) -> EditTransaction:
    """Apply `steps`, with the writes last. Fail if a file in `stamps` has changed since it was loaded."""
    for path, stamp in stamps.items():
        if _read_stamp(path) != stamp:
            raise RequestError(f"{path} changed during the edit, so nothing was written. Try again.")
    with EditTransaction(workspace) as transaction:
        for step in steps:
            if step["action"] == "move":
                transaction.move(step["path"], step["to"])
            elif step["action"] == "delete":
                transaction.delete(step["path"])
        transaction.repair_moved_links()
        writes = [step for step in steps if step["action"] == "write"]
        for step in writes:
            transaction.write(step["path"], step["data"], last=step is writes[-1])
    for step in steps:
        drop_bytecode(step.get("to", step["path"]))
    return transaction


class EditTransaction:
    """Changes files one at a time, each atomically, and rolls all changes back if the block raises."""

    def __init__(self, workspace: str) -> None:
        self.dirs_created = False
        self.notices: list[str] = []
        self._workspace = workspace
        self._undo = ExitStack()
        self._backups: list[str] = []
        self._origins: dict[str, str] = {}

    def __enter__(self) -> EditTransaction:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._undo.close()
        else:
            for backup in self._backups:
                os.unlink(backup)

    def write(self, path: str, data: bytes, *, last: bool) -> None:
        """Replace or create a file. The `last` write needs no backup, because nothing after it can fail."""
        self._make_parents(path)
        old = os.stat(path) if os.path.exists(path) else None
        if old is not None and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "The file is read-only", path)
        try:
            self._replace(path, data, old, last=last)
        except OSError:
            if old is None or path not in mounted_files.list_mount_points():
                raise
            self._write_in_place(path, data)
        else:
            if old is not None and old.st_nlink > 1:
                self.notices.append(
                    f"{path} was one of {old.st_nlink} hard links to a file. It is now a separate file, "
                    "and the other links keep the old content."
                )

    def _write_in_place(self, path: str, data: bytes) -> None:
        # Prefer the workspace for the backup, because it outlasts a container.
        backup = mounted_files.back_up(path, [self._workspace, "/tmp"])
        self._backups.append(backup)
        self._undo.callback(mounted_files.restore, backup, path)
        mounted_files.overwrite(path, io.BytesIO(data))

    def _replace(self, path: str, data: bytes, old: os.stat_result | None, *, last: bool) -> None:
        temporary = _make_sibling_path(path)
        try:
            # Keep the new file private until it gets the old file's mode, which may be stricter than the
            # default.
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb"
            ) as file:
                file.write(data)
                if old is not None:  # without fsync, a power cut could lose both the old and the new content
                    file.flush()
                    os.fsync(file.fileno())
            if old is not None:
                copy_attributes(path, old, temporary)
                if not last:
                    self._keep_backup(path)
            os.replace(temporary, path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(temporary)
            raise OSError(error.errno, error.strerror, path) from None
        if old is None:
            self._undo.callback(os.unlink, path)

    def move(self, path: str, to: str) -> None:
        self._rename(path, to)
        self._origins[to] = self._origins.pop(path, path)

    def delete(self, path: str) -> None:
        self._origins.pop(path, None)
        self._backups.append(_make_sibling_path(path))
        self._rename(path, self._backups[-1])

    def repair_moved_links(self) -> None:
        """Rewrite each relative symlink that was moved, so that it still points to the same file."""
        moved = {origin: path for path, origin in self._origins.items()}
        for origin, path in moved.items():
            text = os.readlink(path) if os.path.islink(path) else "/"
            if not os.path.isabs(text):
                intended = _resolve_link_text(origin, text)
                intended = moved.get(intended, intended)
                if _resolve_link_text(path, text) != intended:
                    self.delete(path)
                    os.symlink(os.path.relpath(intended, os.path.dirname(path)), path)
                    self._undo.callback(os.unlink, path)

    def _rename(self, path: str, to: str) -> None:
        self._make_parents(to)
        if os.path.lexists(to):
            raise FileExistsError(errno.EEXIST, "File exists", to)
        os.rename(path, to)
        self._undo.callback(os.rename, to, path)

    def _keep_backup(self, path: str) -> None:
        backup = _make_sibling_path(path)
        try:
            os.link(path, backup)
        except OSError:  # a file system without hard links
            os.rename(path, backup)
        self._backups.append(backup)
        self._undo.callback(_restore, backup, path)

    def _make_parents(self, path: str) -> None:
        for folder in find_missing_folders(os.path.dirname(path)):
            os.mkdir(folder)
            self._undo.callback(os.rmdir, folder)
            self.dirs_created = True


def _read_stamp(path: str) -> list[int] | None:
    try:
        info = os.stat(path)
    except FileNotFoundError:
        return None
    return [info.st_ino, info.st_size, info.st_mtime_ns]


def _make_sibling_path(path: str) -> str:
    return mounted_files.make_temporary_path(os.path.dirname(path))


def _resolve_link_text(link: str, text: str) -> str:
    """Return the path that a symlink at `link` with this text points to, without following it further."""
    return resolve_parent(os.path.join(os.path.dirname(link), text))


def _restore(backup: str, path: str) -> None:
    os.replace(backup, path)
    with suppress(FileNotFoundError):  # renaming a hard link onto another link to the same file leaves both
        os.unlink(backup)


def drop_bytecode(path: str) -> None:
    """Delete a module's cached bytecode.

    Python validates it by size and mtime in whole seconds, so a run right after an edit could use the old
    code.
    """
    folder, name = os.path.split(path)
    if name.endswith(".py"):
        with suppress(OSError), os.scandir(os.path.join(folder, "__pycache__")) as entries:
            for entry in entries:
                if entry.name.startswith(name[:-2]) and entry.name.endswith(".pyc"):
                    os.unlink(entry.path)
