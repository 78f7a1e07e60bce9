"""Reads and writes the snapshot store's records. docs/architecture.md has the layout."""

import hashlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple, TypeVar

from hermes_tasks.model.result import Message
from hermes_tasks.snapshots.bucket import Bucket, ObjectInfo
from hermes_tasks.snapshots.errors import (
    DamagedObjectError,
    MissingObjectError,
    NewerStoreError,
    StoreFullError,
)
from hermes_tasks.snapshots.folder import FolderBucket
from hermes_tasks.snapshots.location import is_s3
from hermes_tasks.snapshots.records import Head, SnapshotRecord

STORE_FORMAT = 1
FORMAT_KEY = "format"
_CONCURRENT_READS = 8
"""A session can have thousands of snapshots, and each record is a request to a bucket."""
_SNAPSHOT_ID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}")
logger = logging.getLogger(__name__)

Record = TypeVar("Record", Head, SnapshotRecord)


class SnapshotListing(NamedTuple):
    """A session's snapshots, oldest first, and an error for each one whose record is damaged."""

    records: list[SnapshotRecord]
    damaged: list[DamagedObjectError]


class SnapshotStore:
    """One namespace of a store. Building it does no I/O.

    Every method may raise `StoreUnavailableError`. No method returns a record from before its session's
    deletion, even if a worker wrote it afterwards.
    """

    def __init__(self, location: str, namespace: str) -> None:
        self.location = location
        self.namespace = namespace
        self.recall_deletion_time: Callable[[str], float | None] = lambda root: None
        """A worker sets this to tell of deletions that the store may not have been told of yet."""
        self.before_reading: Callable[[str], None] = lambda root: None
        """A worker sets this to wait for a session's records that are on their way from another store."""
        self.check_identity: Callable[[], None] = lambda: None
        """A worker sets this to refuse a location that no longer holds the store that it knows."""

    @cached_property
    def bucket(self) -> Bucket:
        if is_s3(self.location):
            from hermes_tasks.snapshots.s3 import S3Bucket

            return S3Bucket(self.location)
        return FolderBucket(self.location, marker=FORMAT_KEY)

    def key(self, *parts: str) -> str:
        """Return the bucket's key for a path within the namespace."""
        # A folder cannot have the name of a file.
        folder = f"{self.namespace}.namespace" if self.namespace == FORMAT_KEY else self.namespace
        return "/".join((folder, *parts))

    # The store as a whole

    def read_id(self) -> str | None:
        """Return the store's id, or None if the location holds no store."""
        try:
            data = self.bucket.read(FORMAT_KEY)
        except MissingObjectError:
            return None
        try:
            # The version is read first, because a later format may have another checksum.
            fields = json.loads(data.partition(b"\n")[0])
            if fields["version"] > STORE_FORMAT:
                raise NewerStoreError(fields["version"], STORE_FORMAT)
            _verify(FORMAT_KEY, data)
            return str(fields["id"])
        except (ValueError, KeyError, TypeError):
            raise DamagedObjectError(FORMAT_KEY) from None

    def initialize(self) -> str:
        """Make the location a store, unless it is one, and return the store's id."""
        while (store_id := self.read_id()) is None:
            fields = {"version": STORE_FORMAT, "id": secrets.token_hex(16)}
            self.bucket.create(FORMAT_KEY, _encode(FORMAT_KEY, fields))
        return store_id

    def list_sessions(self) -> Iterator[str]:
        """Yield the roots that have records. Those records may all be from before a deletion."""
        return self.bucket.list_folders(self.key("sessions"))

    # Heads

    def read_head(self, root: str) -> Head | None:
        """Return a session's head. If that is damaged, raise `DamagedObjectError`."""
        self.check_identity()
        self.before_reading(root)
        missing: set[int] = set()
        while generations := self.list_generations(root):
            deleted_at = self.read_deletion_time(root)
            for generation in reversed(generations):
                try:
                    head = self.read_record(self._head_key(root, generation), Head)
                except MissingObjectError:
                    if generation in missing:
                        raise
                    missing.add(generation)
                    break  # it was pruned after the listing, so there may be a newer one
                if _is_after(head, deleted_at):
                    return head
            else:
                break
        return None

    def write_head(self, root: str, head: Head) -> bool:
        """Store a head. Return False if a different one has its generation."""
        return self._write(root, self._head_key(root, head.generation), head)

    def list_generations(self, root: str) -> list[int]:
        """Return the generations of all of a session's stored heads, lowest first."""
        return self._list_numbers(self.key("sessions", root, "heads"))

    def _head_key(self, root: str, generation: int) -> str:
        return self.key("sessions", root, "heads", f"{generation:020d}")

    # Snapshots

    @staticmethod
    def new_snapshot_id(time: float) -> str:
        return f"{datetime.fromtimestamp(time, UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"

    def list_snapshots(self, root: str) -> list[SnapshotRecord]:
        """Return a session's intact snapshots, oldest first and without shells, and log the damaged ones."""
        listing = self.read_snapshots(root, with_shells=False)
        for error in listing.damaged:
            logger.warning("%s.", error)
        return listing.records

    def read_snapshots(self, root: str, *, with_shells: bool = True) -> SnapshotListing:
        """Read a session's snapshots. Their shells can take up to 1 MiB each."""

        def read(key: str) -> SnapshotRecord:
            record = self.read_record(key, SnapshotRecord)
            if with_shells:
                return record
            return record.model_copy(update={"contents": record.contents.model_copy(update={"shells": None})})

        self.before_reading(root)
        keys = [info.key for info in self.bucket.list(self.key("sessions", root, "snapshots"))]
        records, damaged = [], []
        threads = ThreadPoolExecutor(_CONCURRENT_READS, "read-snapshots")
        try:
            for outcome in [threads.submit(read, key) for key in keys]:
                try:
                    records.append(outcome.result())
                except MissingObjectError:  # it was pruned after the listing
                    continue
                except DamagedObjectError as error:
                    damaged.append(error)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        deleted_at = self.read_deletion_time(root) if records else None
        records = [record for record in records if _is_after(record, deleted_at)]
        return SnapshotListing(sorted(records, key=lambda record: (record.time, record.id)), damaged)

    def read_snapshot(self, root: str, snapshot_id: str) -> SnapshotRecord | None:
        """Return the snapshot with this id, which may be any text, or None if there is none."""
        if not _SNAPSHOT_ID.fullmatch(snapshot_id):
            return None
        self.before_reading(root)
        try:
            record = self.read_record(self._snapshot_key(root, snapshot_id), SnapshotRecord)
        except MissingObjectError:
            return None
        return record if _is_after(record, self.read_deletion_time(root)) else None

    def write_snapshot(self, root: str, record: SnapshotRecord) -> bool:
        """Store a snapshot's record. Return False if a different one has its id."""
        return self._write(root, self._snapshot_key(root, record.id), record)

    def delete_snapshot(self, root: str, snapshot_id: str) -> None:
        self.bucket.delete(self._snapshot_key(root, snapshot_id))

    def _snapshot_key(self, root: str, snapshot_id: str) -> str:
        if not _SNAPSHOT_ID.fullmatch(snapshot_id):
            raise ValueError(f"{snapshot_id!r} is not a snapshot's id")
        return self.key("sessions", root, "snapshots", snapshot_id)

    # Deletion

    def delete_session(self, root: str, time: float) -> None:
        """Record that a session was deleted at `time`, and remove its records from until then."""
        self.check_identity()
        key = self.key("deleted", root, str(round(time * 1000)))
        try:
            self.bucket.create(key, b"")
        except StoreFullError:
            self._remove_records(root, time)
            self.bucket.create(key, b"")
        self.remove_deleted_records(root)
        for earlier in self._list_numbers(self.key("deleted", root))[:-1]:
            self.bucket.delete(self.key("deleted", root, str(earlier)))

    def remove_deleted_records(self, root: str) -> None:
        """Remove a session's records from before its deletion, such as one that a worker wrote late."""
        if (deleted_at := self.read_deletion_time(root)) is not None:
            self._remove_records(root, deleted_at)

    def has_records(self, root: str, *, until: float) -> bool:
        """Return whether any of a session's records, deleted or not, is from until then or is damaged."""
        self.before_reading(root)
        return any(time is None or time <= until for _, time in self._iter_record_times(root))

    def forget_deletion(self, root: str, time: float) -> None:
        self.bucket.delete(self.key("deleted", root, str(round(time * 1000))))

    def read_deletion_time(self, root: str) -> float | None:
        """Return when a session was last deleted, or None if it never was."""
        times = [it / 1000 for it in self._list_numbers(self.key("deleted", root))]
        return max(filter(None, [*times, self.recall_deletion_time(root)]), default=None)

    def _remove_records(self, root: str, until: float) -> None:
        # A damaged record has no time of its own, so the bucket's clock decides.
        marked = max((info.modified for info in self.bucket.list(self.key("deleted", root))), default=0)
        for info, time in self._iter_record_times(root):
            if info.modified <= marked if time is None else time <= until:
                self.bucket.delete(info.key)

    def _iter_record_times(self, root: str) -> Iterator[tuple[ObjectInfo, float | None]]:
        """Yield each of a session's records with its time, or with None if it is damaged."""
        for info in tuple(self.bucket.list(self.key("sessions", root))):
            try:
                if info.key.split("/")[-2] == "heads":
                    yield info, self.read_record(info.key, Head).time
                else:
                    yield info, self.read_record(info.key, SnapshotRecord).time
            except MissingObjectError:
                continue
            except DamagedObjectError:
                yield info, None

    # Records

    def _list_numbers(self, prefix: str) -> list[int]:
        names = (info.key.rpartition("/")[2] for info in self.bucket.list(prefix))
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def read_record(self, key: str, model: type[Record]) -> Record:
        """Return the record in an object, even one from before a deletion."""
        data = self.bucket.read(key)
        try:
            return model.model_validate(json.loads(_verify(key, data)))
        except ValueError:
            raise DamagedObjectError(key) from None

    def _write(self, root: str, key: str, record: Message) -> bool:
        self.check_identity()
        data = _encode(key, record.model_dump())
        # A request that was sent twice finds its own object.
        if self.bucket.create(key, data) or self.bucket.read(key) == data:
            return True
        self.remove_deleted_records(root)
        return self.bucket.create(key, data)


def _is_after(record: Head | SnapshotRecord, deleted_at: float | None) -> bool:
    return deleted_at is None or record.time > deleted_at


def _checksum(key: str, body: bytes) -> bytes:
    """Return a record's last line. It covers the key too, except for the namespace, which may be renamed."""
    return hashlib.sha256(key.partition("/")[2].encode() + b"\n" + body).hexdigest().encode() + b"\n"


def _encode(key: str, fields: dict[str, object]) -> bytes:
    # pydantic's encoder refuses the surrogates that stand for bytes that are not UTF-8.
    body = json.dumps(fields, separators=(",", ":")).encode()
    return body + b"\n" + _checksum(key, body)


def _verify(key: str, data: bytes) -> bytes:
    """Return a record's JSON, or raise `DamagedObjectError`."""
    body, _, checksum = data.partition(b"\n")
    if checksum != _checksum(key, body):
        raise DamagedObjectError(key)
    return body
