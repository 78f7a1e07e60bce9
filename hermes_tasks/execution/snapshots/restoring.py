"""The operation `restore`: it saves what it is about to replace, and then replaces each part in turn."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.trees import TreeChangedError
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.snapshots.failures import build_failure, to_failure
from hermes_tasks.execution.snapshots.files import SessionFiles, open_files
from hermes_tasks.execution.snapshots.reading import NO_WORKSPACE, join_paths
from hermes_tasks.execution.snapshots.records import SessionSnapshots, describe, list_skipped
from hermes_tasks.model.reasons import MOVED_REASONS
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError
from hermes_tasks.snapshots.records import Contents, Part, SnapshotRecord, Tree
from hermes_tasks.snapshots.transactions import transaction
from hermes_tasks.store import snapshot_calls
from hermes_tasks.tools.context import ToolContext

MAX_ATTEMPTS = 4
_PARTS: tuple[Part, ...] = ("workspace", "home")
_UNCHANGED = "Nothing was changed."
_INTERRUPTED = "A restore of the session's files was interrupted. Check them before you rely on them."


def restore(call: RunningCall, context: ToolContext, *, snapshot: str) -> dict[str, Any]:
    """Restore a snapshot, and return the one that undoes that."""
    if call.dependencies.snapshots.provider.backend(context.profile.terminal).borrowed_folder is not None:
        message = (
            "The session works in a folder that is not its own, and such a folder is never restored over. "
            "Fork the session to get the snapshot's files."
        )
        raise build_failure("borrowed_folder", message)
    snapshots = SessionSnapshots(call, context)
    state = snapshots.read_call()
    ids = [snapshots.derive_id(state, number) for number in range(MAX_ATTEMPTS)]
    inherited = (
        next(filter(None, map(snapshots.read, reversed(ids))), None) if call.claimed.takeover else None
    )
    if inherited and state.has_restored:
        return describe(inherited)
    target = snapshots.find(snapshot)
    with open_files(call, context) as files:
        return describe(_Restore(call, context, snapshots, files, target, inherited).run(ids))


class _Restore:
    """One worker's part in a restore. `inherited` is the undo snapshot that an earlier worker has made."""

    def __init__(
        self,
        call: RunningCall,
        context: ToolContext,
        snapshots: SessionSnapshots,
        files: SessionFiles,
        target: SnapshotRecord,
        inherited: SnapshotRecord | None,
    ) -> None:
        self._call = call
        self._context = context
        self._snapshots = snapshots
        self._files = files
        self._target = target
        self._is_inherited = inherited is not None
        self._undo = inherited
        self._replaced: dict[Part, Tree] = {}
        """What each part was, for the parts that have been restored."""
        self._is_uncertain = self._is_inherited
        """Whether files may have changed in a way that `_replaced` does not show."""
        self._left_alone: list[str] = []

    def run(self, ids: list[str]) -> SnapshotRecord:
        try:
            self._replace_trees(ids)
        except (SnapshotStoreError, CallFailedError) as error:
            if self._call.cancel_scope.reason in MOVED_REASONS:
                raise
            raise to_failure(error, self._roll_back()) from None
        assert self._undo is not None
        self._finish(self._undo)
        return self._undo

    def _replace_trees(self, ids: list[str]) -> None:
        for snapshot_id in ids:
            is_last = snapshot_id == ids[-1]
            current = self._save_current(snapshot_id)
            wanted = {
                part: (tree, current[part])
                for part in current
                if (tree := getattr(self._target.contents, part)) and tree.digest != current[part].digest
            }
            try:
                # Unchanged files are not stored again, so damage to their stored copies is still unknown.
                for tree, old in wanted.values():
                    self._files.verify(old, tree)
            except DamagedObjectError:
                if is_last:
                    raise
                continue  # the reader has marked the pack, so the next save stores those files again
            # One part's restore is all or nothing, but it cannot see damage in the part that follows it.
            for tree, old in list(wanted.values())[1:]:
                self._files.verify(tree, old)
            try:
                for part, (tree, old) in wanted.items():
                    self._replace(part, tree, old)
                return
            except TreeChangedError as error:
                if is_last:
                    message = (
                        f"'{shorten(error.path)}' keeps changing. Stop what writes to it, and try again."
                    )
                    raise build_failure("files_changing", message) from None

    def _save_current(self, snapshot_id: str) -> dict[Part, Tree]:
        """Save the parts that have yet to be restored, see that a snapshot has them, and return them."""
        snapshots, earlier = self._snapshots, self._undo
        with transaction(snapshots.snapshot_store) as writes:
            began, exported = snapshots.read_call().now, self._files.export_shells()
            parts = _PARTS[:1] if exported.home == "none" else _PARTS
            current = {
                it: tree for it in parts if it not in self._replaced and (tree := self._files.save(it))
            }
            trees = self._replaced | current
            contents = Contents(
                workspace=trees.get("workspace"), home=trees.get("home"), shells=exported.shells
            )
            record = SnapshotRecord(id=snapshot_id, name=None, time=began, contents=contents)
            if earlier and self._is_inherited:
                if not all(_has_tree(part, tree, earlier, self._target) for part, tree in current.items()):
                    extra_id = snapshots.snapshot_store.new_snapshot_id(began)
                    snapshots.write(writes, record.model_copy(update={"id": extra_id}))
                return current
            self._undo = snapshots.write(writes, record)
            if self._undo != record:  # an earlier worker has only just written its own
                raise CallFailedError("worker_lost", "Another worker had begun the restore.")
        if earlier:
            snapshots.delete(earlier)
        return current

    def _replace(self, part: Part, tree: Tree, old: Tree) -> None:
        with self._open_scope() as scope:
            self._left_alone += self._restore_part(part, tree, old, scope)
        self._replaced[part] = old

    def _restore_part(
        self, part: Part, tree: Tree, current: Tree, scope: CancelScope, *, ignores_quota: bool = False
    ) -> list[str]:
        try:
            return self._files.restore(part, tree, current, scope, ignores_quota=ignores_quota)
        except CallFailedError as error:
            self._is_uncertain |= error.code in ("environment_lost", "timeout")
            raise

    @contextmanager
    def _open_scope(self) -> Iterator[CancelScope]:
        """Yield the scope for the next step. Once a part is restored, a cancel no longer stops the rest."""
        cancel_scope = self._context.cancel_scope
        if not self._replaced:
            yield cancel_scope
            return
        shielded = CancelScope.shielded(cancel_scope.root_session)

        def pass_on(reason: str) -> None:
            if reason in (*MOVED_REASONS, "shutdown"):
                shielded.cancel(reason)

        with cancel_scope.on_cancel(pass_on):
            yield shielded

    def _roll_back(self) -> str:
        """Put back the parts that have been restored. Return a sentence about the state of the files."""
        with suppress(SnapshotStoreError, CallFailedError), self._open_scope() as scope:
            for part, old in list(self._replaced.items()):
                restored = getattr(self._target.contents, part)
                self._restore_part(part, old, restored, scope, ignores_quota=True)
                del self._replaced[part]
        if self._undo and (self._replaced or self._is_uncertain):
            self._tell_sessions(_INTERRUPTED, is_finished=False)
            return f"Some files may have been restored. The snapshot {self._undo.id} has what they replaced."
        if self._undo:
            with suppress(SnapshotStoreError):
                self._snapshots.delete(self._undo)
        return _UNCHANGED

    def _finish(self, undo: SnapshotRecord) -> None:
        """Restore the shells, save the result, and tell the sessions and the caller what has happened."""
        warnings = []
        if self._target.contents.workspace is None:
            warnings.append(f"{NO_WORKSPACE}, so the workspace is as it was.")
        if self._left_alone:
            paths = join_paths(self._left_alone)
            warnings.append(f"Some paths are mounts or cannot be read, and were left as they were: {paths}.")
        if skipped := list_skipped(self._target.contents):
            warnings.append(f"The snapshot lacks some paths, which could not be read: {join_paths(skipped)}.")
        taken = f"{datetime.fromtimestamp(self._target.time, UTC):%Y-%m-%d %H:%M:%S} UTC"
        try:
            with self._open_scope() as scope:
                warnings += self._files.import_shells(self._target.contents, scope)
        except CallFailedError as error:
            self._tell_sessions(_INTERRUPTED, is_finished=False)
            outcome = (
                "The files are restored, but the directory and the variables may not be. The snapshot "
                f"{undo.id} has what was replaced."
            )
            raise to_failure(error, outcome) from None
        with self._open_scope() as scope:  # or the loss of this worker would undo a finished restore
            self._call.dependencies.snapshots.saver.save_paused(self._files.environment, scope)
        notice = (
            f"The session's files, directory and exported variables were put back to a snapshot from "
            f"{taken}. Changes since then are undone, so read a file again before you edit it."
        )
        self._tell_sessions(" ".join([notice, *warnings]), is_finished=True)
        self._context.notices.extend(warnings)

    def _tell_sessions(self, notice: str, *, is_finished: bool) -> None:
        dependencies, masked = self._call.dependencies, self._context.mask(notice)
        record = partial(snapshot_calls.record_restore, dependencies.store, self._call.claimed, masked)
        dependencies.retry_until_halted(partial(record, is_finished=is_finished))


def _has_tree(part: Part, tree: Tree, *records: SnapshotRecord) -> bool:
    kept = (getattr(record.contents, part) for record in records)
    return any(it and it.digest == tree.digest for it in kept)
