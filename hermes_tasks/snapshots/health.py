"""A worker's view of its snapshot store: which store it is, and whether it works."""

import hashlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.snapshots.errors import (
    BadLocationError,
    DamagedObjectError,
    NewerStoreError,
    SnapshotStoreError,
    StoreBusyError,
    StoreFullError,
    StoreUnavailableError,
)
from hermes_tasks.snapshots.location import parse_location, resolve_location
from hermes_tasks.snapshots.remembered import RememberedId
from hermes_tasks.snapshots.store import SnapshotStore

RETRY_INTERVAL = 2
CLEANING_INTERVAL = 3600
PROBE_BYTES = 64
FULL_PROBE_BYTES = 16 << 20
"""A store that was full may have room for a small object and still none for a pack."""
logger = logging.getLogger(__name__)


class StoreHealth(NamedTuple):
    """How a store is doing, and why, in words for an operator."""

    state: Literal["up", "slow", "full", "down"]
    reason: str = ""


class WorkerStore:
    """A worker's snapshot store. No attribute or report waits for the store.

    A background thread probes a shared store at intervals, and the default store only at the start and after
    a failure. Workers remember each shared store's id in their state folder.
    """

    def __init__(self, given: str | None, state: StateFolder, namespace: str) -> None:
        """`given` is the value of `--store`. Raise `ConfigError` if it is malformed."""
        self._started_at = time.monotonic()
        self.is_shared = bool(given)
        location = parse_location(given) if given else str(state.default_store)
        self.snapshot_store = SnapshotStore(resolve_location(location) if given else location, namespace)
        self.health = StoreHealth("down", "The store has not answered yet")
        self.on_change: Callable[[], None] = lambda: None
        """Called in the background thread when `id` has changed."""
        self.state = state
        self.unmoved_sessions = 0
        """How many sessions are still to be moved here from the default store."""
        self._remembered = RememberedId(state.path, location)
        self._stored_id = self._remembered.read() if given else None
        if given:
            self.snapshot_store.check_identity = self._check_unchanged
        self._first_error: Exception | None = None
        self._has_probed = threading.Event()
        self._probe_due = threading.Event()
        self._is_closed = False
        self._reports = 0
        self._thread = threading.Thread(target=self._run_probes, name="store-probe", daemon=True)

    @property
    def id(self) -> str | None:
        """Equal for the workers that see the same records. None until the store has answered once."""
        if self._stored_id is None:
            return None
        return compute_id(
            self._stored_id, self.snapshot_store.namespace, "" if self.is_shared else self.state.id
        )

    @property
    def is_available(self) -> bool:
        """Whether a request is worth making. A store that is full or slow can still be read."""
        return self.health.state != "down"

    @property
    def cache_folder(self) -> Path:
        """A private folder for whatever can be rebuilt from this store. Workers on one machine share it."""
        return self.state.folder("store-cache", self.id or "unknown")

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop probing, and wait for a probe that is under way."""
        self._is_closed = True
        self._probe_due.set()
        self._thread.join()

    def wait_for_probe(self, timeout: float) -> None:
        """Wait for the first probe, for `timeout` seconds in all. Raise `ConfigError` if it is hopeless."""
        self._has_probed.wait(self._started_at + timeout - time.monotonic())
        error = self._first_error
        if isinstance(error, NewerStoreError) or (
            isinstance(error, BadLocationError) and not self._stored_id
        ):
            raise ConfigError(f"{error}: {self.snapshot_store.location}")

    def report_failure(self, error: BaseException) -> None:
        """Take note of a failed request. An error that says nothing of the store's health is ignored."""
        if not isinstance(error, StoreUnavailableError) or isinstance(error, StoreBusyError):
            return
        if (
            health := _diagnose(error)
        ).state != self.health.state:  # otherwise a probe knows the reason better
            self._reports += 1
            self._set_health(health)
            self._probe_due.set()

    def report_success(self) -> None:
        """Take note of a save or a snapshot that has been written."""
        if self.health.state in ("down", "full"):
            self._probe_due.set()

    def request_probe(self) -> None:
        """Have the store checked now, after a failure that may concern only one object."""
        self._probe_due.set()

    def probe(self) -> None:
        """Check the store's id, write to it and read that back. Raise `SnapshotStoreError` on failure."""
        self._check_id()
        if self.is_shared or self._has_probed.is_set():
            write_and_read(self.snapshot_store, FULL_PROBE_BYTES if self._is_full else PROBE_BYTES)

    @property
    def _is_full(self) -> bool:
        return self.health.state == "full"

    def _run_probes(self) -> None:
        announced, cleaned_at = self.id, -float("inf")
        while not self._is_closed:
            reports, health = self._reports, self._measure_health()
            if reports == self._reports:  # a failure that was reported meanwhile is the later news
                self._set_health(health)
            self._has_probed.set()
            try:
                if announced != self.id:
                    announced = self.id
                    self.on_change()
                if self.is_available and time.monotonic() - cleaned_at > CLEANING_INTERVAL:
                    cleaned_at = time.monotonic()
                    remove_leftovers(self.snapshot_store)
            except Exception as error:
                logger.warning("Upkeep of the store failed: %s", error)
            self._wait_until_due()
            self._probe_due.clear()

    def _measure_health(self) -> StoreHealth:
        started, was_full = time.monotonic(), self._is_full
        try:
            self.probe()
        except Exception as error:
            if not self._has_probed.is_set():
                self._first_error = error
            return _diagnose(error)
        if not was_full and time.monotonic() - started > TIMINGS.store_slow_after:
            return StoreHealth("slow", f"Writing a small object took over {TIMINGS.store_slow_after:g} s")
        return StoreHealth("up")

    def _wait_until_due(self) -> None:
        if not self.is_available:  # failures that are reported meanwhile must not make the probes spin
            time.sleep(min(RETRY_INTERVAL, TIMINGS.store_probe_interval))
        elif self.is_shared or self.health.state != "up":
            self._probe_due.wait(TIMINGS.store_probe_interval)
        else:
            self._probe_due.wait()

    def _set_health(self, health: StoreHealth) -> None:
        previous, self.health = self.health, health
        location = self.snapshot_store.location
        if health.state == "up":
            if previous.state != "up" and self._has_probed.is_set():
                logger.warning("The store %s works again.", location)
        elif health.state != previous.state or not self._has_probed.is_set():
            logger.warning("The store %s is %s. %s.", location, health.state, health.reason)

    def _check_unchanged(self) -> None:
        """Notice a store that was emptied or replaced since the last probe."""
        with suppress(DamagedObjectError):  # a caller would take that for damage to its own record
            if self._stored_id and self.snapshot_store.read_id() == self._stored_id:
                return
        self._probe_due.set()
        raise StoreUnavailableError("The store is missing, or another is in its place")

    def _check_id(self) -> None:
        if self.is_shared and self._remembered.read():
            self._remembered.check(found := self.snapshot_store.read_id())
        else:
            found = self.snapshot_store.initialize()
            if self.is_shared:
                self._remembered.write(found)
        self._stored_id = found


def compute_id(stored_id: str, namespace: str, state_id: str) -> str:
    """Return the id under which Redis knows a store. `state_id` is empty for a shared one.

    A copy of a state folder that was given a new id thus has a default store of its own too.
    """
    return hashlib.sha256(f"{stored_id} {namespace} {state_id}".encode()).hexdigest()[:32]


def write_and_read(snapshot_store: SnapshotStore, size: int = PROBE_BYTES) -> None:
    """Create an object, read it back and delete it. Raise `SnapshotStoreError` if any of that fails."""
    bucket, key, data = (
        snapshot_store.bucket,
        snapshot_store.key("probes", secrets.token_hex(8)),
        os.urandom(size),
    )
    bucket.create(key, data)
    is_intact = bucket.read(key, 0, PROBE_BYTES) == data[:PROBE_BYTES]
    bucket.delete(key)
    if not is_intact:
        raise DamagedObjectError(key)


def remove_leftovers(snapshot_store: SnapshotStore) -> None:
    """Remove what interrupted writes and probes have left behind."""
    snapshot_store.bucket.remove_leftovers()
    for info in tuple(snapshot_store.bucket.list(snapshot_store.key("probes"))):
        if info.modified < time.time() - CLEANING_INTERVAL:
            snapshot_store.bucket.delete(info.key)


def _diagnose(error: Exception) -> StoreHealth:
    if isinstance(error, StoreFullError):
        return StoreHealth("full", "A write was refused for lack of room")
    reason = str(error) if isinstance(error, SnapshotStoreError) else f"{type(error).__name__}: {error}"
    return StoreHealth("down", reason)
