"""Keeps files as a snapshot when they cannot stay in their session, such as those of a stale copy."""

import logging

from hermes_tasks.environments.heads import Heads, describe_files
from hermes_tasks.snapshots.records import Contents, Head, SnapshotRecord
from hermes_tasks.snapshots.transactions import Transaction
from hermes_tasks.store.heads import HeadState

logger = logging.getLogger(__name__)


def keep_recovered(
    heads: Heads,
    writes: Transaction,
    root: str,
    place: str,
    state: HeadState,
    head: Head,
    contents: Contents,
) -> SnapshotRecord | None:
    """Make a named snapshot of a stale copy's `contents`, and return it.

    Return None if the copy has nothing of its own: it is empty, or it has not changed since it was last
    saved. `state` must have been read before the contents.
    """
    files = describe_files(contents).items()
    if files <= describe_files(head.contents).items() or files <= head.left_copies.get(place, {}).items():
        return None
    return keep_as_snapshot(heads, writes, root, state, head, contents)


def keep_as_snapshot(
    heads: Heads, writes: Transaction, root: str, state: HeadState, head: Head, contents: Contents
) -> SnapshotRecord:
    """Return a named snapshot with the files of `contents`, and make one if there is none."""
    files, snapshot_store = describe_files(contents).items(), heads.snapshot_store
    for record in snapshot_store.list_snapshots(root):  # an earlier attempt may have got this far
        if record.name and files <= describe_files(record.contents).items():
            return record
    snapshot_id = snapshot_store.new_snapshot_id(state.now)
    record = SnapshotRecord(
        id=snapshot_id, name=f"recovered-{snapshot_id}", time=state.now, contents=contents
    )
    writes.write_snapshot(root, record)
    heads.records.record_snapshots(root, heads.store_id, head.retention_seconds)
    logger.warning("Files of the workspace %s are kept in the snapshot %s.", root, record.name)
    return record
