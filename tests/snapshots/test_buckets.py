"""One set of tests for every kind of bucket, and what is particular to a folder and to S3."""

import errno
import os
import socket
import stat
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks.snapshots import deadlines, folder, s3
from hermes_tasks.snapshots.errors import (
    BadLocationError,
    MissingObjectError,
    StoreFullError,
    StoreUnavailableError,
)
from hermes_tasks.snapshots.folder import FolderBucket
from hermes_tasks.snapshots.s3 import S3Bucket
from support.s3_stand_in import answering
from support.seaweed import needs_s3
from support.waiting import eventually


class CrashError(Exception):
    pass


def fail_with(number):
    def fail(*_arguments, **_options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=["folder", "no hard links", pytest.param("s3", marks=needs_s3)])
def bucket(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return S3Bucket(request.getfixturevalue("s3_location"))
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    return FolderBucket(tmp_path / "store")


def keys(bucket, prefix=""):
    return sorted(it.key for it in bucket.list(prefix))


def test_an_object_is_created_once_and_read_whole_or_in_ranges(bucket):
    large = os.urandom(300_000)
    assert bucket.create("a/b", b"hello")
    assert not bucket.create("a/b", b"other")
    assert bucket.create("empty", b"")
    assert bucket.create("large", large)
    assert (bucket.read("a/b"), bucket.read("empty"), bucket.read("large")) == (b"hello", b"", large)
    ranges = {(1, 3): b"ell", (3, None): b"lo", (3, 99): b"lo", (5, 1): b"", (9, None): b"", (1, 0): b""}
    assert {it: bucket.read("a/b", *it) for it in ranges} == ranges

    bucket.delete("a/b")
    bucket.delete("a/b")
    for arguments in ((), (1, 2)):
        with pytest.raises(MissingObjectError, match="a/b"):
            bucket.read("a/b", *arguments)
    assert bucket.create("a/b", b"again")


def test_a_listing_takes_its_prefix_as_a_folder(bucket, monkeypatch):
    monkeypatch.setattr(folder, "LISTING_PAGE", 2)
    monkeypatch.setattr(s3, "LISTING_PAGE", 2)
    stored = ["a/1", "a/b/2", "a/b/3", "a/c/d/4", "ab/5"]
    for key in stored:
        bucket.create(key, key.encode())
    assert keys(bucket) == stored
    assert keys(bucket, "a") == keys(bucket, "a/") == stored[:4]
    assert keys(bucket, "none") == list(bucket.list_folders("none")) == []
    assert sorted(bucket.list_folders("a")) == ["b", "c"]
    (info,) = bucket.list("ab")
    assert (info.size, info.modified) == (4, pytest.approx(time.time(), abs=120))


def test_one_of_several_writers_wins_and_deletions_nearby_disturb_none(bucket):
    def write(key, data):
        bucket.create(f"{key}-{data.hex()}", b"")
        bucket.delete(f"{key}-{data.hex()}")
        return bucket.create(key, data * 1000)

    contents = [bytes([it]) for it in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for key in [f"folder-{it}/key" for it in range(10)]:
            won = list(threads.map(write, [key] * 4, contents))
            assert won.count(True) == 1
            assert bucket.read(key) == contents[won.index(True)] * 1000


def test_a_key_cannot_leave_the_bucket(bucket):
    for key in ("../a", "/a", "a//b", "a/./b", ".tmp/a", "", "a\0"):
        with pytest.raises(ValueError, match="not a valid key"):
            bucket.create(key, b"")


# Folders


def test_a_folder_is_private_and_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda it: synced.append(os.readlink(f"/proc/self/fd/{it}")))
    root = tmp_path / "store"
    FolderBucket(root).create("a/b/c", b"data")
    assert {stat.S_IMODE(it.stat().st_mode) for it in (root, *root.rglob("*"))} == {0o700, 0o600}
    assert synced[0].startswith(f"{root}/.tmp/")
    assert synced[1:] == [f"{root}/a/b", f"{root}/a", str(root)]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_crash_at_any_step_leaves_the_whole_object_or_none(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", fail_with(errno.EOPNOTSUPP))
    steps = []

    def until_crash(function, limit):
        def call(*arguments, **options):
            steps.append(function)
            if len(steps) > limit:  # nothing works from here on, not even the cleaning up
                raise CrashError
            return function(*arguments, **options)

        return call

    for limit in range(100):
        bucket = FolderBucket(tmp_path / str(limit))
        steps.clear()
        with monkeypatch.context() as patch:
            for name in ("fsync", "link", "rename", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, until_crash(getattr(os, name), limit))
            try:
                bucket.create("a/b", b"first")
                break
            except CrashError:
                pass
        assert [bucket.read(key) for key in keys(bucket)] in ([], [b"first"])
        is_new = bucket.create("a/b", b"second")
        assert bucket.read("a/b") == (b"second" if is_new else b"first")

        leftovers = set((bucket.path / ".tmp").iterdir())
        bucket.remove_leftovers()
        assert set((bucket.path / ".tmp").iterdir()) == leftovers  # their writers could still be at work
        for path in leftovers:
            os.utime(path, (0, 0))
        bucket.remove_leftovers()
        assert sorted(it.name for it in bucket.path.rglob("*")) == [".tmp", "a", "b"]
    assert 5 < limit < 99


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail_with(errno.ENOSPC))
    with pytest.raises(StoreFullError):
        FolderBucket(tmp_path).create("a", b"data")
    assert [it.name for it in tmp_path.rglob("*")] == [".tmp"]


def test_a_folder_without_its_marker_is_down_and_stays_empty(tmp_path):
    bucket = FolderBucket(tmp_path, marker="format")
    for request in (
        lambda: bucket.create("a/b", b""),
        lambda: bucket.read("a/b"),
        lambda: bucket.delete("a/b"),
        lambda: keys(bucket, "a"),
        lambda: list(bucket.list_folders("a")),
    ):
        with pytest.raises(StoreUnavailableError, match="empty or missing"):
            request()
    assert not list(tmp_path.iterdir())


def test_a_mount_that_hangs_costs_a_bounded_time_and_number_of_threads(tmp_path, timings):
    timings(store_timeout=0.02)
    os.mkfifo(tmp_path / "stuck")  # opening it blocks, as on such a mount
    bucket, before = FolderBucket(tmp_path), set(threading.enumerate())
    for _ in range(3 * deadlines.MAX_ABANDONED_THREADS):
        with pytest.raises(StoreUnavailableError, match="in time"):
            bucket.read("stuck")
    stuck = set(threading.enumerate()) - before
    assert len(stuck) == deadlines.MAX_ABANDONED_THREADS

    timings(store_timeout=30)
    with open(tmp_path / "stuck", "r+b", buffering=0):
        eventually(lambda: not any(it.is_alive() for it in stuck))
    assert bucket.create("a", b"")


# S3


@needs_s3
def test_bad_settings_for_s3_are_named(s3_location, monkeypatch):
    with pytest.raises(BadLocationError, match="bucket does not exist"):
        S3Bucket("s3://other/prefix").read("a")
    for name, value, message in (
        ("AWS_SECRET_ACCESS_KEY", "wrong", "refuses this worker's keys"),
        ("AWS_ACCESS_KEY_ID", "key\n", "AWS_ACCESS_KEY_ID has a space"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "must have the form"),
        ("AWS_CA_BUNDLE", "/nonexistent", "not valid"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(BadLocationError, match=message):
                keys(S3Bucket(s3_location))


@pytest.mark.parametrize(
    ("status", "code", "error", "attempts"),
    [
        (403, "InvalidAccessKeyId", BadLocationError, 1),
        (400, "XMinioAdminBucketQuotaExceeded", StoreFullError, 1),
        (409, "ConditionalRequestConflict", StoreUnavailableError, 1),
        (503, "SlowDown", StoreUnavailableError, 2),
    ],
)
def test_an_error_from_s3_never_repeats_its_reply(monkeypatch, status, code, error, attempts):
    monkeypatch.setattr(s3, "MAX_RETRIES", 1)
    with answering(monkeypatch, status, code) as requests, pytest.raises(error) as raised:
        S3Bucket("s3://bucket").create("a", b"data")
    assert type(raised.value) is error
    assert len(requests) == attempts
    assert os.environ["AWS_ACCESS_KEY_ID"] not in "".join(traceback.format_exception(raised.value))


def test_a_silent_s3_server_costs_a_bounded_time(monkeypatch, timings):
    timings(store_timeout=0.1)
    with answering(monkeypatch, 200, ""), socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        bucket = S3Bucket("s3://bucket")
        for request in (lambda: bucket.create("a", b""), lambda: bucket.read("a"), lambda: keys(bucket)):
            with pytest.raises(StoreUnavailableError):
                request()
