"""Brings a new environment up to its session's head, before any call runs in it."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from hermes_tasks.backends.base import Backend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import replace_surrogates
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.checkout_target import CheckoutTarget
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.heads import Heads, has_copy_files, has_restarted
from hermes_tasks.environments.recovered import keep_as_snapshot, keep_recovered
from hermes_tasks.environments.shells import import_shells
from hermes_tasks.environments.trees import TreeTransfers
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError, StoreUnavailableError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.records import Contents, Head, Part, Tree
from hermes_tasks.snapshots.transactions import transaction
from hermes_tasks.store.environments import Checkout, EnvironmentSpec
from hermes_tasks.store.heads import HeadState
from hermes_tasks.store.workspaces import WorkspaceStore

PROGRESS_INTERVAL = 0.5
IMPORT_TIMEOUT = 30
"""The guest may have to read its start-up files again."""
_UNKNOWN = "The store cannot be reached. If this session has had files before, they come back when it can."
_INCOMPLETE = "Some files could not be read when the session was saved, and are missing."
_LEFT_OUT = "Some saved files could not be put back here, since something else is mounted in their place."
_RESTARTED = (
    "The session's machine has restarted, which can damage recently written files. Their last save is kept "
    "in the snapshot {}."
)
_NO_HOME = "The home folder could not be put back, and is kept in the snapshot {}. {}"
_OTHER_HOME = (
    "Some files in the home folder differ from those in the session's last one, which is kept in the "
    "snapshot {}."
)
_FOREIGN_HOME = "The home folder here is not the session's own, and does not have the earlier one's files."
logger = logging.getLogger(__name__)


class DeletedCopyError(Exception):
    """The place still has the files of a deleted session with this name, whose deletion Redis has lost."""


class Checkouts:
    """Gives a new environment the saved files that its place lacks, its home folder and its shells.

    It runs between an environment's reservation, which shuts earlier writers out, and its activation. An
    environment whose checkout was interrupted therefore never gets a call, and is never saved.
    """

    def __init__(
        self, heads: Heads, trees: TreeTransfers, workspaces: WorkspaceStore, worker_store: WorkerStore
    ) -> None:
        self._heads = heads
        self._trees = trees
        self._workspaces = workspaces
        self._worker_store = worker_store

    @contextmanager
    def run(
        self,
        spec: EnvironmentSpec,
        backend: Backend,
        connection: GuestConnection,
        progress: Callable[[str], None],
    ) -> Iterator[Checkout | None]:
        """Check the head out, and then run the block that activates the environment.

        Raise `CallFailedError` if the files are in the store and cannot be had.
        """
        target = CheckoutTarget(spec, backend, connection, CancelScope.shielded(spec.token))
        outcome = run_in_thread("checkout", partial(self._check_out, target))
        try:
            while wait([outcome], PROGRESS_INTERVAL).not_done:
                connection.ping()
                progress("Fetching the session's files from the store")
            checkout = outcome.result()
        except SnapshotStoreError as error:
            self._worker_store.report_failure(error)
            message = f"The session's files could not be fetched, so nothing was run. {error}."
            raise CallFailedError("workspace_unreachable", message, started=False) from None
        finally:
            target.cancel_scope.cancel("session_closed")
            wait([outcome])  # the next start must not find this one still at work
        yield checkout
        if target.taken_head:
            # Only a wiped Redis needs this, and the first save does it too.
            with suppress(SnapshotStoreError, HermesTasksError):
                self._record_taken(target, target.taken_head)

    def _record_taken(self, target: CheckoutTarget, head: Head) -> None:
        """Record in the store that the copy at this place is the live one."""
        spec, state = target.spec, self._heads.records.read(target.spec.session)
        contents = head.contents if spec.persistent else Contents()
        if not self._worker_store.is_shared:  # the copy is the only one from now on
            contents = contents.model_copy(update={"workspace": None})
        changes = {
            "place": spec.place,
            "boot_id": target.exported.boot_id,
            "is_fork": False,
            "contents": contents,
        }
        if state.writer == spec.id and state.live == spec.place:
            with transaction(self._heads.snapshot_store) as writes:
                self._heads.move(writes, spec.session, state, head, head.model_copy(update=changes))

    def complete(self, environment: Environment, head: Head, scope: CancelScope) -> None:
        """Add the home folder's files and the shells that were pending, without undoing later changes."""
        target = CheckoutTarget(environment.record, environment.backend, environment.connection, scope)
        try:
            self._restore_session(target, head, keep_existing=True)
        except DamagedObjectError as error:
            logger.warning(
                "The workspace %s goes on without its home folder. %s.", target.spec.session, error
            )

    def _check_out(self, target: CheckoutTarget) -> Checkout | None:
        spec, state = target.spec, self._heads.records.read(target.spec.session)
        if not (spec.persistent or state.has_saved_files):
            return None
        state = self._forget_removed_copy(target, state)
        needs_files = bool(state.head and state.is_portable) and target.needs_head(
            state, has_files=state.has_saved_files
        )
        try:
            state, head = self._heads.read(spec.session) if needs_files else self._read_quickly(spec.session)
        except SnapshotStoreError as error:
            if needs_files or (isinstance(error, DamagedObjectError) and not state.is_known):
                raise
            return self._go_without_store(target, state, error)
        if not spec.persistent and not (head and head.is_fork):
            return None
        if needs_files and state.has_saved_files and not (head and head.contents.workspace):
            raise SnapshotStoreError("This worker's store has no save of them")
        is_live = state.is_known and state.live == spec.place
        may_be_deleted = (
            self._worker_store.is_shared and spec.has_own_workspace and not (is_live or target.is_empty)
        )
        if may_be_deleted and self._heads.predates_deletion(spec.session, head, target.backend, spec.place):
            raise DeletedCopyError
        return self._apply(target, state, head)

    def _forget_removed_copy(self, target: CheckoutTarget, state: HeadState) -> HeadState:
        """Keep a workspace that was created just now from passing for the live copy, even if this fails."""
        spec = target.spec
        is_live = spec.has_own_workspace and state.live == spec.place and state.has_saved_files
        if not is_live or state.is_emptied or "workspace" not in target.folders.new_parts:
            return state
        self._workspaces.forget(spec.place, spec.session)
        return self._heads.records.read(spec.session)

    def _read_quickly(self, root: str) -> tuple[HeadState, Head | None]:
        """Read the head for a call that can do without it, and so must not wait long."""
        if not self._worker_store.is_available:
            raise StoreUnavailableError("The store is unavailable")
        outcome = run_in_thread("read-head", partial(self._heads.read, root))
        if wait([outcome], TIMINGS.head_timeout if self._worker_store.is_shared else None).not_done:
            raise StoreUnavailableError("The store is slow to answer")
        return outcome.result()

    def _go_without_store(
        self, target: CheckoutTarget, state: HeadState, error: SnapshotStoreError
    ) -> Checkout:
        checkout = self._describe(target, state, None)
        if isinstance(error, DamagedObjectError):
            self._worker_store.report_failure(error)
            return checkout.model_copy(update={"shells": "reset", "notices": [f"{error}."]})
        if state.is_known:
            return checkout.model_copy(update={"shells": "pending"}) if state.head else checkout
        is_new = self._worker_store.is_shared and target.spec.borrowed is None and target.is_empty
        changes = {"shells": "pending", "is_portable": is_new, "notices": [_UNKNOWN] if is_new else []}
        return checkout.model_copy(update=changes)

    def _apply(self, target: CheckoutTarget, state: HeadState, head: Head | None) -> Checkout:
        is_restored = head is not None and self._update_copy(target, state, head)
        changes: dict[str, Any] = {"has_read_store": True, "has_restored_files": is_restored}
        if (
            self._worker_store.is_shared
            and target.spec.borrowed is None
            and not is_restored
            and target.is_empty
        ):
            changes["is_portable"] = True
        checkout = self._describe(target, state, head, is_restored=is_restored)
        if head and head.contents.shells and not target.takes_shells(head):
            changes["has_other_cwd"] = True
        try:
            if head:
                self._restore_session(target, head, keep_existing=False)
        except DamagedObjectError as error:
            target.notices.append(f"{error}.")
            changes["shells"] = "reset"
        except StoreUnavailableError as error:
            self._worker_store.report_failure(error)
            changes["shells"] = "pending"
        return checkout.model_copy(
            update=changes | {"notices": list(map(replace_surrogates, target.notices))}
        )

    def _update_copy(self, target: CheckoutTarget, state: HeadState, head: Head) -> bool:
        """Restore the head's workspace, unless the copy here is at least as new. Return whether it did."""
        if head.contents.workspace is None or target.spec.borrowed is not None:
            return False
        if target.needs_head(state, has_files=has_copy_files(head)) or target.has_lost_part(state, head):
            self._restore_copy(target, state, head)
            return True
        if not has_restarted(head, target.exported.boot_id):
            return False
        try:
            if not state.used_at:
                self._restore_copy(target, state, head)
                return True
            # Each side may have something that the other lacks.
            target.notices.append(_RESTARTED.format(self._keep_head(target)))
            target.taken_head = head
        except StoreUnavailableError as error:  # the files are here, and the first save keeps the head
            self._worker_store.report_failure(error)
        return False

    def _keep_head(self, target: CheckoutTarget) -> str | None:
        """Make a snapshot of the head, and return its name."""
        root = target.spec.session
        with transaction(self._heads.snapshot_store) as writes:
            state, head = self._heads.read(root)
            if head is None:
                raise SnapshotStoreError("The session has been deleted")
            return keep_as_snapshot(self._heads, writes, root, state, head, head.contents).name

    def _describe(
        self, target: CheckoutTarget, state: HeadState, head: Head | None, *, is_restored: bool = False
    ) -> Checkout:
        """Work out what the session has lost, by comparing what it last did with what was saved."""
        is_older = state.head > (head.generation if head else 0) and head is not None
        has_moved = target.spec.borrowed is None and state.is_portable and state.live != target.spec.place
        missing_since = state.untold_loss_at
        if missing_since is None and (is_restored or has_moved) and (state.used_at or is_older):
            missing_since = head.time if head and is_restored else 0
            logger.warning("The workspace %s may lack changes since its last save.", target.spec.session)
        is_current = state.is_known and (state.used_at or 0) <= (state.ended_at or 0) and not is_older
        if head is None:
            is_current = is_current and not state.head
        return Checkout(
            store=self._worker_store.id,
            is_portable=has_moved,
            is_head_known=bool(state.head),
            missing_since=missing_since,
            shells="kept" if is_current else "older" if head else "reset",
        )

    def _restore_copy(self, target: CheckoutTarget, state: HeadState, head: Head) -> None:
        """Make this place's copy equal to the head."""
        spec = target.spec
        current = (
            Contents() if target.folders.workspace_is_empty else self._keep_stale_copy(target, state, head)
        )
        if state.live == spec.place:  # a copy that is only partly restored must not pass for the live one
            self._heads.release(spec.session, state, head)
        for part in target.copy_parts:
            self._restore(target, part, getattr(head.contents, part), getattr(current, part))
        target.taken_head = head

    def _keep_stale_copy(self, target: CheckoutTarget, state: HeadState, head: Head) -> Contents:
        """Store what the copy holds, keep what only it has as a snapshot, and return all of it."""
        spec, snapshot_store = target.spec, self._worker_store.snapshot_store
        with transaction(snapshot_store) as writes:
            contents = Contents.model_validate({it: self._save(target, it, head) for it in target.copy_parts})
            own = contents.model_copy(update=dict.fromkeys(target.folders.new_parts))
            record = keep_recovered(self._heads, writes, spec.session, spec.place, state, head, own)
        if record:
            target.notices.append(f"Changes that were never saved are kept in the snapshot {record.name}.")
        return contents

    def _restore_session(self, target: CheckoutTarget, head: Head, *, keep_existing: bool) -> None:
        """Restore the shells, and a home folder that does not come with the copy of the workspace."""
        home, kind = head.contents.home, target.exported.home
        if home and home.entries and kind == "none" and target.taken_head:
            target.notices.append(_FOREIGN_HOME)
        if home and home.entries and target.lacks_home(head):
            try:
                left_alone = self._restore(
                    target, "home", home, None, keep_existing=keep_existing or kind == "persistent"
                )
                if left_alone and kind == "persistent":  # it is from earlier settings, and may be older
                    target.notices.append(_OTHER_HOME.format(self._keep_head(target)))
            except CallFailedError as error:
                if target.cancel_scope.reason or error.code == "environment_lost":
                    raise
                # A new image may have no room for it. The next save would then drop it.
                target.notices.append(_NO_HOME.format(self._keep_head(target), error))
        if target.takes_shells(head):
            with target.cancel_scope.child(IMPORT_TIMEOUT) as scope:
                target.notices += import_shells(
                    target.connection,
                    head.contents.shells,
                    scope,
                    keep_existing=keep_existing,
                    trees=head.contents,
                    has_new_files=target.has_new_files,
                    link_folders=partial(target.backend.link_folders, target.spec.id),
                )

    def _save(self, target: CheckoutTarget, part: Part, head: Head) -> Tree | None:
        parent = getattr(head.contents, part)
        return self._trees.save(
            target.connection, part, profile=target.spec.profile, parent=parent, **target.tree_options
        )

    def _restore(
        self,
        target: CheckoutTarget,
        part: Part,
        tree: Tree | None,
        current: Tree | None,
        *,
        keep_existing: bool = False,
    ) -> list[str]:
        """Restore a part, and return some of the paths at which something else had to stay."""
        if tree is None or not (tree.entries or (current and current.entries)):
            return []
        left_alone = self._trees.restore(
            target.connection,
            part,
            tree,
            current=current,
            keep_existing=keep_existing,
            ignores_quota=True,
            **target.tree_options,
        )
        target.has_new_files = True
        target.notices += [_INCOMPLETE] * bool(tree.skipped) + [_LEFT_OUT] * bool(
            left_alone and not keep_existing
        )
        return left_alone
