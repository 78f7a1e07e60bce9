"""The folders that a session can write to in a sandbox."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SandboxFolders:
    """The writable folders of one sandbox, by their paths on the worker's machine."""

    work: str
    """The session's own workspace, or the folder that it was given as `cwd`."""
    is_borrowed: bool
    """Whether `work` is a `cwd`."""
    home: Path
    """The session's home folder. In the default sandbox it lasts as long as the workspace."""
    guest: Path
    """The environment's folder in the state folder. The session can reach only its subfolders."""

    @property
    def tmp(self) -> Path:
        return self.guest / "tmp"

    def needs_override(self, readable: Iterable[str]) -> bool:
        """Return whether a root worker must keep `CAP_DAC_OVERRIDE` to reach another user's folders."""
        if os.geteuid() != 0:
            return False
        paths = (self.work, str(self.guest), *readable)
        on_the_way = {it for path in paths for it in (Path(path), *Path(path).parents)}
        return os.stat(self.work).st_uid != 0 or any(map(_is_closed_to_root, on_the_way))


def _is_closed_to_root(path: Path) -> bool:
    with suppress(OSError):
        info = path.stat()
        return stat.S_ISDIR(info.st_mode) and info.st_uid != 0 and not info.st_mode & stat.S_IXOTH
    return False
