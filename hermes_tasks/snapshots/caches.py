"""The SQLite files in which a worker caches what it knows of a store. They may be deleted at any time."""

import hashlib
import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from hermes_tasks.snapshots.store import SnapshotStore

_BUSY_TIMEOUT = 5
_VALUES_PER_COMMIT = 32


class ValueCache:
    """Maps names to bytes. A value is checked when it is read, so the cache can lose one but not alter it."""

    _SCHEMA = """
        CREATE TABLE IF NOT EXISTS entries (name TEXT PRIMARY KEY, value BLOB);
        CREATE TEMPORARY TABLE kept (name TEXT PRIMARY KEY) WITHOUT ROWID;
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = open_cache(path, self._SCHEMA)
        self._unsaved = 0

    def get(self, name: str) -> bytes | None:
        self.keep(name)
        for (stored,) in self._execute("SELECT value FROM entries WHERE name = ?", name):
            if isinstance(stored, bytes) and stored[:32] == _checksum(name, stored[32:]):
                return stored[32:]
        return None

    def put(self, name: str, value: bytes) -> None:
        self.keep(name)
        self._execute("REPLACE INTO entries VALUES (?, ?)", name, _checksum(name, value) + value)
        self._unsaved += 1
        if self._unsaved >= _VALUES_PER_COMMIT:  # a process that is stopped early still makes progress
            self._commit()

    def keep(self, name: str) -> None:
        """Count a name as used, as `get` and `put` do."""
        self._execute("INSERT OR IGNORE INTO kept VALUES (?)", name)

    def evict_unused(self) -> None:
        self._execute("DELETE FROM entries WHERE name NOT IN kept")

    def close(self) -> None:
        self._commit()
        self._database.close()

    def _commit(self) -> None:
        self._unsaved = 0
        if self._database.in_transaction:
            self._execute("COMMIT")

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            self._database.close()
            discard_if_damaged(self._path, error)
            self._database = open_cache(None, self._SCHEMA)
            return []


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


def _checksum(name: str, value: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + value).digest()


def _connect(path: Path | str, schema: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, check_same_thread=False)
    try:
        # These two settings keep the file consistent through a power failure, without a sync at each commit.
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {schema}")
    except BaseException:
        connection.close()
        raise
    return connection
