"""Remembers the content that a session last saw in each file, so that a write can warn of a change."""

from __future__ import annotations

import binascii
import os
from contextlib import suppress

from .reading import open_regular
from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

MAX_FILES = 10_000
# A larger file is compared by its modification time, which a `touch` changes too.
MAX_CHECKSUM_BYTES = 1024 * 1024


class SeenFiles:
    """Paths have no links in them. A version has no device or inode, so it holds in another container too."""

    def __init__(self, versions: Iterable[tuple[str, int, int]] = ()) -> None:
        self._versions = {path: (size, check) for path, size, check in versions}

    def versions(self) -> list[tuple[str, int, int]]:
        """Returns each path with its size and its checksum or time, oldest first."""
        return [(path, size, check) for path, (size, check) in self._versions.items()]

    def remember(self, path: str) -> None:
        self._versions.pop(path, None)
        version = _version(path)
        if version is not None:
            self._versions[path] = version
            if len(self._versions) > MAX_FILES:
                del self._versions[next(iter(self._versions))]

    def has_changed(self, path: str) -> bool:
        """A file that was never seen has not changed. Nor has one that is gone: a write loses nothing."""
        return path in self._versions and _version(path) not in (None, self._versions[path])

    def record_edit(self, steps: list[dict[str, Any]], outdated: set[str]) -> None:
        """Records the session's own edit. Files in `outdated` still hold a change that it has not seen."""
        outdated = set(outdated)
        for step in steps:
            path = step["path"]
            if step["action"] == "write":
                if path not in outdated:
                    self.remember(path)
                continue
            version = self._versions.pop(path, None)
            if step["action"] == "move" and version is not None:
                self._versions[step["to"]] = version
                if path in outdated:
                    outdated.add(step["to"])
            outdated.discard(path)


def _version(path: str) -> tuple[int, int] | None:
    with suppress(OSError, RequestError), open_regular(path) as file:
        info = os.fstat(file.fileno())
        is_small = info.st_size <= MAX_CHECKSUM_BYTES
        return info.st_size, binascii.crc32(file.read(info.st_size)) if is_small else info.st_mtime_ns
    return None
