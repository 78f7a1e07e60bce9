"""The operations `snapshot`, `snapshots` and `changes`, which leave the session's files as they are."""

from typing import Any

from hermes_tasks.common.text import shorten
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.snapshots.files import open_files
from hermes_tasks.execution.snapshots.records import SessionSnapshots, describe, list_skipped
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.records import Contents, SnapshotRecord
from hermes_tasks.snapshots.transactions import transaction
from hermes_tasks.tools.context import ToolContext

NO_WORKSPACE = "The snapshot holds only a recovered home folder"


def take_snapshot(call: RunningCall, context: ToolContext, *, name: str | None) -> dict[str, Any]:
    snapshots = SessionSnapshots(call, context)
    snapshot_id = snapshots.derive_id(snapshots.read_call())
    record = snapshots.read(snapshot_id) if call.claimed.takeover else None
    if record is None:
        with open_files(call, context) as files, transaction(snapshots.snapshot_store) as writes:
            began = snapshots.read_call().now
            contents = files.save_all(files.export_shells())
            record = SnapshotRecord(id=snapshot_id, name=name, time=began, contents=contents)
            record = snapshots.write(writes, record)
    warn_of_skipped(context, record.contents)
    return describe(record)


def list_snapshots(call: RunningCall, context: ToolContext) -> list[dict[str, Any]]:
    return list(map(describe, SessionSnapshots(call, context).list_all()))


def list_changes(call: RunningCall, context: ToolContext, *, snapshot: str) -> dict[str, list[str]]:
    tree = SessionSnapshots(call, context).find(snapshot).contents.workspace
    if tree is None:
        raise CallFailedError("invalid_arguments", f"{NO_WORKSPACE}, so there is nothing to compare.")
    with open_files(call, context) as files:
        return files.compare(tree)._asdict()


def warn_of_skipped(context: ToolContext, contents: Contents) -> None:
    if skipped := list_skipped(contents):
        context.notices.append(f"Some paths could not be read, and were left out: {join_paths(skipped)}.")


def join_paths(paths: list[str]) -> str:
    return ", ".join(map(shorten, paths[:5])) + (" and more" if len(paths) > 5 else "")
