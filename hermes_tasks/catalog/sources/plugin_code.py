"""Locates a plugin's code and hashes it, so that an edit is noticed."""

import hashlib
import importlib.util
import os
from importlib.metadata import entry_points
from pathlib import Path

from hermes_tasks.config.loading import FileStamp, file_stamp

ENTRY_POINT_GROUP = "hermes_tasks.plugins"


class PluginCode:
    """A plugin's files: one file, a package folder, or the top-level package of an entry point.

    The worker never imports them. Only the plugin host does.
    """

    def __init__(self, name: str, path: str | None) -> None:
        self.target = path or ""
        """What the host imports: the path, or the entry point's value once `content_hash` has found it."""
        self._name = name
        self._roots = [Path(path)] if path else []
        self._known: tuple[dict[Path, FileStamp], str] = ({}, "")

    def content_hash(self) -> str:
        """Return a hash of the code, rereading it only after a change. Raise `OSError` if it is missing."""
        self._roots = self._roots or self._find_entry_point()
        files = {file: root for root in self._roots for file in _find_code_files(root)}
        if not files:
            raise FileNotFoundError(f"There is no Python code at {self._roots[0]}.")
        stamps, known = {file: file_stamp(file) for file in files}, self._known
        if stamps != known[0]:
            digest = hashlib.sha256()
            for file, root in files.items():
                digest.update(bytes(file.relative_to(root)) + hashlib.sha256(file.read_bytes()).digest())
            self._known = known = stamps, digest.hexdigest()
        return known[1]

    def _find_entry_point(self) -> list[Path]:
        for point in entry_points(group=ENTRY_POINT_GROUP, name=self._name):
            if spec := importlib.util.find_spec(point.module.partition(".")[0]):
                self.target = point.value
                return list(map(Path, spec.submodule_search_locations or [spec.origin or ""]))
        raise FileNotFoundError(
            f"It has no path, and no package has the entry point '{self._name}' in {ENTRY_POINT_GROUP}."
        )


def _find_code_files(root: Path) -> list[Path]:
    """Return the importable files under `root`. Data files are left out, as the plugin may write them."""
    if root.is_file():
        return [root]
    found = []
    for folder, inner, names in os.walk(root):
        inner[:] = [it for it in inner if it.isidentifier() and not Path(folder, it, "pyvenv.cfg").exists()]
        found += [Path(folder, it) for it in names if it.endswith((".py", ".so"))]
    return sorted(filter(Path.is_file, found))
