"""What the operations on snapshots return."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

FailureReason = Literal[
    "unknown_snapshot",
    "store_unavailable",
    "damaged_object",
    "files_changing",
    "borrowed_folder",
    "session_exists",
]
"""The `reason` in the details of a failed call, if the cause is particular to these operations."""


@dataclass(frozen=True)
class Snapshot:
    """A session's files, directory and exported variables at one time, kept in the store."""

    id: str
    """It identifies the snapshot within its session."""
    name: str | None
    """The name that it was given, if any."""
    time: datetime
    """When its files began to be read."""
    size: int
    """The bytes in its files, before compression and deduplication."""
    skipped: tuple[str, ...] = ()
    """Some of the paths that it lacks because they could not be read. Those in the home start with `~/`."""


@dataclass(frozen=True)
class Changes:
    """How a workspace differs from a snapshot, as sorted paths that are relative to the workspace."""

    added: list[str]
    """The paths that only the workspace has. A folder is listed only if it is empty."""
    modified: list[str]
    """The paths whose content, mode, kind or link target differs."""
    deleted: list[str]
    """The paths that only the snapshot has. A folder is listed only if it was empty."""

    def __bool__(self) -> bool:
        return bool(self.added or self.modified or self.deleted)
