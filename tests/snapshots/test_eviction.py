"""Copies that have no environment are adopted, saved and evicted in the background."""

import random
import subprocess
import time

import pytest

from support.machine import end_guests, need_root
from support.placement import other_than, two_workers, visit
from support.saves import kill, read_workspace, wait_until_saved
from support.sessions import Tools, profile
from support.sites import Site, on
from support.waiting import eventually


@pytest.fixture(autouse=True)
def _quick_surveys(timings, short_leases):
    timings(copy_survey_interval=0.1, store_probe_interval=0.2, guest_ping_interval=0.1, save_delay=0.1)


def list_copies(fleet, state="state"):
    return [*fleet.folder.glob(f"{state}/workspaces/*/*"), *fleet.folder.glob(f"{state}/homes/*/*")]


def set_pool(worker, text):
    worker.config.with_name("pool.new").write_text(text)
    worker.config.with_name("pool.new").replace(worker.config.with_name("pool.yaml"))


@on("landlock", "docker")
def test_an_idle_copy_is_evicted_and_comes_back(site, site_fleet):
    fleet, store = site_fleet, site_fleet.folder / "store"
    store.mkdir()
    store.chmod(0o777)  # the worker may be another user
    worker = fleet.worker(store=store, pool={"eviction_seconds": 0}, profiles=profile())
    client = fleet.client()
    visit(client, "s", "mkdir src; cd src; echo a > a; echo h > ~/h; export KEPT=yes")
    eventually(lambda: "is evicted" in worker.log, "the eviction")
    assert (site.workspaces(fleet), site.environments(fleet), list_copies(fleet)) == ([], [], [])

    result = visit(client, "s", "cat a ~/h; echo $KEPT")
    assert (result.value["output"], result.notices, client.session("s").snapshots()) == ("a\nh\nyes", [], [])
    assert "WARNING" not in worker.log


def test_a_call_wins_at_any_point_of_an_eviction(fleet, timings):
    timings(copy_survey_interval=0.01)
    for name in ("one", "two"):  # they compete for the same copy, too
        fleet.start_worker(name, store=fleet.folder / "store", pool={"eviction_seconds": 0})
    [it.ready() for it in fleet.workers]
    client, pauses = fleet.client(), random.Random(1)
    for number in range(8):
        result = visit(client, "s", f"echo {number} >> log; cat log")
        assert (result.value["output"].split(), result.notices) == ([*map(str, range(number + 1))], [])
        time.sleep(pauses.uniform(0, 0.3))
        if number == 0:
            eventually(lambda: not list_copies(fleet), "an eviction that no call interrupts")
    assert client.session("s").snapshots() == []


def test_nothing_is_evicted_that_the_store_cannot_give_back(fleet):
    store, borrowed, marker = fleet.folder / "store", fleet.folder / "borrowed", fleet.folder / "started"
    borrowed.mkdir()
    (fleet.folder / "init").write_text(f"echo >> {marker}")
    worker = fleet.worker(store=store, profiles=profile(shell_init_files=[str(fleet.folder / "init")]))
    client = fleet.client()
    visit(client, "borrowing", "echo mine > file", cwd=str(borrowed))
    visit(client, "s", "echo kept > file; chmod 600 file; chown 1234 file || true")
    (pack,) = store.glob("hermes/packs/*")
    store.rename(fleet.folder / "away")
    eventually(lambda: "is down" in worker.log, "the worker to notice")
    set_pool(worker, "eviction_seconds: 0")
    time.sleep(1)
    assert len(list_copies(fleet)) == 1

    # The index is at the start of a pack, so only reading the data finds this.
    damaged = fleet.folder / "away" / pack.relative_to(store)
    damaged.write_bytes(damaged.read_bytes().replace(b"kept", b"lost"))
    (fleet.folder / "away").rename(store)
    eventually(lambda: "is evicted" in worker.log, "the eviction")
    assert ("is saved again" in worker.log, marker.read_text()) == (True, "\n\n")
    assert visit(client, "s", "cat file").value["output"] == "kept"
    assert (borrowed / "file").read_text() == "mine\n"


def test_the_oldest_copies_go_early_when_the_disk_runs_low(fleet):
    need_root("a mount")
    disk = fleet.folder / "state"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk], check=True)
    try:
        worker, client = fleet.worker(store=fleet.folder / "store"), fleet.client()
        names = [f"s{number}" for number in range(5)]
        for name in names:
            visit(client, name, "head -c 3M /dev/zero > file")
        assert "is evicted" not in worker.log
        (disk / "filler").write_bytes(bytes(7 << 19))
        eventually(lambda: "is evicted" in worker.log, "an eviction")
        worker.stop()
        left = [it.name for it in list_copies(fleet)]
        # Two copies are worked on at a time, and a third may have begun before the first had gone.
        assert [client.session(it)._core.record.key in left for it in names[3:]] == [True, True]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_what_a_dead_environment_leaves_is_saved(fleet, timings):
    timings(save_delay=600, save_interval=600)
    workers = two_workers(fleet, store=fleet.folder / "store")
    tools = Tools(fleet.client().session("s"))
    name = tools.terminal(command="echo unsaved > file; export LOST=yes").worker
    end_guests(fleet.folder.glob("*/guests/*/*/pid"))
    wait_until_saved(fleet, tools.session)
    kill(fleet, workers, name, with_disk=True)
    result = tools.terminal(command="cat file; echo $LOST")
    assert result.value["output"] == "unsaved"
    assert "files are kept. The directory and exported variables are as they were" in result.notices[0]


def test_a_worker_that_returns_keeps_its_stale_changes_and_drops_what_was_deleted(fleet):
    store = fleet.folder / "store"
    workers = {"one": fleet.worker("one", state="one", store=store)}
    client = fleet.client()
    for name in ("changed", "unchanged", "deleted"):
        visit(client, name, f"echo {name} > file")
    kill(fleet, workers, "one", with_disk=False)
    (fleet.folder / "one/workspaces/hermes" / client.session("changed")._core.record.key / "late").touch()
    second = fleet.worker(other_than("one"), state="two", store=store)
    client.session("deleted").delete()
    for name in ("changed", "unchanged", "deleted"):
        visit(client, name, "echo newer >> file")
    second.stop()
    fleet.redis.admin.flushall()  # only the store knows of the deletion now

    fleet.worker("one", state="one", store=store)
    eventually(lambda: not list_copies(fleet, "one"), "the copies to go")
    client = fleet.client()
    assert [client.session(name).snapshots() for name in ("unchanged", "deleted")] == [[], []]
    assert Tools(client.session("deleted")).sh("cat file") == "newer"
    changed = Tools(client.session("changed"))
    (recovered,) = changed.session.snapshots()
    assert (recovered.name[:10], changed.sh("ls; cat file")) == ("recovered-", "file\nchanged\nnewer")
    changed.session.restore(recovered)
    assert changed.sh("ls; cat file") == "file\nlate\nchanged"


@on("docker")
def test_a_profile_can_move_away_from_unsaved_copies_and_back(site, site_fleet, timings):
    timings(save_delay=600, save_interval=600, copy_survey_interval=600)
    fleet, store = site_fleet, site_fleet.folder / "store"
    worker = fleet.worker("w", site=Site())
    tools = Tools(fleet.client().session("s"))
    tools.sh("echo local > file")
    worker.stop()

    worker = fleet.worker("w", store=store, profiles=profile())
    assert tools.sh("echo docker >> file; cat file; pwd") == "local\ndocker\n/workspace"
    worker.process.kill()
    worker.process.wait()
    assert "used" in read_workspace(fleet, tools.session)

    fleet.worker("w", store=store, site=Site(), env=site.env)
    result = tools.terminal(command="cat file")
    assert (result.value["output"], "files are kept" in result.notices[0]) == ("local\ndocker", True)
    assert (site.environments(fleet), tools.session.snapshots()) == ([], [])
    tools.session.close()
