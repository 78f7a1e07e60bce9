"""Unpacks an upload whose destination is a mount point or contains mount points."""

from __future__ import annotations

import errno
import os

from ..protocol.archive import ArchiveError
from ..protocol.folders import remove_tree
from ..protocol.placement import Overlap, copy_attributes, is_real_folder, move, set_mtime
from ..protocol.unpacking import Unpacker
from . import mounted_files
from .editing import drop_bytecode
from .requests import RequestError


class MountAwareUnpacker(Unpacker):
    """An `Unpacker` that overwrites mounted files in place, and never renames across a mount."""

    def _choose_staging_parent(self, near: str) -> str:
        self._mounts = self._find_fixed_paths()
        is_mounted_file = self.target in self._mounts and os.path.isfile(self.target)
        if is_mounted_file and not os.access(near, os.W_OK):
            return os.environ.get("TMPDIR") or "/tmp"
        return near

    def _find_fixed_paths(self) -> set[str]:
        """Return the paths that a rename cannot replace."""
        return mounted_files.list_mount_points()

    def _move_into_place(self, overlap: Overlap) -> None:
        for path in overlap.files:
            drop_bytecode(path)
        if self._is_content_only and overlap.files:
            copy_attributes(self.target, os.stat(self.target), self._staged_path)
        parts = self._split_at_mounts()
        in_place = [(new, target) for new, target in parts if target in self._mounts and os.path.isfile(new)]
        try:
            mounted_files.overwrite_all(in_place, backups_in=os.path.dirname(self._staging_folders[0]))
        except RequestError as error:
            raise ArchiveError(str(error)) from None
        for new, target in parts:
            if (new, target) in in_place:
                set_mtime(target, os.stat(new).st_mtime_ns)
            else:
                move(new, target)

    def _split_at_mounts(self) -> list[tuple[str, str]]:
        """Split the staged copy into one part for each mount point, and return each part with its target.

        A rename can neither cross nor replace a mount, so a folder's part is staged again inside its own
        mount.
        """
        parts: list[tuple[str, str]] = []
        inside = os.path.join(self.target, "")
        for mount in sorted((it for it in self._mounts if it.startswith(inside)), reverse=True):
            new = os.path.join(self._staged_path, mount[len(inside) :])
            is_visible = mount != inside and os.path.lexists(new) and os.path.exists(mount)
            if not is_visible or os.path.realpath(mount) != mount:  # a later mount may hide this one
                continue
            if is_real_folder(new):
                part = self._new_staged_path(mount)
                _copy_tree(new, part, mount)
                remove_tree(new)
            elif os.path.islink(new):
                raise ArchiveError(f"{mount} is a mount point, so a link cannot take its place.", errno.EBUSY)
            else:
                part = os.path.join(self._staging_folders[0], str(len(parts)))
                os.rename(new, part)
            parts.append((part, mount))
        return [*parts, (self._staged_path, self.target)]


def _copy_tree(source: str, destination: str, mount: str) -> None:
    """Copy a staged folder into a mount. Unlike `shutil.copytree`, stop at an error and keep its errno."""
    import shutil

    try:
        os.mkdir(destination, 0o700)
        for name in os.listdir(source):
            old, new = os.path.join(source, name), os.path.join(destination, name)
            if is_real_folder(old):
                _copy_tree(old, new, mount)
            else:
                shutil.copy2(old, new, follow_symlinks=False)
        shutil.copystat(source, destination)
    except OSError as error:
        raise ArchiveError(f"{mount} cannot be written: {error.strerror}", error.errno) from None
