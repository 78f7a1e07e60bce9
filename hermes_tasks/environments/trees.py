"""Saves, compares and restores the folders of an environment, on every backend, over the guest's stream.

The guest lists, reads and writes files (`guest/tree_requests.py`). A child process of the worker hashes them
and uses the store (`snapshots/tree_jobs.py`). The worker itself only passes bytes between the two.
"""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.job_pump import JobPump
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.offload.child import MIB
from hermes_tasks.offload.slots import SlotPool
from hermes_tasks.offload.streaming import StreamingJob
from hermes_tasks.protocol.folders import remove_tree
from hermes_tasks.snapshots import tree_jobs
from hermes_tasks.snapshots.comparison import TreeChangedError, TreeChanges
from hermes_tasks.snapshots.errors import SnapshotStoreError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.listing import MAX_TREE_BYTES, ListingLimits, TreeTooLargeError
from hermes_tasks.snapshots.manifest import build_empty_tree
from hermes_tasks.snapshots.records import Part, Tree
from hermes_tasks.snapshots.verification import verify_difference

__all__ = ["TreeChangedError", "TreeChanges", "TreeTransfers"]
T = TypeVar("T")

MAX_CHILDREN = 8
"""For the work that calls wait for. Background saves can have as many again."""
BACKGROUND_NICENESS = 10
QUOTA_MARGIN_BYTES = 1024 * MIB
"""A save takes twice the disk quota plus this. A session can be over its quota, or on a compressing disk."""
_TINY = ListingLimits(entries=300, content_bytes=2 * MIB, chunk_bytes=2 * MIB, metadata_bytes=128 * 1024)
"""A tree within these limits is handled on a thread, which costs less than starting a child."""
_TINY_CACHE_BYTES = 48 * 1024
_UNUSED_CACHE_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 6 * 3600
_WHAT = "Copying the files"


def _check_path(path: str) -> str:
    if len(path) > 4096 or not path.startswith("/") or "\0" in path:  # `Field` would refuse surrogates
        raise ValueError("it is not an absolute path")
    return path


class _ScanReply(Message):
    path: Annotated[str, AfterValidator(_check_path)] | None
    """None if the environment has no such part."""
    is_empty: bool = False
    """Whether the guest has sent no listing, because there is nothing to save."""


class _RestoreReply(Message):
    is_committed: bool


class TreeTransfers:
    """Moves trees between guests and the store. `workspace` is the root session, and `place` has the copy.

    The methods raise `SnapshotStoreError` or `CallFailedError`, and do not survive a change of worker.
    `on_stored` is called with the root session and the bytes that a save has added to the store.
    """

    def __init__(self, worker_store: WorkerStore, on_stored: Callable[[str, int], object]) -> None:
        self._on_stored = on_stored
        self._worker_store = worker_store
        self._slots = SlotPool(MAX_CHILDREN)
        self._background_slots = SlotPool(MAX_CHILDREN)
        self._cleaned_at = -float("inf")

    def save(
        self,
        connection: GuestConnection,
        part: Part,
        *,
        workspace: str,
        place: str,
        profile: str | None,
        parent: Tree | None,
        cancel_scope: CancelScope,
        is_background: bool = False,
        path_rules: dict[str, Any] | None = None,
        disk_quota: int = 0,
    ) -> Tree | None:
        """Store a folder, and return it as a tree, or None if the environment has no such part.

        Call it within a transaction. `parent` is an earlier tree of the session, whose chunks need not be
        stored again. What `path_rules` forbid reading is left out. `disk_quota` is in bytes.
        """
        copy = self._find_copy(part, workspace, place)
        is_limited = disk_quota and not path_rules
        max_bytes = min(MAX_TREE_BYTES, 2 * disk_quota + QUOTA_MARGIN_BYTES) if is_limited else MAX_TREE_BYTES
        reply, saved = self._scan(
            connection,
            copy,
            {"part": part, "path_rules": path_rules, "purpose": "save", "is_background": is_background},
            partial(tree_jobs.save, copy, profile, parent),
            ListingLimits(content_bytes=max_bytes),
            cancel_scope,
            is_tiny=_is_tiny(parent),
        )
        if reply.path is None:
            return None
        tree, written_bytes = saved or (build_empty_tree(), 0)
        if written_bytes:
            with suppress(HermesTasksError):  # the figure is counted again in the store later
                self._on_stored(workspace, written_bytes)
        return tree.model_copy(update={"path": reply.path})

    def changes(
        self,
        connection: GuestConnection,
        tree: Tree,
        *,
        workspace: str,
        place: str,
        cancel_scope: CancelScope,
        path_rules: dict[str, Any] | None = None,
    ) -> TreeChanges:
        """Return how the workspace differs from `tree`. Nothing is stored."""
        copy = self._find_copy("workspace", workspace, place)
        arguments = {"part": "workspace", "path_rules": path_rules, "purpose": "compare"}
        work = partial(tree_jobs.compare, copy, tree)
        _, changes = self._scan(
            connection, copy, arguments, work, ListingLimits(), cancel_scope, is_tiny=_is_tiny(tree)
        )
        if changes is None:
            raise CallFailedError("tool_failed", "The environment sent no list of files.")
        return changes

    def restore(
        self,
        connection: GuestConnection,
        part: Part,
        tree: Tree,
        *,
        workspace: str,
        place: str,
        current: Tree | None,
        cancel_scope: CancelScope,
        keep_existing: bool = False,
        ignores_quota: bool = False,
    ) -> list[str]:
        """Make a folder equal to `tree`, or with `keep_existing`, only add what it lacks.

        `current` is what was just saved of the folder, or None if it should be empty. If something that would
        be replaced or deleted differs from that, raise `TreeChangedError`. After an error nothing has
        changed, unless the connection was lost or has stalled. A cancel that comes too late has no effect.

        Return some of the paths that were left as they are, such as mount points. If the environment has no
        such part, nothing is restored.
        """
        copy, is_tiny = self._find_copy(part, workspace, place), _is_tiny(tree) and _is_tiny(current)
        with _make_work_folder(copy) as folder:
            arguments = {"part": part, "path_rules": None, "purpose": "restore"}
            work = partial(tree_jobs.plan_restore, copy, tree, current, keep_existing, folder)
            _, plan = self._scan(
                connection, copy, arguments, work, ListingLimits(), cancel_scope, is_tiny=is_tiny
            )
            if plan is None:
                return []
            if plan.steps:
                is_tiny = is_tiny and plan.listed_entries <= _TINY.entries
                limits = _TINY._replace(entries=2 * _TINY.entries) if is_tiny else ListingLimits()
                send = partial(tree_jobs.restore, copy, plan, folder, limits)
                job = partial(StreamingJob, send, _WHAT, None if is_tiny else 0)
                with self._hold_slot(copy, cancel_scope, is_tiny=is_tiny), self._reporting_failure():
                    _apply(connection, part, 0 if ignores_quota else plan.added_bytes, job, cancel_scope)
            return plan.left_alone

    def verify(
        self, tree: Tree, other: Tree, *, workspace: str, place: str, cancel_scope: CancelScope
    ) -> None:
        """Read what a restore from `other` to `tree` would need, or raise `DamagedObjectError`."""
        copy, is_tiny = self._find_copy("workspace", workspace, place), _is_tiny(tree) and _is_tiny(other)
        work = partial(verify_difference, copy.location, copy.namespace, tree, other)
        with (
            self._hold_slot(copy, cancel_scope, is_tiny=is_tiny),
            self._reporting_failure(),
            closing(StreamingJob(work, "Checking the stored files", None if is_tiny else 0)) as job,
        ):
            job.result(cancel_scope)

    def forget(self, place: str, workspace: str) -> None:
        """Drop the stat caches of a copy."""
        for part in get_args(Part):
            with suppress(OSError, CallFailedError):
                self._find_copy(part, workspace, place).stat_cache.unlink()

    def _scan(
        self,
        connection: GuestConnection,
        copy: tree_jobs.Copy,
        arguments: dict[str, Any],
        work: "partial[T]",
        limits: ListingLimits,
        cancel_scope: CancelScope,
        *,
        is_tiny: bool,
    ) -> tuple[_ScanReply, T | None]:
        """Have the guest list a folder for `work`. The result is None if there was nothing to list."""
        is_background = arguments.setdefault("is_background", False)
        with self._reporting_failure():
            if is_tiny and _get_size(copy.stat_cache) <= _TINY_CACHE_BYTES:
                with suppress(TreeTooLargeError):
                    job = partial(StreamingJob, partial(work, _TINY), _WHAT, None)
                    return _request_scan(connection, arguments, job, cancel_scope)
            self._clean_cache(copy.stat_cache.parent)
            job = partial(
                StreamingJob, partial(work, limits), _WHAT, BACKGROUND_NICENESS if is_background else 0
            )
            with self._hold_slot(copy, cancel_scope, is_background=is_background):
                return _request_scan(connection, arguments, job, cancel_scope)

    def _find_copy(self, part: Part, workspace: str, place: str) -> tree_jobs.Copy:
        store = self._worker_store.snapshot_store
        name = hashlib.sha256(repr((place, workspace, part)).encode()).hexdigest()[:32]
        try:
            folder = self._worker_store.cache_folder
        except OSError as error:
            raise tree_jobs.build_disk_error(error) from None
        return tree_jobs.Copy(store.location, store.namespace, workspace, folder, folder / "trees" / name)

    @contextmanager
    def _hold_slot(
        self,
        copy: tree_jobs.Copy,
        cancel_scope: CancelScope,
        *,
        is_background: bool = False,
        is_tiny: bool = False,
    ) -> Iterator[None]:
        slots = self._background_slots if is_background else self._slots
        with cancel_scope.child() as waiting:
            waiting.root_session = copy.root  # slots are shared out by session, also outside a call
            with nullcontext() if is_tiny else slots.hold(1, waiting):
                yield

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except SnapshotStoreError as error:
            self._worker_store.report_failure(error)
            raise

    def _clean_cache(self, folder: Path) -> None:
        """Now and then, remove unused stat caches, and the files of work that was killed."""
        if time.monotonic() - self._cleaned_at < _ABANDONED_SECONDS:
            return
        self._cleaned_at = time.monotonic()
        with suppress(OSError):
            for path in folder.iterdir():
                max_age = _ABANDONED_SECONDS if path.suffix == ".tmp" else _UNUSED_CACHE_SECONDS
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > max_age:
                        remove_tree(path)


def _request_scan(
    connection: GuestConnection,
    arguments: dict[str, Any],
    start_job: Callable[[], StreamingJob[T]],
    cancel_scope: CancelScope,
) -> tuple[_ScanReply, T | None]:
    with JobPump(start_job, cancel_scope) as pump:
        try:
            reply = pump.request(connection, "scan_tree", arguments, _ScanReply)
        except CallFailedError:
            _raise_job_error(pump)
            raise
        try:
            return reply, None if reply.path is None or reply.is_empty else pump.finish()
        except tree_jobs.StreamEndedError:
            raise CallFailedError("tool_failed", "The environment's list of files was cut short.") from None


def _apply(
    connection: GuestConnection,
    part: Part,
    added_bytes: int,
    start_job: Callable[[], StreamingJob[None]],
    cancel_scope: CancelScope,
) -> None:
    with JobPump(start_job, cancel_scope, awaits_reply=True) as pump:
        try:
            arguments = {"part": part, "added_bytes": added_bytes}
            reply = pump.request(connection, "restore_tree", arguments, _RestoreReply)
        except CallFailedError as error:
            if isinstance(path := error.value.get("changed_path"), str):
                raise TreeChangedError(path) from None
            raise
        if not reply.is_committed:
            cancel_scope.raise_if_cancelled()
            _raise_job_error(pump)
            raise CallFailedError("tool_failed", "Nothing was restored, because the data was cut short.")
        # The job has only the stat cache left to write.
        with suppress(CallFailedError, SnapshotStoreError, tree_jobs.StreamEndedError):
            pump.finish()


def _raise_job_error(pump: JobPump[Any]) -> None:
    if pump.job_error is not None and not isinstance(pump.job_error, tree_jobs.StreamEndedError):
        raise pump.job_error from None


@contextmanager
def _make_work_folder(copy: tree_jobs.Copy) -> Iterator[Path]:
    try:
        copy.stat_cache.parent.mkdir(mode=0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".tmp", dir=copy.stat_cache.parent))
    except OSError as error:
        raise tree_jobs.build_disk_error(error) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            remove_tree(folder)


def _is_tiny(tree: Tree | None) -> bool:
    return tree is None or (tree.entries <= _TINY.entries and tree.size <= _TINY.content_bytes // 2)


def _get_size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
