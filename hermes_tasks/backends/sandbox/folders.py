"""The folders that a session can write to in a sandbox."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Folders:
    work: str
    """The session's own workspace, or the folder that it was given as `cwd`."""
    is_borrowed: bool
    home: Path
    """In the default sandbox it lasts as long as the workspace."""
    guest: Path
    """The environment's folder in the state folder. The session gets only the folders inside it."""

    @property
    def tmp(self) -> Path:
        return self.guest / "tmp"

    @property
    def needs_override(self) -> bool:
        """Whether a worker that is root has to keep its right to write to another user's folder."""
        return os.geteuid() == 0 and os.stat(self.work).st_uid != 0
