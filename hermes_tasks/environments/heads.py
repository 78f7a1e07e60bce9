"""Reads and moves sessions' heads, and keeps the snapshot store and Redis in step."""

from contextlib import suppress
from typing import Literal

from hermes_tasks.backends.base import Backend
from hermes_tasks.snapshots.errors import DamagedObjectError, StoreUnavailableError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.records import Contents, Head
from hermes_tasks.snapshots.transactions import Transaction, transaction
from hermes_tasks.store import summaries
from hermes_tasks.store.connection import Store
from hermes_tasks.store.heads import HeadRecords, HeadState, HeadSummary
from hermes_tasks.store.locks import SessionLocks

MAX_LEFT_COPIES = 16


class Heads:
    """Moves a head in three steps: Redis issues a generation, the store gets the head, and Redis mirrors it.

    Redis issues generations only to the session's writer, and they only grow. So whatever an earlier writer
    still manages to write ranks below its successor's heads.
    """

    def __init__(
        self, store: Store, records: HeadRecords, locks: SessionLocks, worker_store: WorkerStore
    ) -> None:
        self.records = records
        self.snapshot_store = worker_store.snapshot_store
        self._store = store
        self._locks = locks
        self._worker_store = worker_store

    @property
    def store_id(self) -> str:
        """The id of this worker's store. Raises `StoreUnavailableError` if that has never been reached."""
        if self._worker_store.id is None:
            raise StoreUnavailableError("The store has not been reached yet")
        return self._worker_store.id

    def read(self, root: str) -> tuple[HeadState, Head | None]:
        """Return what Redis knows of a session's head, and the head. Redis learns of one that it has lost."""
        state = self.records.read(root)
        head = self.snapshot_store.read_head(root)
        if head is None or head.time <= (state.deleted_at or 0):  # the store may not know of that yet
            return state, None
        if head.generation > state.generation:
            self.records.record(root, self._summarize(head), None)
            if head.profile and head.name:
                kept_until = state.now + head.retention_seconds
                found = summaries.FoundSession(
                    root, head.profile, head.name, head.labels, head.time, kept_until
                )
                summaries.register_sessions(self._store, [found])
            state = self.records.read(root)
        return state, head

    def read_unknown(self) -> None:
        """Read each head in the store that Redis does not know, so that its session is listed."""
        for root in self.snapshot_store.list_sessions():
            if not self.records.read(root).head:
                with suppress(DamagedObjectError):  # pruning reports it
                    self.read(root)

    def move(
        self, writes: Transaction, root: str, state: HeadState, previous: Head | None, head: Head
    ) -> bool:
        """Write the head that follows `previous`. Return False if `state.writer` may no longer do that.

        The new head's `generation`, `left_copies`, `name` and `labels` are filled in.
        """
        left_copies = dict(previous.left_copies) if previous else {}
        # A head that Redis did not accept may have come too late to be checked out.
        if previous and previous.place and previous.generation == state.head:
            left_copies[previous.place] = describe_files(previous.contents)
        kept = [it for it in left_copies.items() if it[0] != head.place][-MAX_LEFT_COPIES:]
        known = {"name": previous.name, "labels": previous.labels} if previous else {}
        head = self._identify(root, head.model_copy(update={"left_copies": dict(kept), **known}))
        generation = self.records.issue_generation(root, state.writer)
        if generation is None:
            return False
        if previous and head.model_copy(update={"generation": state.head, "time": previous.time}) == previous:
            head = previous  # nothing has changed
        else:
            head = head.model_copy(update={"generation": generation})
        is_empty = self._worker_store.is_shared and state.is_portable and not state.has_saved_files
        summary = self._summarize(head, is_empty=is_empty)
        is_written = head is previous or writes.write_head(root, head)
        return is_written and self.records.record(root, summary, state.writer)

    def release(self, root: str, state: HeadState, head: Head) -> bool:
        """Record that no copy continues the head, so that the live one may be removed. See `move`."""
        with transaction(self.snapshot_store) as writes:
            return self.move(writes, root, state, head, head.model_copy(update={"place": None}))

    def create(self, writes: Transaction, root: str, head: Head) -> bool:
        """Write a fork's first head. Return False if that session has a workspace or a head already."""
        with self._locks.hold(root):  # which the start of an environment takes too
            state, found = self.read(root)
            generation = None if found else self.records.issue_generation(root, "", is_new=True)
            if generation is None:
                return False
            update = {"generation": generation, "time": state.now, "place": None, "is_fork": True}
            head = self._identify(root, head.model_copy(update=update))
            summary = self._summarize(head)
            return writes.write_head(root, head) and self.records.record(root, summary, "")

    def predates_deletion(self, root: str, head: Head | None, backend: Backend, place: str) -> bool:
        """Return whether a copy, which must not be the live one, is from before its session was deleted."""
        if head and place in head.left_copies:
            return False
        deleted_at = self.snapshot_store.read_deletion_time(root)
        modified = None if deleted_at is None else backend.workspace_modified(root)
        return deleted_at is not None and modified is not None and modified < deleted_at

    def _identify(self, root: str, head: Head) -> Head:
        """Add what is needed to list the session again after Redis has lost it."""
        if identity := summaries.read_identity(self._store, root):
            return head.model_copy(
                update={"profile": identity.profile, "name": identity.id, "labels": identity.labels}
            )
        return head

    def _summarize(self, head: Head, *, is_empty: bool = False) -> HeadSummary:
        """`is_empty` says that the session is known to have had no files, even if the head has no tree."""
        portable: Literal["files", "empty"] | None = "empty" if is_empty else None
        if head.contents.workspace:
            portable = "files" if has_copy_files(head) else "empty"
        return HeadSummary(
            store=self.store_id,
            generation=str(head.generation),
            time=head.time,
            place=head.place or "",
            portable=portable,
            profile=head.profile,
            retention_seconds=head.retention_seconds,
        )


def has_restarted(head: Head, boot_id: str) -> bool:
    """Return whether the machine of the live copy, whose boot id is now `boot_id`, has restarted."""
    return bool(head.boot_id and boot_id and head.boot_id != boot_id)


def has_copy_files(head: Head) -> bool:
    """Return whether a copy that equals the head has any files."""
    parts = describe_files(head.contents)
    return "workspace" in parts or ("home" in parts and not head.is_home_ephemeral)


def describe_files(contents: Contents) -> dict[str, str]:
    """Return the digest of each part that has files."""
    trees = {"workspace": contents.workspace, "home": contents.home}
    return {part: tree.digest for part, tree in trees.items() if tree and tree.entries}
