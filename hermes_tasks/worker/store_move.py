"""Moves what a worker's default store holds into the shared store that the worker has been given."""

import fcntl
import logging
import os
import random
import secrets
import threading
import time
from concurrent.futures import Future, wait
from functools import partial

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.trees import BACKGROUND_NICENESS
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.offload.streaming import StreamingJob
from hermes_tasks.protocol.folders import remove_tree
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError, StoreBusyError
from hermes_tasks.snapshots.health import WorkerStore, compute_id
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.store import deletions
from hermes_tasks.store.connection import Store
from hermes_tasks.store.heads import HeadRecords

logger = logging.getLogger(__name__)


class StoreMove:
    """Copies each session in the background, or as soon as it is read, and then removes the default store.

    Nothing is removed until everything is copied, so a move that was interrupted simply starts again. A
    worker that uses the default store holds a shared lock, which puts the removal off.
    """

    def __init__(self, store: Store, records: HeadRecords, worker_store: WorkerStore, namespace: str) -> None:
        """`namespace` is the worker's in the default store."""
        self._store = store
        self._records = records
        self._worker_store = worker_store
        self._state = state = worker_store.state
        self._source = SnapshotStore(str(state.default_store), namespace)
        self._folder = state.default_store / self._source.key()
        self._lock = threading.Lock()
        self._moves: dict[str, Future[None]] = {}
        self._copied: dict[str, set[str]] = {}
        """The keys of each session's records, as of its last copying."""
        self._has_damage = False

    def start(self) -> None:
        """Begin the move if there is anything to move. A worker with the default store only locks that."""
        if not self._worker_store.is_shared:
            fcntl.flock(self._open_lock(), fcntl.LOCK_SH)  # it stays open as long as the process
        elif self._folder.is_dir():
            self._worker_store.unmoved_sessions = 1
            self._worker_store.snapshot_store.before_reading = self._wait_for
            threading.Thread(target=self._run, name="store-move", daemon=True).start()

    def _run(self) -> None:
        last_problem = ""
        while True:
            try:
                if self._move_all() and self._remove_source():
                    break
            except Exception as error:
                self._worker_store.report_failure(error)
                if str(error) != last_problem:
                    last_problem = str(error)
                    is_expected = isinstance(error, SnapshotStoreError | HermesTasksError)
                    logger.warning(
                        "Moving the default store is tried again. %s", error, exc_info=not is_expected
                    )
            time.sleep(TIMINGS.store_probe_interval / 3)
        self._worker_store.snapshot_store.before_reading = lambda root: None

    def _move_all(self) -> bool:
        """Copy each session that has changed. Return False if the shared store is down."""
        self._read_source_id()
        roots = self._list_unmoved()
        random.shuffle(roots)  # so that the workers of one state folder share the work
        self._worker_store.unmoved_sessions = len(roots)
        errors = []
        for root in roots:
            if not self._worker_store.is_available:
                return False
            if error := self._start_move(root, BACKGROUND_NICENESS).exception():
                self._worker_store.report_failure(error)
                errors.append(error)  # one session must not hold up the others
            else:
                self._worker_store.unmoved_sessions -= 1
        if errors:
            raise errors[0]
        return self._worker_store.is_available

    def _wait_for(self, root: str) -> None:
        if self._is_copied(root):
            return
        move = self._start_move(root, 0)
        if wait([move], TIMINGS.store_timeout).not_done:
            raise StoreBusyError("The session's snapshots are still being moved to the shared store")
        if isinstance(error := move.exception(), SnapshotStoreError | HermesTasksError):
            raise error
        if error:
            raise StoreBusyError("The session's snapshots have not been moved to the shared store yet")

    def _start_move(self, root: str, niceness: int) -> Future[None]:
        with self._lock:
            if root not in self._moves or self._moves[root].done():
                self._moves[root] = run_in_thread("store-move", partial(self._move, root, niceness))
            return self._moves[root]

    def _move(self, root: str, niceness: int) -> None:
        from hermes_tasks.snapshots.copying import SessionCopy, copy_session

        target, target_id, keys = (
            self._worker_store.snapshot_store,
            self._worker_store.id,
            self._list_keys(root),
        )
        if not (target_id and self._worker_store.is_available):
            raise StoreBusyError("The store is unavailable")
        copy = SessionCopy(
            source=(self._source.location, self._source.namespace),
            target=(target.location, target.namespace),
            root=root,
            profile=self._records.read(root).profile,
            deleted_at=deletions.read_time(self._store, root),
            cache_folder=self._worker_store.cache_folder,
        )
        job = StreamingJob(partial(copy_session, copy), "Moving the snapshots", niceness)
        try:
            problems = job.result(CancelScope.shielded(root))
        finally:
            job.close()
        for problem in problems if self._folder.is_dir() else ():  # another worker may have finished the move
            self._has_damage = True
            logger.error("Part of the default store cannot be moved. %s.", problem)
        self._records.record_move(root, self._compute_source_id(), target_id)
        self._copied[root] = keys

    def _remove_source(self) -> bool:
        """Remove the default store if that is safe. Return False if it is to be tried again."""
        lock = self._open_lock()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self._folder.exists() or self._is_target():
                return True
            if self._list_unmoved():
                return False
            if self._has_damage:  # under its old name, each start would bring back what was pruned since
                kept = self._folder.rename(self._folder.with_suffix(f".damaged-{time.time():.0f}"))
                logger.warning("The default store has been moved. Delete what is left of it in %s.", kept)
                return True
            cache = self._state.path / "store-cache" / self._compute_source_id()
            for folder in (cache, self._folder / "sessions", self._folder):  # no record may outlast its packs
                if folder.exists():
                    remove_tree(str(folder))
        except BlockingIOError:
            return False
        finally:
            os.close(lock)
        logger.info("The default store has been moved to %s.", self._worker_store.snapshot_store.location)
        return True

    def _is_target(self) -> bool:
        """Return whether the shared store is this very folder, as it can be under any path."""
        target, name = self._worker_store.snapshot_store, secrets.token_hex(8)
        target.bucket.create(target.key("probes", name), b"")
        is_same = (self._folder / "probes" / name).exists()
        target.bucket.delete(target.key("probes", name))
        return is_same

    def _compute_source_id(self) -> str:
        return compute_id(self._read_source_id(), self._source.namespace, self._state.id)

    def _read_source_id(self) -> str:
        """Return the default store's id. Its records are worth moving even if that is lost or damaged."""
        try:
            return self._source.initialize()
        except DamagedObjectError:
            return ""

    def _open_lock(self) -> int:
        path = self._state.folder(self._state.default_store.name, ".locks") / self._source.namespace
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def _list_unmoved(self) -> list[str]:
        return [root for root in self._source.list_sessions() if not self._is_copied(root)]

    def _is_copied(self, root: str) -> bool:
        return self._list_keys(root) <= self._copied.get(root, set())

    def _list_keys(self, root: str) -> set[str]:
        if not (self._folder / "sessions" / root).exists():
            return set()
        return {info.key for info in self._source.bucket.list(self._source.key("sessions", root))}
