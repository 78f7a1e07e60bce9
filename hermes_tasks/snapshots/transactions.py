"""Writes a record so that no collection takes its chunks, however long the writer is delayed at any point.

Before the record, the writer stores an intent that names the record's trees. A collection keeps the chunks of
intents as it does those of records. docs/architecture.md has the whole argument.
"""

import hashlib
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakKeyDictionary

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.result import Message
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError, StoreUnavailableError
from hermes_tasks.snapshots.markers import MARKING, SEALED, read_markers
from hermes_tasks.snapshots.records import Contents, Head, SnapshotRecord, Tree
from hermes_tasks.snapshots.store import SnapshotStore

FINISHED_SUFFIX = "-finished"
"""An empty object with this after an intent's key says that its writer will write nothing more."""
STEP_MAX_AGE = 0.001
"""A transaction may start from a step that was read this share of the grace period earlier."""

_recent_steps: WeakKeyDictionary[SnapshotStore, tuple[int, float]] = WeakKeyDictionary()


class TransactionExpiredError(SnapshotStoreError):
    """A transaction was open through a collection's grace period. It wrote no record, and may be retried."""

    def __init__(self, message: str = "Saving took so long that its data may have been collected") -> None:
        super().__init__(message)


class Intent(Message):
    """Says that a record is about to be written. It has a head's generation or a snapshot's id."""

    root: str
    time: float
    generation: int | None = None
    snapshot_id: str | None = None
    trees: list[Tree]


class Transaction:
    """Writes records whose chunks were all found after its start: through a `PackWriter`, or in a record."""

    def __init__(self, snapshot_store: SnapshotStore) -> None:
        self._store = snapshot_store
        step, read_at = _recent_steps.get(snapshot_store, (0, -math.inf))
        is_recent = time.monotonic() - read_at < STEP_MAX_AGE * TIMINGS.collection_grace
        self._first_step = step if is_recent else self._read_step()

    def write_head(self, root: str, head: Head) -> bool:
        """Do what `SnapshotStore.write_head` does, or raise `TransactionExpiredError`."""
        trees = list_trees(head.contents)
        write = partial(self._store.write_head, root, head)
        if not trees or self._is_in_head(root, trees):
            return write()
        return self._commit(Intent(root=root, time=head.time, generation=head.generation, trees=trees), write)

    def write_snapshot(self, root: str, record: SnapshotRecord) -> bool:
        """Do what `SnapshotStore.write_snapshot` does, or raise `TransactionExpiredError`."""
        intent = Intent(root=root, time=record.time, snapshot_id=record.id, trees=list_trees(record.contents))
        return self._commit(intent, partial(self._store.write_snapshot, root, record))

    def _is_in_head(self, root: str, trees: list[Tree]) -> bool:
        try:
            head = self._store.read_head(root)
        except DamagedObjectError:
            return False
        kept = [tree.manifest for tree in list_trees(head.contents)] if head else []
        return all(tree.manifest in kept for tree in trees)

    def _commit(self, intent: Intent, write: Callable[[], bool]) -> bool:
        bucket, key = self._store.bucket, self._store.key("intents", secrets.token_hex(16))
        try:
            bucket.create(key, _encode_intent(intent))
            step = self._read_step()
            last_sealed = step - (step - SEALED) % 4
            if step < self._first_step or self._first_step < last_sealed - 1:
                raise TransactionExpiredError
        except SnapshotStoreError:
            with suppress(SnapshotStoreError):
                bucket.delete(key)
            raise
        # If this fails, the record may still appear, so the intent has to stay.
        is_written = write()
        with suppress(StoreUnavailableError):
            if step - (step - MARKING) % 4 >= self._first_step:
                # The collection may have missed the record. It deletes the intent when it has seen that.
                bucket.create(key + FINISHED_SUFFIX, b"")
            else:
                bucket.delete(key)
        return is_written

    def _read_step(self) -> int:
        started = time.monotonic()
        step = read_markers(self._store).step
        _recent_steps[self._store] = step, started
        return step


@contextmanager
def transaction(snapshot_store: SnapshotStore) -> Iterator[Transaction]:
    """Begin a transaction, before reading a record or starting a `PackWriter` for what it will write."""
    yield Transaction(snapshot_store)


def list_trees(contents: Contents) -> list[Tree]:
    """Return the trees that have chunks, without their paths."""
    trees = (tree for tree in (contents.workspace, contents.home) if tree and tree.entries)
    return [tree.model_copy(update={"path": "", "skipped": []}) for tree in trees]


def _encode_intent(intent: Intent) -> bytes:
    body = intent.model_dump_json().encode()
    return hashlib.sha256(body).digest() + body


def read_intent(snapshot_store: SnapshotStore, key: str) -> Intent:
    data = snapshot_store.bucket.read(key)
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        raise DamagedObjectError(key)
    return Intent.model_validate_json(data[32:])
