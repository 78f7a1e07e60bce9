"""Finds and writes one session's snapshots, on behalf of a call."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hermes_tasks.common.text import shorten
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.snapshots.failures import build_failure, to_failure
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.records import Contents, Origin, SnapshotRecord
from hermes_tasks.snapshots.store import SnapshotListing
from hermes_tasks.snapshots.transactions import Transaction
from hermes_tasks.store import snapshot_calls, summaries
from hermes_tasks.store.connection import retry_while_unavailable
from hermes_tasks.tools.context import ToolContext

T = TypeVar("T")
_CANCEL_DELAY = 1
"""How long a worker may take to hear of a cancel that Redis already has."""
_ELSEWHERE = "Some of the session's snapshots are in the store of another worker, and cannot be used here."


class SessionSnapshots:
    """The snapshots of a call's root session. The methods may raise `SnapshotStoreError`."""

    def __init__(self, call: RunningCall, context: ToolContext) -> None:
        self._call = call
        self._context = context
        self._root = call.claimed.session.key
        self._heads = call.dependencies.snapshots.heads
        self.snapshot_store = self._heads.snapshot_store
        self._state = self.retry(lambda: self._heads.records.read(self._root))

    def retry(self, action: Callable[[], T]) -> T:
        """Run something that is safe to repeat, and retry it during an outage of Redis."""
        return retry_while_unavailable(action, lambda: not self._call.cancel_scope.reason)

    def read_call(self) -> snapshot_calls.SnapshotCall:
        """Return the call's state, with a time at which the session had not been deleted."""
        state = self.retry(lambda: snapshot_calls.read(self._call.dependencies.store, self._call.claimed))
        if state is None:
            raise self.build_stop_error()
        return state

    def build_stop_error(self) -> CallFailedError:
        """Return the error for a call that Redis says has been cancelled, or is no longer this worker's."""
        with self._call.cancel_scope.child(_CANCEL_DELAY) as waiting:
            waiting.wait(Future())
        return call_error(self._call.cancel_scope.reason or "worker_lost", started=False)

    def list_all(self) -> list[SnapshotRecord]:
        """Return the snapshots, oldest first and without shells. Damaged ones are named in notices."""
        records, damaged = self._read_all()
        self._context.notices.extend(f"{error}, so that snapshot is not listed." for error in damaged)
        if self._has_others_elsewhere():
            self._context.notices.append(_ELSEWHERE)
        return records

    def find(self, reference: str) -> SnapshotRecord:
        """Return the snapshot with this id, or else the newest one with this name."""
        if record := self.read(reference):
            return record
        records, damaged = self._read_all()
        record = next((it for it in reversed(records) if it.name == reference), None)
        # An id starts with its time, to the second. A damaged record may have been the newest of that name.
        oldest_rival = record.id.rpartition("-")[0] if record else ""
        for error in damaged:
            if error.key.rpartition("/")[2] >= oldest_rival:
                raise to_failure(error, "That may be the snapshot of this name, so give an id instead.")
        record = record and self.read(record.id)  # with its shells
        if record is None:
            hint = _ELSEWHERE if self._has_others_elsewhere() else ""
            message = f"The session has no snapshot '{shorten(reference)}'. {hint}".strip()
            raise build_failure("unknown_snapshot", message)
        return record

    def read(self, snapshot_id: str) -> SnapshotRecord | None:
        record = self.snapshot_store.read_snapshot(self._root, snapshot_id)
        return record if record and self._is_current(record) else None

    def derive_id(self, state: snapshot_calls.SnapshotCall, number: int = 0) -> str:
        """Return the id of the call's snapshot with this number. Every worker derives the same."""
        time_part = self.snapshot_store.new_snapshot_id(state.submitted_at).rpartition("-")[0]
        return f"{time_part}-{hashlib.sha256(f'{self._call.claimed.id} {number}'.encode()).hexdigest()[:8]}"

    def write(self, writes: Transaction, record: SnapshotRecord) -> SnapshotRecord:
        """Store a snapshot. Return it, or the one that an earlier worker has stored under its id."""
        self.read_call()
        identity = self.retry(lambda: summaries.read_identity(self._call.dependencies.store, self._root))
        stored = record.model_copy(update={"origin": identity and Origin(**identity._asdict())})
        retention = self._context.profile.terminal.workspace_retention_seconds
        # Redis comes first, so that no snapshot exists that routing and deletion do not know of.
        self.retry(
            lambda: self._heads.records.record_snapshots(
                self._root, self._heads.store_id, retention, record.time
            )
        )
        return record if writes.write_snapshot(self._root, stored) else self.find(record.id)

    def delete(self, record: SnapshotRecord) -> None:
        self.snapshot_store.delete_snapshot(self._root, record.id)

    def _read_all(self) -> SnapshotListing:
        records, damaged = self.snapshot_store.read_snapshots(self._root, with_shells=False)
        return SnapshotListing(list(filter(self._is_current, records)), damaged)

    def _is_current(self, record: SnapshotRecord) -> bool:
        """Return False for a deleted session's snapshot. The store may not know of the deletion yet."""
        return record.time > (self._state.deleted_at or 0)

    def _has_others_elsewhere(self) -> bool:
        return self._state.snapshots_store not in (None, self._heads.store_id)


def describe(record: SnapshotRecord) -> dict[str, Any]:
    """Return the fields of the public `Snapshot`. They include no variable and no hash."""
    return {
        "id": record.id,
        "name": record.name,
        "time": record.time,
        "size": sum(tree.size for tree in (record.contents.workspace, record.contents.home) if tree),
        "skipped": list_skipped(record.contents),
    }


def list_skipped(contents: Contents) -> list[str]:
    trees = {"": contents.workspace, "~/": contents.home}
    return [prefix + path for prefix, tree in trees.items() if tree for path in tree.skipped]
