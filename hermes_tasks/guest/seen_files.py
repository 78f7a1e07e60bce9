"""Tracks the version of each file that a session last saw, so that a write can warn about a later change."""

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
    """The file versions that one session has seen, by resolved path.

    A version is a size, and a checksum or an mtime. It has no device or inode, so it stays valid in a new
    container.
    """

    def __init__(self, versions: Iterable[tuple[str, int, int]] = ()) -> None:
        self._versions = {path: (size, check) for path, size, check in versions}

    def versions(self) -> list[tuple[str, int, int]]:
        """Return each path with its version, oldest first."""
        return [(path, size, check) for path, (size, check) in self._versions.items()]

    def remember(self, path: str) -> None:
        self._versions.pop(path, None)
        version = _version(path)
        if version is not None:
            self._versions[path] = version
            if len(self._versions) > MAX_FILES:
                del self._versions[next(iter(self._versions))]

    def has_changed(self, path: str) -> bool:
        """Return whether a file differs from the version last seen.

        An unseen file does not count as changed. Neither does a deleted file, since writing it loses nothing.
        """
        return path in self._versions and _version(path) not in (None, self._versions[path])

    def record_edit(self, steps: list[dict[str, Any]], outdated: set[str]) -> None:
        """Record the session's own edit. Files in `outdated` still contain a change that it has not seen."""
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
