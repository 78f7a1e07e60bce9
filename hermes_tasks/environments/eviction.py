"""Saves or evicts one copy that has no environment. `copy_upkeep.py` and a drain decide when."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.bundle import CONTAINER_WORKSPACE
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.text import shorten
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.copy_places import CopyPlace
from hermes_tasks.environments.heads import Heads, describe_files, has_copy_files, has_restarted
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.recovered import keep_as_snapshot, keep_recovered
from hermes_tasks.environments.shells import export_shells
from hermes_tasks.environments.temporary_guests import CopyClaim, CopyInUseError, TemporaryGuests
from hermes_tasks.environments.trees import BACKGROUND_NICENESS, TreeTransfers
from hermes_tasks.offload.streaming import StreamingJob
from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.records import Contents, Head, Part, Tree
from hermes_tasks.snapshots.transactions import Transaction, list_trees, transaction
from hermes_tasks.snapshots.verification import verify_trees
from hermes_tasks.store.copies import CopyRecords, CopyState
from hermes_tasks.store.heads import HeadState
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.workspaces import WorkspaceStore

Goal = Literal["save", "tidy", "evict", "drain"]
"""`save` removes nothing. `tidy` also removes a copy that is stale or deleted, and `evict` a live one.

`drain` does not even wait until a stale copy's session has been saved elsewhere.
"""
_TINY_BYTES = 1024 * 1024
_TINY_ENTRIES = 300
logger = logging.getLogger(__name__)


class CopyKeptError(Exception):
    """The copy has to stay for now. The message says why."""


@dataclass
class _Work:
    """One attempt on a claimed copy."""

    claim: CopyClaim
    goal: Goal
    is_urgent: bool
    profile: str | None
    state: HeadState
    head: Head | None
    boot_id: str = ""

    @property
    def saved(self) -> Contents:
        return self.head.contents if self.head else Contents()


class Evictor:
    """Moves what a copy holds into the store, and removes the copy once it has been read back from there.

    It holds the session's lock only while it removes a copy. Until then a call can start an environment,
    which makes Redis refuse each further step.
    """

    def __init__(
        self,
        provider: BackendProvider,
        guests: TemporaryGuests,
        records: CopyRecords,
        workspaces: WorkspaceStore,
        locks: SessionLocks,
        heads: Heads,
        trees: TreeTransfers,
    ) -> None:
        self._provider = provider
        self._guests = guests
        self._records = records
        self._workspaces = workspaces
        self._locks = locks
        self._heads = heads
        self._trees = trees

    def run(self, place: CopyPlace, root: str, goal: Goal, *, is_urgent: bool) -> None:
        """Work on a copy. Unless someone waits for that, the work gives way to the session's calls.

        Raises `CopyInUseError`, `CopyKeptError`, and the errors of the backend, the store and the broker.
        """
        try:
            self._attempt(place, root, goal, is_urgent)
        except DamagedObjectError as error:
            logger.warning("%s. The workspace %s is saved again.", error, root)
            self._attempt(place, root, goal, is_urgent)

    def forget_missing(self, place: CopyPlace, root: str) -> None:
        """Have Redis forget a copy if the place does not hold it."""
        with self._guests.claim(place, root) as claim, self._lock_unused(claim):
            if root not in place.backend.workspaces():
                self._workspaces.forget(place.id, root)

    def _attempt(self, place: CopyPlace, root: str, goal: Goal, is_urgent: bool) -> None:
        with self._guests.claim(place, root) as claim:
            copy = self._describe_unused(claim)
            if copy.has_calls and not is_urgent:
                raise CopyInUseError
            with transaction(self._heads.snapshot_store) as writes:
                work = _Work(claim, goal, is_urgent, copy.profile, *self._heads.read(root))
                if work.state.writer != claim.writer:
                    raise CopyInUseError
                may_remove = self._is_deleted(work) or self._keep_contents(work, writes)
            if may_remove and goal != "save":
                self._remove(claim)

    def _describe_unused(self, claim: CopyClaim) -> CopyState:
        for copy in self._records.describe(claim.place.id, self._heads.store_id, [claim.root]):
            if copy.is_unused and copy.writer == claim.writer:
                return copy
        raise CopyInUseError

    def _is_deleted(self, work: _Work) -> bool:
        """Return whether the copy is from before its session was deleted."""
        place, root, state = work.claim.place, work.claim.root, work.state
        if state.live == place.id and (state.is_known or state.writer):  # it has been used since
            return False
        return self._heads.predates_deletion(root, work.head, place.backend, place.id)

    def _keep_contents(self, work: _Work, writes: Transaction) -> bool:
        """Put what the copy holds in the store. Return whether the copy is now to be removed."""
        place, state = work.claim.place, work.state
        is_live = state.live == place.id
        if is_live and state.has_environment:  # it is starting at another place
            raise CopyInUseError
        if not is_live and work.goal != "drain" and (work.goal == "save" or not work.saved.workspace):
            raise CopyKeptError("It is kept until its session's newer copy has been saved")
        found = self._read(work)
        if not is_live:
            self._recover(work, writes, found)
            return True
        if not _is_worth_saving(work, found):
            # On some cloud volumes, files show up late.
            if not place.is_cache or work.goal == "save":
                return False
            self._recover(work, writes, found)
        else:
            if work.saved.workspace and state.used_at is None:  # the head may have what cannot be read now
                _require_complete(found)
            self._move_head(work, writes, found)
            if work.goal not in ("evict", "drain"):
                return False
            if _differs(found, work.saved):  # a home from earlier settings
                self._recover(work, writes, found)
            _require_complete(found)
            self._verify(work, work.saved)
        if work.head and not self._heads.release(work.claim.root, work.state, work.head):
            raise CopyInUseError
        return True

    def _read(self, work: _Work) -> Contents:
        """Store the copy's folders, and return them as trees."""
        claim, place = work.claim, work.claim.place
        parts: list[Part] = ["workspace", "home"] if place.is_state_folder else ["workspace"]
        trees: dict[str, Tree | None] = {}
        with self._guests.start(claim, work.profile) as connection:
            work.boot_id = export_shells(connection, claim.cancel_scope).boot_id
            for part in parts:
                parent: Tree | None = getattr(work.saved, part)
                tree = self._trees.save(
                    connection,
                    part,
                    workspace=claim.root,
                    place=place.id,
                    profile=work.profile,
                    parent=parent,
                    cancel_scope=claim.cancel_scope,
                    is_background=not work.is_urgent,
                )
                trees[part] = tree and tree.model_copy(update={"path": self._find_path(work, part, tree)})
        claim.confirm()  # otherwise the copy may have been replaced or removed while it was read
        if trees["workspace"] is None:
            raise BackendError("Its guest sent no list of files")
        return Contents.model_validate(trees)

    def _find_path(self, work: _Work, part: Part, tree: Tree) -> str:
        """Return where the session saw a folder, which is not always where the temporary guest does."""
        place, parent = work.claim.place, getattr(work.saved, part)
        if parent and work.head and work.head.place == place.id:
            return str(parent.path)
        terminal = self._guests.find_terminal(place, work.profile)
        is_mounted = terminal.confine or terminal.backend == "singularity"
        return (
            CONTAINER_WORKSPACE if part == "workspace" and place.is_state_folder and is_mounted else tree.path
        )

    def _move_head(self, work: _Work, writes: Transaction, found: Contents) -> None:
        """Save the live copy, and update `work`. What ended with its environment is taken from the head."""
        claim, previous, saved = work.claim, work.head, work.saved
        had_own_home = previous is not None and not previous.is_home_ephemeral
        has_own_home = bool(found.home and found.home.entries and (had_own_home or not saved.home))
        home = found.home if has_own_home or (had_own_home and found.home) else saved.home
        # Each side may have something that the other lacks.
        if previous and saved.workspace and _may_have_lost_writes(work) and _differs(saved, found):
            keep_as_snapshot(self._heads, writes, claim.root, work.state, previous, saved)
        head = self._make_head(work, Contents(workspace=found.workspace, home=home, shells=saved.shells))
        head = head.model_copy(update={"is_home_ephemeral": not (has_own_home or had_own_home)})
        if not self._heads.move(writes, claim.root, work.state, previous, head):
            raise CopyInUseError
        self._records.record_saved(claim.place.id, claim.root, claim.writer)
        work.state, work.head = self._heads.read(claim.root)
        if work.state.writer != claim.writer or work.head is None:
            raise CopyInUseError

    def _make_head(self, work: _Work, contents: Contents) -> Head:
        previous, place = work.head, work.claim.place
        retention_seconds = max(it.workspace_retention_seconds for it in place.group.terminals)
        if settings := self._provider.served().get(work.profile or ""):
            retention_seconds = settings.profile.terminal.workspace_retention_seconds
        return Head(
            generation=0,
            time=work.state.now,
            place=place.id,
            boot_id=work.boot_id,
            borrowed=previous.borrowed if previous else None,
            profile=work.profile,
            name=None,
            retention_seconds=previous.retention_seconds if previous else retention_seconds,
            contents=contents,
        )

    def _recover(self, work: _Work, writes: Transaction, found: Contents) -> None:
        """Make a recovered snapshot of the copy, unless it has nothing of its own and the head is intact."""
        claim, no_head = work.claim, self._make_head(work, Contents())
        keep = partial(keep_recovered, self._heads, writes, claim.root, claim.place.id, work.state)
        record = keep(work.head or no_head, found)
        _require_complete(found)
        if record is None and describe_files(found):
            try:
                self._verify(work, work.saved)
            except DamagedObjectError:
                record = keep(no_head, found)
        if record:
            self._verify(work, record.contents)

    def _verify(self, work: _Work, contents: Contents) -> None:
        store, trees = self._heads.snapshot_store, list_trees(contents)
        is_tiny = all(it.size <= _TINY_BYTES and it.entries <= _TINY_ENTRIES for it in trees)
        niceness = None if is_tiny else 0 if work.is_urgent else BACKGROUND_NICENESS
        verify = partial(verify_trees, store.location, store.namespace, trees)
        with closing(StreamingJob(verify, "Checking the saved files", niceness)) as job:
            job.result(work.claim.cancel_scope)

    def _remove(self, claim: CopyClaim) -> None:
        place, root = claim.place, claim.root
        # Unlike Apptainer's backend, the local one knows of home folders.
        local = LocalBackend(place.backend.context, Terminal()) if place.is_state_folder else None
        try:
            with self._lock_unused(claim):
                if local:
                    local.discard_workspace(root, claim.guest_id)
                else:
                    place.backend.remove_workspace(root)
                self._workspaces.forget(place.id, root)
                self._trees.forget(place.id, root)
        finally:
            if local:
                with suppress(BackendError):
                    local.destroy(claim.guest_id)
        logger.info("The copy of the workspace %s is evicted.", root)

    @contextmanager
    def _lock_unused(self, claim: CopyClaim) -> Iterator[None]:
        """Hold the session's lock, provided that it has started no environment since the claim."""
        with self._locks.hold(claim.root, wait=False) as has_lock:
            if not has_lock:
                raise CopyInUseError
            self._describe_unused(claim)
            claim.confirm()
            yield


def _is_worth_saving(work: _Work, found: Contents) -> bool:
    """Return False if the live copy has nothing, or has lost files that the next checkout restores."""
    files, is_used = describe_files(found), work.state.used_at is not None
    if work.head is None:
        return bool(files or _list_skipped(found))
    if not files and has_copy_files(work.head):
        return work.state.is_emptied
    if is_used or work.saved.workspace is None:
        return True
    has_vanished = work.saved.workspace.entries and "workspace" not in files
    return not (has_vanished or _may_have_lost_writes(work))


def _may_have_lost_writes(work: _Work) -> bool:
    return work.head is not None and has_restarted(work.head, work.boot_id)


def _differs(contents: Contents, other: Contents) -> bool:
    """Return whether `contents` has a part with files that `other` does not have too."""
    return not describe_files(contents).items() <= describe_files(other).items()


def _list_skipped(contents: Contents) -> list[str]:
    return [path for tree in (contents.workspace, contents.home) if tree for path in tree.skipped]


def _require_complete(contents: Contents) -> None:
    if skipped := _list_skipped(contents):
        raise CopyKeptError(f"Some of its files cannot be read, such as {shorten(skipped[0])!a}")
