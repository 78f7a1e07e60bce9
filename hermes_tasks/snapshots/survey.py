"""Lists a store's objects for pruning and collection. The lists are kept on disk, in a temporary database."""

import hashlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from hermes_tasks.model.result import Message
from hermes_tasks.snapshots.bucket import ObjectInfo
from hermes_tasks.snapshots.caches import ValueCache
from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError
from hermes_tasks.snapshots.markers import MARKING, read_markers
from hermes_tasks.snapshots.pack_format import PACK_ID
from hermes_tasks.snapshots.records import Head, SnapshotRecord, Tree
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.snapshots.transactions import FINISHED_SUFFIX, Intent, list_trees, read_intent

KEPT_HEADS = 2
_SCHEMA = """
CREATE TABLE packs (pack TEXT, generation INTEGER, key TEXT, size INTEGER, modified REAL,
    PRIMARY KEY (pack, generation)) WITHOUT ROWID;
CREATE TABLE intents (key TEXT PRIMARY KEY, modified REAL, intent BLOB) WITHOUT ROWID;
CREATE TABLE records (root TEXT, key TEXT, size INTEGER, modified REAL,
    PRIMARY KEY (root, key)) WITHOUT ROWID;
CREATE TABLE deletions (root TEXT, time REAL, PRIMARY KEY (root, time)) WITHOUT ROWID;
CREATE TABLE removed (key TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class RecordSummary(Message):
    """What pruning and collection need of a head or a snapshot. It has none of the session's variables."""

    key: str
    time: float
    trees: list[Tree]
    is_named: bool = False
    """Whether it is a snapshot with a name."""
    has_identity: bool
    """Whether the record has what is needed to list its session."""
    generation: int = 0
    profile: str | None = None
    retention_seconds: float | None = None


@dataclass
class StoredSession:
    """A session's records."""

    root: str
    heads: list[RecordSummary] = field(default_factory=list)
    """The latest intact ones, newest first."""
    snapshots: list[RecordSummary] = field(default_factory=list)
    damaged: list[DamagedObjectError] = field(default_factory=list)
    damaged_time: float = 0
    """When the newest damaged record was written, on the bucket's clock."""
    is_head_damaged: bool = False
    old_heads: list[str] = field(default_factory=list)
    """The keys of the earlier heads."""
    has_deleted_records: bool = False
    """Whether any records are left from before a deletion."""

    @property
    def trees(self) -> list[Tree]:
        return [tree for record in (*self.heads, *self.snapshots) for tree in record.trees]

    @property
    def profile(self) -> str | None:
        return next((record.profile for record in (*self.heads, *self.snapshots) if record.profile), None)


class StoredPack(NamedTuple):
    """A pack's objects, by rising generation. There are several only while the pack is being rewritten."""

    id: str
    generation: int
    objects: list[ObjectInfo]

    @property
    def latest(self) -> ObjectInfo:
        return self.objects[-1]


class StoredIntent(NamedTuple):
    """An intent, or the error for one that cannot be read."""

    key: str
    modified: float
    intent: Intent | DamagedObjectError
    is_finished: bool


class Survey:
    """What a store held at one time. A record is read only if the cache does not have its summary."""

    def __init__(self, store: SnapshotStore, cache: ValueCache) -> None:
        self.store = store
        self.cache = cache
        self.database = sqlite3.connect("")
        try:
            self.database.executescript(_SCHEMA)
            # The order matters. A record is written before its intent is deleted, and the same goes for a
            # pack's next generation, so whatever moves during the survey moves to a later listing.
            self.markers = read_markers(store)
            self._list_packs()
            self._insert("intents VALUES (?, ?, ?)", self._read_intents())
            self._list_records()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.database.close()

    def may_prune_heads(self) -> bool:
        """Return whether the old heads can go. A listing can miss all of a session's heads if they move."""
        return read_markers(self.store).kind != MARKING

    def delete(self, key: str) -> None:
        """Delete a record or an intent from the store and from the survey."""
        self.store.bucket.delete(key)
        self.database.execute("INSERT OR IGNORE INTO removed VALUES (?)", (key,))

    def compute_digest(self, packs_since: float) -> bytes:
        """Return a digest of the listings, which also tells which packs are newer than `packs_since`."""
        digest = hashlib.sha256(repr((self.markers.step, sorted(self.markers.damaged_packs))).encode())
        for query in (
            f"SELECT *, modified > {packs_since!r} FROM packs",
            "SELECT * FROM records WHERE key NOT IN removed",
            "SELECT * FROM intents WHERE key NOT IN removed",
            "SELECT * FROM deletions",
        ):
            for row in self.database.execute(query):
                digest.update(repr(row).encode())
        return digest.digest()

    # Packs

    def iter_packs(self) -> Iterator[StoredPack]:
        return _group_packs(self.database.execute("SELECT * FROM packs ORDER BY pack, generation"))

    def get_pack(self, pack: str) -> StoredPack | None:
        rows = self.database.execute("SELECT * FROM packs WHERE pack = ? ORDER BY generation", (pack,))
        return next(_group_packs(rows), None)

    def _list_packs(self) -> None:
        def list_rows() -> Iterator[tuple[object, ...]]:
            for info, parts in self._list("packs", depth=1):
                if PACK_ID.fullmatch(parts[0]):
                    yield parts[0], 0, *info
            for info, parts in self._list("repacked", depth=2):
                if PACK_ID.fullmatch(parts[0]) and _is_number(parts[1]):
                    yield parts[0], int(parts[1]), *info

        self._insert("packs VALUES (?, ?, ?, ?, ?)", list_rows())

    # Intents

    def iter_intents(self) -> Iterator[StoredIntent]:
        query = """SELECT key, modified, intent, key || ?1 IN (SELECT key FROM intents) FROM intents
            WHERE key NOT IN removed AND key NOT LIKE '%' || ?1"""
        for key, modified, encoded, is_finished in self.database.execute(query, (FINISHED_SUFFIX,)):
            intent = Intent.model_validate_json(encoded) if encoded else DamagedObjectError(key)
            yield StoredIntent(key, modified, intent, is_finished)

    def list_stray_finished_marks(self) -> list[str]:
        """Return the keys that mark an intent as finished which no longer exists."""
        query = """SELECT key FROM intents WHERE key LIKE '%' || ?1
            AND key NOT IN (SELECT key || ?1 FROM intents WHERE key NOT IN removed)"""
        return [key for (key,) in self.database.execute(query, (FINISHED_SUFFIX,))]

    def _read_intents(self) -> Iterator[tuple[str, float, bytes | None]]:
        """Read them at once: the record of an intent that has gone by now is in the listing that follows."""
        for key, size, modified in self.store.bucket.list(self.store.key("intents")):
            name = f"intent {key} {size} {modified}"
            encoded = self.cache.get(name)
            if not (encoded or key.endswith(FINISHED_SUFFIX)):
                try:
                    encoded = read_intent(self.store, key).model_dump_json().encode()
                    self.cache.put(name, encoded)
                except MissingObjectError:
                    continue
                except DamagedObjectError:
                    pass
            yield key, modified, encoded

    # Sessions

    def iter_sessions(self) -> Iterator[StoredSession]:
        for (root,) in self.database.execute("SELECT DISTINCT root FROM records"):
            yield self.get_session(root)

    def get_session(self, root: str) -> StoredSession:
        session, deleted_at = StoredSession(root), self.get_deletion_time(root)
        query = (
            "SELECT key, size, modified FROM records WHERE root = ? AND key NOT IN removed ORDER BY key DESC"
        )
        for info in map(ObjectInfo._make, self.database.execute(query, (root,)).fetchall()):
            is_head = info.key.split("/")[-2] == "heads"
            if is_head and len(session.heads) == KEPT_HEADS:
                session.old_heads.append(info.key)
                continue
            try:
                record = self._read_record(info, is_head)
            except MissingObjectError:
                continue
            except DamagedObjectError as error:
                session.damaged.append(error)
                session.damaged_time = max(session.damaged_time, info.modified)
                session.is_head_damaged |= is_head and not session.heads
                session.has_deleted_records |= deleted_at is not None
                continue
            if deleted_at is not None and record.time <= deleted_at:
                session.has_deleted_records = True
            else:
                (session.heads if is_head else session.snapshots).append(record)
        return session

    def get_deletion_time(self, root: str) -> float | None:
        (time,) = self.database.execute("SELECT max(time) FROM deletions WHERE root = ?", (root,)).fetchone()
        return None if time is None else float(time)

    def list_deletions(self, before: float) -> list[tuple[str, float]]:
        return self.database.execute("SELECT * FROM deletions WHERE time < ?", (before,)).fetchall()

    def note_deletion(self, root: str, time: float) -> None:
        self.database.execute("INSERT OR IGNORE INTO deletions VALUES (?, ?)", (root, time))

    def _list_records(self) -> None:
        records = self._list("sessions", depth=3)
        rows = ((root, *info) for info, (root, kind, _) in records if kind in ("heads", "snapshots"))
        self._insert("records VALUES (?, ?, ?, ?)", rows)
        deletions = (parts for _, parts in self._list("deleted", depth=2) if _is_number(parts[1]))
        self._insert("deletions VALUES (?, ?)", ((root, int(time) / 1000) for root, time in deletions))

    def _read_record(self, info: ObjectInfo, is_head: bool) -> RecordSummary:
        name = f"record {info.key} {info.size} {info.modified}"
        if cached := self.cache.get(name):
            return RecordSummary.model_validate_json(cached)
        record: Head | SnapshotRecord
        if is_head:
            record = self.store.read_record(info.key, Head)
            fields = record.model_dump(include={"generation", "profile", "retention_seconds"})
            fields["has_identity"] = bool(record.profile and record.name)
        else:
            record = self.store.read_record(info.key, SnapshotRecord)
            fields = {"is_named": record.name is not None, "has_identity": record.origin is not None}
            fields["profile"] = record.origin and record.origin.profile
        summary = RecordSummary(key=info.key, time=record.time, trees=list_trees(record.contents), **fields)
        self.cache.put(name, summary.model_dump_json().encode())
        return summary

    def _list(self, folder: str, depth: int) -> Iterator[tuple[ObjectInfo, list[str]]]:
        """Yield the objects at one depth below a folder, each with the parts of its key below that."""
        prefix = self.store.key(folder)
        for info in self.store.bucket.list(prefix):
            parts = info.key[len(prefix) + 1 :].split("/")
            if len(parts) == depth:
                yield info, parts

    def _insert(self, into: str, rows: Iterator[tuple[object, ...]]) -> None:
        self.database.executemany(f"INSERT OR IGNORE INTO {into}", rows)


def _group_packs(rows: sqlite3.Cursor) -> Iterator[StoredPack]:
    for pack, group in groupby(rows, itemgetter(0)):
        generations = list(group)
        yield StoredPack(pack, generations[-1][1], [ObjectInfo(*row[2:]) for row in generations])


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19
