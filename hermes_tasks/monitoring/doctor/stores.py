"""Checks this machine's store, and whether the workers can take over each other's sessions."""

import os
import secrets
import time
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.state import StateFolder
from hermes_tasks.monitoring.doctor.findings import CheckResult
from hermes_tasks.snapshots.health import write_and_read
from hermes_tasks.snapshots.location import is_s3, parse_location
from hermes_tasks.snapshots.remembered import RememberedId
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.store import diagnostics, fleet_status
from hermes_tasks.store.connection import Store
from hermes_tasks.store.diagnostics import WorkerFiles

STORE_FIX = "Check --store, and its mount or its AWS_* variables."
_SHARE_FIX = "Give them the same --store. If they have it, check that it is mounted on each machine."
_PRUNING_FIX = 'See "Damaged objects" and "Pruning and collection" in docs/store.md.'
_STATE_FIXES = {
    "down": "Run `hermes-tasks doctor` on that worker's machine, with its options.",
    "full": "Give it more room. Deleting sessions makes room too, but only after some hours.",
    "slow": "Check its load, and the network between the two.",
}


def check_store(given: str | None, state_folder: Path, namespace: str) -> Iterator[CheckResult]:
    """Check the store that a worker here would use, and leave it as it is."""
    if not given:
        folder = StateFolder(state_folder, "").default_store
        if os.path.isdir(folder):
            SnapshotStore(str(folder), namespace).read_id()
        yield CheckResult("ok", "None is given here. A worker without one keeps sessions' files on its disk.")
        return
    location = parse_location(given)
    snapshot_store = SnapshotStore(location, namespace)
    store_id = snapshot_store.read_id()
    RememberedId(state_folder, location).check(store_id)
    if store_id is None and not is_s3(location):
        folder = Path(location) if os.path.exists(location) else Path(location).parent
        if os.access(folder, os.W_OK | os.X_OK):
            yield CheckResult("ok", f"{location} holds no store yet. The first worker creates one.")
        else:
            yield CheckResult("fault", f"{folder} does not exist, or cannot be written.", STORE_FIX)
        return
    started = time.monotonic()
    write_and_read(snapshot_store)
    if (seconds := time.monotonic() - started) > TIMINGS.store_slow_after:
        yield CheckResult("warning", f"Writing a small object took {seconds:.1f} s.", _STATE_FIXES["slow"])
    yield _check_bucket(snapshot_store)


def _check_bucket(snapshot_store: SnapshotStore) -> CheckResult:
    """Check the two properties that not every S3 service has."""
    bucket, key = snapshot_store.bucket, snapshot_store.key("probes", secrets.token_hex(8))
    bucket.create(key, b"first")
    is_listed = any(info.key == key for info in bucket.list(snapshot_store.key("probes")))
    is_replaced = bucket.create(key, b"second")
    bucket.delete(key)
    if is_replaced or not is_listed:
        problem = (
            "ignores If-None-Match, and replaces objects" if is_replaced else "does not list new objects"
        )
        return CheckResult("fault", f"{snapshot_store.location} {problem}.", "Use another service.")
    return CheckResult("ok", f"{snapshot_store.location} can be written and read.")


def check_workers(store: Store) -> Iterator[CheckResult]:
    status = fleet_status.status(store)
    alive = {it["name"] for it in status["workers"] if it["alive"]}
    for row in (it for it in status["stores"] if it["state"] != "up" and it["worker"] in alive):
        message = f"The store of {row['worker']} is {row['state']}. {row['reason']}."
        yield CheckResult(
            "warning" if row["state"] == "slow" else "fault", message, _STATE_FIXES[row["state"]]
        )
    for problem in dict.fromkeys(it for row in status["stores"] for it in row["problems"]):
        yield CheckResult("warning", problem, _PRUNING_FIX)
    apart: set[str] = set()
    with_one_place: set[str] = set()
    for workers in diagnostics.files_by_profile(store).values():
        for first, second in combinations(workers, 2):
            if first.place != second.place and not _share_store(first, second):
                apart |= {first.worker, second.worker}
            elif first.store != second.store:
                with_one_place |= {first.worker, second.worker}
    if apart:
        message = (
            f"Some of these workers share neither a disk nor a store: {', '.join(sorted(apart))}. "
            "If one is lost, so are its sessions' files."
        )
        yield CheckResult("warning", message, _SHARE_FIX)
    if with_one_place:
        names = ", ".join(sorted(with_one_place))
        message = (
            f"These workers reach the same workspaces, with different stores: {names}. "
            "If one is stopped, its sessions are without their snapshots, home folders and variables."
        )
        yield CheckResult("warning", message, _SHARE_FIX)


def _share_store(first: WorkerFiles, second: WorkerFiles) -> bool:
    return first.shares_store and first.store == second.store
