"""Opens the SQLite files in which a worker caches what it knows of a store. They may be deleted."""

import hashlib
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from hermes_tasks.snapshots.store import SnapshotStore

_BUSY_TIMEOUT = 5


def get_cache_path(folder: str | os.PathLike[str], name: str, store: SnapshotStore) -> Path:
    digest = hashlib.sha256(os.fsencode(f"{store.location}\0{store.namespace}")).hexdigest()[:16]
    return Path(folder, f"{name}-{digest}.sqlite")


def open_cache(path: Path | None, schema: str) -> sqlite3.Connection:
    """Open or create a cache. If that fails, or without a path, return an empty temporary one."""
    if path:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            return _connect(path, schema)
        except (sqlite3.Error, OSError) as error:
            discard_if_damaged(path, error)
    return _connect("", schema)


def discard_if_damaged(path: Path, error: Exception) -> None:
    """Delete a cache, unless the error says only that it is busy or that its disk is full."""
    if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                os.unlink(f"{path}{suffix}")


def _connect(path: Path | str, schema: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, check_same_thread=False)
    try:
        # These two settings keep the file consistent through a power failure, without a sync at each commit.
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {schema}")
    except BaseException:
        connection.close()
        raise
    return connection
