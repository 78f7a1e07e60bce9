"""A restore that fails changes nothing, and a save keeps out of the session's way."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from hermes_tasks.backends import cgroups
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments import job_pump
from hermes_tasks.environments.replies import ActivityReply
from hermes_tasks.environments.trees import TreeChangedError
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.snapshots import tree_jobs
from hermes_tasks.snapshots.errors import DamagedObjectError, StoreUnavailableError
from hermes_tasks.snapshots.manifest import build_empty_tree
from support.machine import descendants
from support.trees import as_root, describe
from support.waiting import TIMEOUT, eventually


def prepare_restore(copy):
    """Return two trees that differ in every way. The copy then has the second."""
    copy.sh("mkdir -p added/ro kept z; echo 1 | tee added/ro/f kept/edited mode z/last; ln mode link")
    copy.sh("head -c 99999 /dev/urandom > added/random; echo 1 > retimed; chmod 500 added/ro added kept")
    old = copy.save()
    copy.sh(
        "chmod -R u+w .; rm -r added link; mkdir -p removed/ro; echo 2 | tee removed/ro/f kept/edited z/last"
    )
    copy.sh("chmod 600 mode; touch -d 2001-01-01 retimed; chmod 500 removed/ro removed; chmod 550 kept")
    return old, copy.save()


def list_descriptors(process):
    with suppress(OSError):
        return [it.readlink() for it in Path(f"/proc/{process.pid}/fd").iterdir()]
    return []


def list_staging(copy):
    return list(copy.path.glob(".hermes-*"))


@pytest.fixture
def before_commit(monkeypatch):
    """Return a function that sets what to do when a tiny tree has been sent, but not yet `COMMIT`."""

    def set_action(copy, action):
        def send_all(stream, pieces):
            *steps, commit = pieces
            stream.sendall(b"".join(steps))
            eventually(lambda: list_staging(copy))
            action()
            stream.sendall(commit)

        monkeypatch.setattr(tree_jobs, "_send_all", send_all)

    return set_action


@as_root
def test_a_restore_that_is_interrupted_changes_nothing(copy, before_commit):
    old, current = prepare_restore(copy)
    before, scope = describe(copy.path, identities=True), CancelScope()

    before_commit(copy, lambda: scope.cancel("requested"))
    with pytest.raises(CallFailedError, match="cancelled"):
        copy.restore(old, current, cancel_scope=scope)
    assert describe(copy.path, identities=True) == before

    before_commit(copy, copy.connection.close)
    with pytest.raises(CallFailedError, match="environment ended"):
        copy.restore(old, current)
    copy.reconnect()
    assert (copy.save(), describe(copy.path, identities=True)) == (current, before)

    def kill_helper():
        (staging,) = list_staging(copy)
        eventually((staging / "journal").exists)
        for process in descendants():
            if f"{staging.name}/journal" in str(list_descriptors(process)):
                process.kill()
                process.wait(TIMEOUT)

    before_commit(copy, kill_helper)
    with pytest.raises(CallFailedError, match="was killed"):
        copy.restore(old, current)
    assert list_staging(copy)
    assert (copy.save(), describe(copy.path, identities=True)) == (current, before)


@pytest.mark.parametrize("path", ["kept/edited", "removed/ro/new", "link"])
def test_a_change_during_the_staging_is_not_overwritten(copy, before_commit, path):
    old, current = prepare_restore(copy)
    (copy.path / "removed/ro").chmod(0o700)
    current = copy.save()
    before_commit(copy, lambda: (copy.path / path).write_text("3"))
    with pytest.raises(TreeChangedError):
        copy.restore(old, current)
    assert [it for paths in copy.changes(current) for it in paths] == [path]


def test_a_damaged_object_is_named_and_changes_nothing(copy, transfers):
    old, current = prepare_restore(copy)
    before, pack = describe(copy.path, identities=True), max(transfers.packs(), key=os.path.getsize)
    data = bytearray(pack.read_bytes())
    data[50_000] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)
    with pytest.raises(DamagedObjectError, match=pack.name):
        copy.restore(old, current)
    assert describe(copy.path, identities=True) == before

    transfers.store.rename(transfers.store.with_name("unmounted"))
    with pytest.raises(StoreUnavailableError):
        copy.save()
    assert not transfers.worker_store.is_available


@as_root
def test_an_error_in_the_commit_is_undone(copy):
    old, current = prepare_restore(copy)
    os.chown(copy.path / "z", 1234, 1234)
    before = describe(copy.path, identities=True)
    with pytest.raises(CallFailedError, match="Nothing was restored: Permission denied: z/last"):
        copy.restore(old, current)
    assert describe(copy.path, identities=True) == before


def test_a_commit_outlasts_its_worker_and_its_guest(copy):
    for number in range(2000):
        (copy.path / f"{number:04}").touch()
    tree = copy.save()
    copy.ask("linger", Message, seconds=0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copy.restore, build_empty_tree(), tree)
        deadline = time.monotonic() + TIMEOUT
        while (copy.path / "0000").exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        copy.connection.close()
    eventually(lambda: not list(copy.path.glob("[0-9]*")), "the rest of the commit", seconds=10)


def test_the_quota_limits_what_a_restore_adds_and_never_what_it_frees(copy, open_copy):
    copy.sh("head -c 6000000 /dev/urandom > large")
    large, limited = copy.save(), open_copy("limited", container_disk=4)
    with pytest.raises(CallFailedError, match="disk quota of 4 MiB"):
        limited.restore(large)
    assert os.listdir(limited.path) == []
    limited.restore(large, ignores_quota=True)
    assert limited.save(disk_quota=4 << 20) == large
    limited.restore(build_empty_tree(), large)
    limited.sh("head -c 3000000 /dev/zero > fits")


@as_root
def test_a_full_disk_changes_nothing(copy, open_copy):
    copy.sh("head -c 900000 /dev/urandom > large")
    large, workspace = copy.save(), copy.path.with_name("small")
    workspace.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=500k", "none", workspace], check=False).returncode:
        pytest.skip("mounting is not allowed")
    try:
        small = open_copy("small", confine=False)
        small.sh("echo kept > file")
        before = describe(workspace, identities=True)
        with pytest.raises(CallFailedError, match="Nothing was restored: No space left"):
            small.restore(large, small.save())
        assert describe(workspace, identities=True) == before
    finally:
        subprocess.run(["umount", "--lazy", workspace], check=True)


def test_a_background_save_is_no_activity_and_stops_when_told(copy, monkeypatch):
    copy.sh("head -c 30000000 /dev/urandom > large; chmod 000 .")
    idle_seconds = copy.ask("activity", ActivityReply).idle_seconds
    idle_since = time.monotonic() - idle_seconds
    monkeypatch.setattr("hermes_tasks.environments.trees._TINY", tree_jobs.ListingLimits())
    has_started, may_go_on, scope = threading.Event(), threading.Event(), CancelScope()

    def wait_for_the_store(*_):
        has_started.set()
        may_go_on.wait(TIMEOUT)
        raise StoreUnavailableError

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(tree_jobs.PackWriter, "add", wait_for_the_store)
        try:
            save = thread.submit(copy.save, cancel_scope=scope, is_background=True)
            assert has_started.wait(TIMEOUT)
            assert 10 in [process.nice() - os.nice(0) for process in descendants()]
            assert time.monotonic() - idle_since <= copy.ask("activity", ActivityReply).idle_seconds
            scope.cancel("requested")
            with pytest.raises(CallFailedError, match="cancelled"):
                save.result(TIMEOUT)
            assert time.monotonic() - idle_since <= copy.ask("activity", ActivityReply).idle_seconds
            patch.setattr(job_pump, "STALL_SECONDS", 0.1)
            with pytest.raises(CallFailedError, match="stalled"):
                copy.save()
        finally:
            may_go_on.set()
    eventually(lambda: copy.path.stat().st_mode & 0o777 == 0, "the folder to be locked again")
    assert copy.connection.fault is None


@pytest.mark.skipif(not any("pids" in it.controllers for it in cgroups.find_writable()), reason="no cgroup")
def test_a_session_that_can_start_no_process_is_saved_and_restored(open_copy):
    copy = open_copy("crowded", max_processes=20)
    fill = "import os, time\nwhile True:\n try: os.fork() or time.sleep(60)\n"
    fill += " except OSError: open('full', 'a'); time.sleep(0.05)"
    copy.sh(f'head -c 3000000 /dev/urandom > large; python3 -c "{fill}" > /dev/null 2>&1 &')
    eventually((copy.path / "full").exists)
    processes, expected, tree = descendants(), describe(copy.path), copy.save()
    (copy.path / "large").unlink()
    copy.restore(tree, copy.save())
    assert describe(copy.path) == expected
    assert processes <= descendants()
