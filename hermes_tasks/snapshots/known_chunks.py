"""Finds the chunks that a writer may refer to instead of storing them again.

A cache on the worker's disk remembers the packs that the worker has written or reused. It only proposes a
pack. The pack's index and the store's markers decide, so a stale or lost cache costs nothing but space.
"""

import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import Any

from hermes_tasks.snapshots.caches import discard_if_damaged, get_cache_path, open_cache
from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError
from hermes_tasks.snapshots.markers import (
    WHOLE_PACK,
    ChunkSets,
    Markers,
    read_chunk_sets,
    read_markers,
    report_damage,
)
from hermes_tasks.snapshots.pack_format import (
    NO_PROFILE,
    PackIndex,
    RecentIndexes,
    get_profile_tag,
    read_index,
)
from hermes_tasks.snapshots.store import SnapshotStore

ALWAYS_CHECKED_PACKS = 16
RECHECK_SECONDS = 300
"""A writer checks that its first packs still exist, and any further one that has not been checked lately."""
UNUSED_SECONDS = 3 * 24 * 3600
"""The cache forgets a pack that no save has used for this long."""
_COMPLETE = "*"
"""Stands for a pack in the table `condemned`, to show that the table has a step's whole list."""
_SCHEMA = """
CREATE TABLE IF NOT EXISTS packs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, scope BLOB, pack TEXT, step INTEGER, checked REAL,
    UNIQUE (scope, pack));
CREATE INDEX IF NOT EXISTS packs_by_age ON packs (checked);
CREATE TABLE IF NOT EXISTS indexes (id INTEGER PRIMARY KEY, key TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS chunks (prefix INTEGER, id INTEGER, PRIMARY KEY (prefix, id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS condemned (
    step TEXT, pack TEXT, ordinals TEXT, PRIMARY KEY (step, pack)) WITHOUT ROWID;
"""

_Statement = tuple[str, Iterable[Sequence[Any]]]


class KnownChunks:
    """The chunks that one writer may reuse. It must not outlive the writer's transaction."""

    def __init__(
        self, store: SnapshotStore, profile: str | None, cache_folder: str | os.PathLike[str]
    ) -> None:
        self._store = store
        self._profile_tag = get_profile_tag(profile)
        # A workspace of an unknown profile shares chunks with no other.
        self._scope = secrets.token_bytes(16) if profile is None else self._profile_tag
        self._path = get_cache_path(cache_folder, "chunks", store)
        self._database: sqlite3.Connection | None = None
        self._indexes = RecentIndexes()
        self._markers: Markers | None = None
        self._condemned: ChunkSets | None = None
        """The list from the store itself, if the cache did not have it."""
        self._refused: dict[str, int] = {}
        """For each pack that has been checked, the ordinals that may not be reused."""
        self._has_found_loss = False

    def close(self) -> None:
        """Close the cache until it is needed again."""
        if self._database:
            self._database.close()
            self._database = None

    def find(self, digest: bytes) -> str | None:
        """Return a pack from which the chunk may be reused, if one is known."""
        query = """SELECT pack FROM chunks CROSS JOIN packs USING (id) WHERE prefix = ? AND scope = ?
            ORDER BY chunks.id DESC"""
        for (pack,) in self._query(query, _get_prefix(self._scope, digest), self._scope):
            if self.may_reuse(pack, digest):
                return str(pack)
        return None

    def may_reuse(self, pack: str, digest: bytes) -> bool:
        try:
            if (refused := self._refused.get(pack)) is None:
                refused = self._refused[pack] = self._check(pack)
            entry = None if refused == WHOLE_PACK else self._indexes.get(pack, self._load).find(digest)
        except DamagedObjectError as error:
            if not isinstance(error, MissingObjectError):
                report_damage(self._store, pack)
            self._refused[pack], self._has_found_loss = WHOLE_PACK, True
            self._forget("scope = ? AND pack = ?", self._scope, pack)
            return False
        return entry is not None and not refused >> entry.ordinal & 1

    def add_pack(self, index: PackIndex) -> None:
        """Remember a pack that this writer has stored."""
        self._refused[index.pack] = 0
        self._remember(self._indexes.put(index), step=-1)  # the next writer checks it
        self._forget("checked < ? LIMIT 8", time.time() - UNUSED_SECONDS)

    def _check(self, pack: str) -> int:
        """Make sure that the index in memory is the pack's latest, and return the chunks to refuse."""
        markers, refused = self._get_condemned(pack)
        if refused == WHOLE_PACK or pack in markers.damaged_packs:
            return WHOLE_PACK
        index = cached = self._read_cached(pack)
        now = time.time()
        query = "SELECT 1 FROM packs WHERE scope = ? AND pack = ? AND step = ? AND checked BETWEEN ? AND ?"
        if not (
            index
            and len(self._refused) >= ALWAYS_CHECKED_PACKS
            and not self._has_found_loss
            and self._query(query, self._scope, pack, markers.step, now - RECHECK_SECONDS, now)
        ):
            index = read_index(self._store, pack, cached)
            if (
                NO_PROFILE not in (index.profile_tag, self._profile_tag)
                and index.profile_tag != self._profile_tag
            ):
                return WHOLE_PACK
            if index is cached:
                update = "UPDATE packs SET step = ?, checked = ? WHERE scope = ? AND pack = ?"
                self._write((update, [(markers.step, now, self._scope, pack)]))
            else:
                self._remember(index, markers.step)
        self._indexes.put(index)
        return refused

    def _get_condemned(self, pack: str) -> tuple[Markers, int]:
        """Return the markers and a pack's condemned chunks. Without their list, all count as condemned."""
        markers = self._markers = self._markers or read_markers(self._store)
        if self._condemned is None and markers.condemning_step:
            # With the time, a store that was replaced does not pass for the one in the cache.
            name = f"{markers.step} {markers.step_time}"
            query = "SELECT pack, ordinals FROM condemned WHERE step = ? AND pack IN (?, ?)"
            if _COMPLETE in (found := dict(self._query(query, name, _COMPLETE, pack))):
                return markers, int(found.get(pack, "0"), 16)
            try:
                self._condemned = read_chunk_sets(self._store, markers.condemning_step)
            except DamagedObjectError:
                return markers, WHOLE_PACK
            rows = ((name, it, hex(ordinals)) for it, ordinals in {**self._condemned, _COMPLETE: 0}.items())
            self._write(("DELETE FROM condemned", [()]), ("INSERT INTO condemned VALUES (?, ?, ?)", rows))
        return markers, (self._condemned or {}).get(pack, 0)

    # The cache

    def _load(self, pack: str) -> PackIndex:
        return self._read_cached(pack) or read_index(self._store, pack)

    def _read_cached(self, pack: str) -> PackIndex | None:
        query = "SELECT key, data FROM packs JOIN indexes USING (id) WHERE scope = ? AND pack = ?"
        try:
            return next((PackIndex(*row) for row in self._query(query, self._scope, pack)), None)
        except DamagedObjectError:
            return None

    def _remember(self, index: PackIndex, step: int) -> None:
        names = self._scope, index.pack
        self._forget("scope = ? AND pack = ?", *names)
        row_id = "(SELECT id FROM packs WHERE scope = ? AND pack = ?)"
        prefixes = sorted(_get_prefix(self._scope, entry.digest) for entry in index)
        self._write(
            ("INSERT OR IGNORE INTO packs VALUES (NULL, ?, ?, ?, ?)", [(*names, step, time.time())]),
            (f"INSERT OR IGNORE INTO indexes VALUES ({row_id}, ?, ?)", [(*names, index.key, index.data)]),
            (f"INSERT OR IGNORE INTO chunks VALUES (?, {row_id})", ((it, *names) for it in prefixes)),
        )

    def _forget(self, condition: str, *values: object) -> None:
        query = f"SELECT id, scope, key, data FROM packs JOIN indexes USING (id) WHERE {condition}"
        for row_id, scope, key, data in self._query(query, *values):
            try:
                chunks = [(_get_prefix(scope, entry.digest), row_id) for entry in PackIndex(key, data)]
            except DamagedObjectError:
                chunks = []
            self._write(
                ("DELETE FROM chunks WHERE prefix = ? AND id = ?", chunks),
                ("DELETE FROM indexes WHERE id = ?", [(row_id,)]),
                ("DELETE FROM packs WHERE id = ?", [(row_id,)]),
            )

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connect().execute(query, values).fetchall()
        except sqlite3.Error as error:
            self._abandon_cache(error)
            return []

    def _write(self, *statements: _Statement) -> None:
        try:
            with self._connect() as database:
                for statement, rows in statements:
                    database.executemany(statement, rows)
        except sqlite3.Error as error:
            self._abandon_cache(error)

    def _connect(self) -> sqlite3.Connection:
        self._database = self._database or open_cache(self._path, _SCHEMA)
        return self._database

    def _abandon_cache(self, error: sqlite3.Error) -> None:
        self.close()
        discard_if_damaged(self._path, error)
        self._database = open_cache(None, _SCHEMA)


def _get_prefix(scope: bytes, digest: bytes) -> int:
    """Return a chunk's key in the cache. It differs between scopes, so a common chunk has few candidates."""
    return int.from_bytes(digest[:7]) ^ int.from_bytes(scope[:7])
