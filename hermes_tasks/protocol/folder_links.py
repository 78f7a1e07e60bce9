"""Makes the link that leads from a folder's earlier path to its present one.

The guest does that where it may write. Elsewhere its backend does, with more rights, so nothing here follows
a link that is on the way. This file imports nothing from the project, so that it can be run on its own.
"""

from __future__ import annotations

import os
from contextlib import suppress

MAX_LINKS = 100
MAX_PATH_CHARS = 300
_MAX_DEPTH = 20
_SYSTEM = ("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "sbin", "sys")


def is_linkable(path: object) -> bool:
    """Return whether `path` is absolute and plain, and not in one of the system's own folders."""
    if not (isinstance(path, str) and path.isprintable() and len(path) <= MAX_PATH_CHARS):
        return False
    root, *names = path.split("/")
    is_plain = not root and 0 < len(names) <= _MAX_DEPTH and {"", ".", ".."}.isdisjoint(names)
    return is_plain and names[0] not in _SYSTEM


def make_link(root: str, path: str, target: str) -> None:
    """Make `path`, taken from `root`, a link to `target` if that is possible and nothing has that path."""
    *parents, name = path.split("/")[1:]
    with suppress(OSError):
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for parent in parents:
                with suppress(FileExistsError):
                    os.mkdir(parent, 0o755, dir_fd=folder)
                inner = os.open(parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            os.symlink(target, name, dir_fd=folder)
        finally:
            os.close(folder)
