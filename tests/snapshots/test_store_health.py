"""What a worker makes of its store: bad values, missing mounts, and a store that is full, slow or hung."""

import os
import re
import shutil
import time
from functools import partial

import pytest

from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.monitoring.doctor.stores import check_store
from hermes_tasks.snapshots import health, location
from hermes_tasks.snapshots.errors import DamagedObjectError, StoreFullError, StoreUnavailableError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.records import Contents, SnapshotRecord
from support.s3_stand_in import answering
from support.seaweed import needs_s3
from support.waiting import TIMEOUT, eventually


@pytest.fixture
def start(tmp_path, timings):
    """A function that starts a worker's store. Its probes end with the test."""
    timings(store_probe_interval=0.02)
    started = []

    def start(given, state="state", timeout=TIMEOUT):
        started.append(WorkerStore(given and str(given), StateFolder.open(tmp_path / state), "hermes"))
        started[-1].start()
        started[-1].wait_for_probe(timeout)
        return started[-1]

    yield start
    for worker_store in started:
        worker_store.close()


def until(worker_store, state):
    eventually(lambda: worker_store.health.state == state, lambda: f"{state}, not {worker_store.health}")


@pytest.mark.parametrize(
    "given",
    [
        "gs://bucket",
        "https://host/bucket",
        "s3://",
        "s3:/bucket",
        "s3://id:hidden@bucket",
        "s3://b1/../c",
        " ",
    ],
)
def test_a_malformed_location_is_refused_and_not_repeated(start, given):
    with pytest.raises(ConfigError, match="--store must") as raised:
        start(given)
    assert "hidden" not in str(raised.value)


def test_a_location_that_cannot_work_is_refused_at_the_start(start, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/format").write_text('{"version": 2}')
    for given, message in (
        ("file", "Not a directory"),
        ("a/b", "above the store"),
        ("newer", "has format 2"),
    ):
        with pytest.raises(ConfigError, match=message):
            start(tmp_path / given)
    with answering(monkeypatch, 403, "AccessDenied"), pytest.raises(ConfigError, match="refuses"):
        start("s3://bucket")
    monkeypatch.setattr(location, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="extra 's3'"):
        start("s3://bucket")


def test_workers_have_the_same_id_only_for_the_same_records(start, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    assert start(tmp_path / "shared", "a").id == start(tmp_path / "link/shared", "b").id
    assert start(tmp_path / "link/shared", "b").snapshot_store.location == str(tmp_path / "shared")
    own = start(None, "a").id
    shutil.copytree(tmp_path / "a/store", tmp_path / "clone/store")
    assert start(None, "a").id == own != start(None, "clone").id


def test_a_missing_mount_is_down_until_it_is_back_or_given_up(start, tmp_path):
    mount = tmp_path / "mount"
    first = start(mount)
    first.close()
    mount.rename(tmp_path / "elsewhere")
    mount.mkdir()
    restarted = start(mount)
    assert (restarted.id, restarted.is_available, os.listdir(mount)) == (first.id, False, [])
    with pytest.raises(StoreUnavailableError, match="mount is missing"):
        list(check_store(str(mount), tmp_path / "state", "hermes"))
    (tmp_path / "elsewhere").rename(mount)
    until(restarted, "up")

    mount.rename(tmp_path / "elsewhere")
    other = start(mount, "new machine")
    eventually(lambda: "another store" in restarted.health.reason)
    assert restarted.id == first.id != other.id
    unaware = first.snapshot_store  # its probes have stopped
    record = SnapshotRecord(id="a", name=None, time=1, contents=Contents())
    for request in (
        unaware.read_head,
        partial(unaware.write_snapshot, record=record),
        partial(unaware.delete_session, time=1),
    ):
        with pytest.raises(StoreUnavailableError, match="another is in its place"):
            request("root")
    os.unlink(re.search(r"delete the worker's file (.*)", restarted.health.reason)[1])
    until(restarted, "up")
    assert restarted.id == other.id


def test_a_store_stays_full_until_it_has_room_for_a_pack(start, tmp_path, monkeypatch, timings):
    monkeypatch.setattr(health, "FULL_PROBE_BYTES", 1000)
    worker_store, sizes = start(tmp_path / "shared"), []
    bucket = worker_store.snapshot_store.bucket
    create = bucket.create

    def create_if_small(key, data):
        sizes.append(len(data))
        if len(data) > 500:
            raise StoreFullError
        return create(key, data)

    monkeypatch.setattr(bucket, "create", create_if_small)
    worker_store.report_failure(DamagedObjectError("key"))
    assert worker_store.health.state == "up"
    worker_store.report_failure(StoreFullError())
    eventually(lambda: sizes.count(1000) > 1)
    assert (worker_store.health.state, worker_store.is_available) == ("full", True)

    timings(store_slow_after=0.01)
    monkeypatch.setattr(bucket, "create", lambda *arguments: time.sleep(0.02) or create(*arguments))
    until(worker_store, "slow")
    timings(store_slow_after=60)
    until(worker_store, "up")


def test_a_store_that_hangs_or_fails_does_not_stop_the_start(start, tmp_path, monkeypatch):
    (tmp_path / "hung").mkdir()
    os.mkfifo(tmp_path / "hung/format")
    worker_store = start(tmp_path / "hung", timeout=0.05)
    assert (worker_store.id, worker_store.is_available) == (None, False)
    with open(tmp_path / "hung/format", "r+b", buffering=0):
        os.unlink(tmp_path / "hung/format")
    until(worker_store, "up")

    monkeypatch.setattr("hermes_tasks.snapshots.s3.MAX_RETRIES", 0)
    with answering(monkeypatch, 503, "SlowDown"):
        worker_store = start("s3://bucket")
        worker_store.close()
    assert worker_store.health == ("down", "The store answered with an error (SlowDown)")


@needs_s3
def test_doctor_checks_a_store_and_creates_none(s3_location, tmp_path):
    def check(given):
        return [it.status for it in check_store(given and str(given), tmp_path / "state", "hermes")]

    assert [check(it) for it in (None, s3_location, tmp_path / "new")] == [["ok"]] * 3
    assert (check(tmp_path / "a/b"), os.listdir(tmp_path)) == (["fault"], [])
