"""Has the worker's snapshot store pruned and collected in a child process, when it is this worker's turn."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import Message
from hermes_tasks.snapshots.errors import SnapshotStoreError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.store import pruning
from hermes_tasks.store.connection import Store
from hermes_tasks.store.pruning import PruningReport, Retention

_START = """
import os, sys, threading
job = sys.stdin.buffer.readline()
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
sys.path[:] = sys.argv[1:]
from hermes_tasks.environments.pruning import main
main(job)
"""
"""The child's program. It exits as soon as its input closes with the worker, even during its imports."""
_LOGGED_ERROR_BYTES = 4000
logger = logging.getLogger(__name__)


class PruningJob(Message):
    """What the child process is told."""

    broker_url: str
    namespace: str
    shared_store: str | None
    store_namespace: str
    state_folder: str
    default_retention: float


class PruningOutcome(Message):
    """What the child process answers."""

    report: PruningReport | None = None
    failure: str = ""


class Pruner:
    """Takes this worker's turns at pruning its store. One worker of each store has a turn at a time."""

    def __init__(
        self,
        store: Store,
        get_lease_id: Callable[[], str],
        provider: BackendProvider,
        worker_store: WorkerStore,
    ) -> None:
        self._store = store
        self._get_lease_id = get_lease_id
        self._provider = provider
        self._worker_store = worker_store
        self._is_running = threading.Lock()
        self._logged: list[str] = []

    def start_if_due(self) -> None:
        """Take a turn in the background, if one is due. Beat's sweeps call this."""
        self._start(only_if_empty=False)

    def skip_if_empty(self) -> None:
        """Count an empty store as pruned, so that a new fleet starts no process for its first saves."""
        self._start(only_if_empty=True)

    def _start(self, *, only_if_empty: bool) -> None:
        def run() -> None:
            try:
                self._take_turn(only_if_empty)
            except (HermesTasksError, SnapshotStoreError) as error:  # the next sweep tries again
                logger.debug("Pruning could not begin or end: %s", error)
            finally:
                self._is_running.release()

        if self._worker_store.is_available and self._is_running.acquire(blocking=False):
            threading.Thread(target=run, name="pruner", daemon=True).start()

    def _take_turn(self, only_if_empty: bool) -> None:
        store_id, lease = self._worker_store.id, self._get_lease_id()
        terminals = {name: it.profile.terminal for name, it in self._provider.served().items()}
        retentions = {
            profile: Retention(it.workspace_retention_seconds, it.snapshot_retention_seconds)
            for profile, it in terminals.items()
        }
        if not (store_id and retentions) or (only_if_empty and not self._is_store_empty()):
            return
        if not pruning.claim(self._store, store_id, lease, retentions):
            return
        outcome: PruningReport | str = PruningReport()
        try:
            if not (only_if_empty or self._is_store_empty()):
                outcome = self._run_child(max(it.workspaces for it in retentions.values()))
        except (OSError, SnapshotStoreError) as error:
            outcome = str(error)
        pruning.finish(self._store, store_id, lease, outcome)
        self._log(pruning.read_status(self._store, store_id).problems)

    def _is_store_empty(self) -> bool:
        store = self._worker_store.snapshot_store
        folders = set(store.bucket.list_folders(store.namespace))
        return folders.isdisjoint({"sessions", "packs", "repacked", "intents", "reserve"})

    def _run_child(self, default_retention: float) -> PruningReport | str:
        worker_store, address = self._worker_store, self._store.address
        job = PruningJob(
            broker_url=address.url,
            namespace=address.namespace,
            shared_store=worker_store.snapshot_store.location if worker_store.is_shared else None,
            store_namespace=worker_store.snapshot_store.namespace,
            state_folder=str(worker_store.state.path),
            default_retention=default_retention,
        )
        # The fork server's children have none of the worker's variables, which this one needs for S3 and TLS.
        command = [sys.executable, "-Ps", "-Wignore", "-c", _START, *map(os.path.abspath, sys.path)]
        variables = {**os.environ, "SQLITE_TMPDIR": str(worker_store.cache_folder)}
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile(dir=worker_store.cache_folder) as errors,
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, env=variables, process_group=0
            ) as process,
        ):
            assert process.stdin
            assert process.stdout
            process.stdin.write(job.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            with suppress(ValidationError):
                outcome = PruningOutcome.model_validate_json(process.stdout.read())
                return outcome.report or outcome.failure
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _LOGGED_ERROR_BYTES))
            logger.error(
                "The process that prunes the store has failed.\n%s", errors.read().decode(errors="replace")
            )
        return f"Its process ended with the code {process.returncode}"

    def _log(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._logged:
                logger.warning("%s", problem)
        self._logged = problems
