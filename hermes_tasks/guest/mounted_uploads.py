"""Unpacks an upload whose destination is a mount point or contains mount points."""

from __future__ import annotations

import os

from ..protocol.archive import ArchiveError, Unpacker, is_real_folder, move
from ..protocol.folders import remove_tree
from . import mounted_files
from .requests import RequestError


class MountAwareUnpacker(Unpacker):
    """An `Unpacker` that overwrites mounted files in place, and never renames across a mount."""

    def _choose_staging_parent(self, near: str) -> str:
        self._mounts = mounted_files.list_mount_points()
        is_mounted_file = self.target in self._mounts and os.path.isfile(self.target)
        return "/tmp" if is_mounted_file and not os.access(near, os.W_OK) else near

    def _move_into_place(self) -> None:
        parts = self._split_at_mounts()
        in_place = [(new, target) for new, target in parts if target in self._mounts and os.path.isfile(new)]
        try:
            mounted_files.overwrite_all(in_place, backups_in=os.path.dirname(self._staging_folders[0]))
        except RequestError as error:
            raise ArchiveError(str(error)) from None
        for part in parts:
            if part not in in_place:
                move(*part)

    def _split_at_mounts(self) -> list[tuple[str, str]]:
        """Split the staged copy into one part for each mount point, and return each part with its target.

        A rename can neither cross nor replace a mount, so a folder's part is staged again inside its own
        mount.
        """
        import shutil

        parts: list[tuple[str, str]] = []
        inside = os.path.join(self.target, "")
        for mount in sorted((it for it in self._mounts if it.startswith(inside)), reverse=True):
            new = os.path.join(self._staged_path, mount[len(inside) :])
            is_visible = mount != inside and os.path.lexists(new) and os.path.exists(mount)
            if not is_visible or os.path.realpath(mount) != mount:  # a later mount may hide this one
                continue
            if is_real_folder(new):
                part = self._new_staged_path(mount)
                try:
                    shutil.copytree(new, part, symlinks=True)
                except shutil.Error as error:
                    raise ArchiveError(f"{mount} cannot be written: {error.args[0][0][2]}") from None
                remove_tree(new)
            elif os.path.islink(new):
                raise ArchiveError(f"{mount} is a mount point, so a link cannot take its place.")
            else:
                part = os.path.join(self._staging_folders[0], str(len(parts)))
                os.rename(new, part)
            parts.append((part, mount))
        return [*parts, (self._staged_path, self.target)]
