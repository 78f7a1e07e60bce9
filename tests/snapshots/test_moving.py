"""With a shared store, any worker takes any session: saves, checkouts, stale copies and outages."""

import pytest

from hermes_tasks.backends import cgroups
from hermes_tasks.snapshots.store import SnapshotStore
from support.placement import other_than, two_workers, visit
from support.saves import kill, read_workspace, wait_until_saved
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually


@pytest.fixture(autouse=True)
def _quick_saves(timings, short_leases):
    timings(save_delay=0.1, guest_ping_interval=0.1, save_retry_interval=0.2, store_probe_interval=0.2)


@pytest.fixture
def store(fleet):
    return fleet.folder / "store"


def test_a_session_outlives_its_worker_and_its_disk(fleet, store):
    workers = two_workers(fleet, store=store, profiles=profile(confine=None))
    client = fleet.client()
    saved = Tools(client.session("saved"))
    first = saved.terminal(command="mkdir src; cd src; echo a > a; echo h > ~/h; export COLOUR=heliotrope")
    wait_until_saved(fleet, saved.session)
    kill(fleet, workers, first.worker, with_disk=True)

    result = saved.terminal(command="cat a ~/h; echo $COLOUR")
    assert (result.worker, result.value["output"]) == (other_than(first.worker), "a\nh\nheliotrope")
    assert "files are kept. The home folder, directory and exported variables are kept." in result.notices[0]


def test_a_session_is_told_when_its_home_folder_cannot_follow_it(fleet, store):
    first, client = (
        fleet.worker("one", state="one", store=store, profiles=profile(confine=None)),
        fleet.client(),
    )
    visit(client, "s", "echo a > a; echo h > ~/h")
    first.stop()
    fleet.worker("two", state="two", store=store, profiles=profile(confine=False))
    result = visit(client, "s", "cat a")
    assert result.value["output"] == "a"
    assert "does not have the earlier one's files" in str(result.notices)
    assert "earlier one's files" not in str(visit(client, "s", "true").notices)


def test_unsaved_changes_are_reported_and_recovered_from_the_stale_copy(fleet, store, timings):
    timings(save_delay=1.5)
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s"))
    name = tools.terminal(command="echo saved > a").worker
    wait_until_saved(fleet, tools.session)
    tools.sh("echo unsaved > b")
    kill(fleet, workers, name, with_disk=False)

    result = tools.terminal(command="ls; echo newer > a")
    assert result.value["output"] == "a"
    assert "The files are from the save at 2" in result.notices[0]
    workers[name] = fleet.worker(name, state=name, store=store)
    workers[other_than(name)].stop()  # which saves

    result = tools.terminal(command="cat *")
    assert (result.worker, result.value["output"]) == (name, "newer")
    assert "missing" not in result.notices[0]
    (recovered,) = tools.session.snapshots()
    tools.session.restore(recovered)
    kill(fleet, workers, name, with_disk=True)  # sooner than a background save
    fleet.worker("third", state="third", store=store)
    assert tools.sh("cat *") == "saved\nunsaved"


def test_a_copy_with_nothing_of_its_own_leaves_no_snapshot_and_a_wipe_loses_nothing(fleet, store):
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s", labels={"user": "u"}))
    name = tools.terminal(command="echo 1 > a; touch gone").worker
    workers[name].stop()
    assert tools.sh("echo 2 >> a; rm gone; cat a") == "1\n2"
    wait_until_saved(fleet, tools.session)
    kill(fleet, workers, other_than(name), with_disk=True)
    fleet.redis.admin.flushall()
    fleet.worker(name, state=name, store=store)

    client = fleet.client()
    tools = Tools(client.session("s"))
    assert tools.sh("ls; cat a") == "a\n1\n2"
    assert tools.session.snapshots() == []
    assert [it.id for it in client.sessions(labels={"user": "u"})] == ["s"]


def test_a_running_job_is_saved_at_an_interval(fleet, store, timings):
    timings(save_interval=0.3)
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s"))
    go = fleet.folder / "go"
    command = f"until [ -e {go} ]; do sleep .05; done; echo late > a; sleep 600"
    name = tools.terminal(command=command, background=True).worker
    go.touch()
    eventually(lambda: read_workspace(fleet, tools.session)["portable"] == "files", "a save with the file")
    kill(fleet, workers, name, with_disk=True)
    result = tools.terminal(command="cat a")
    assert result.value["output"] == "late"
    assert "later changes are missing" in result.notices[0]


def test_a_session_that_was_never_saved_is_told_so_at_its_first_tool_call(fleet, store, timings):
    timings(save_delay=600)
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s"))
    kill(fleet, workers, tools.terminal(command="touch a").worker, with_disk=True)
    assert tools.session.exec(["ls"]).stdout == b""
    tools.session.close()
    result = Tools(fleet.client().session("s")).terminal(command="true")
    assert "before any files had been saved" in result.notices[0]


def test_local_files_do_not_need_the_store(fleet, store, timings):
    timings(unreachable_timeout=1)
    workers = two_workers(fleet, store=store, profiles=profile(confine=True))
    client = fleet.client()
    tools = Tools(client.session("s"))
    name = tools.terminal(command="echo 1 > a; echo old > ~/old; export OLD=1").worker
    tools.session.close()
    store.rename(fleet.folder / "away")

    tools = Tools(client.session("s"))
    result = tools.terminal(command="echo 2 >> a; cat a; echo new > ~/new; export NEW=2")
    assert result.value["output"] == "1\n2"
    assert "the store cannot be reached" in result.notices[0]
    assert Tools(client.session("new")).sh("echo works") == "works"

    (fleet.folder / "away").rename(store)
    wait_until_saved(fleet, tools.session)
    assert tools.sh("cat ~/old ~/new; echo $OLD$NEW") == "old\nnew\n12"
    wait_until_saved(fleet, tools.session)

    store.rename(fleet.folder / "away")
    kill(fleet, workers, name, with_disk=True)
    result = tools.terminal(command="touch ran")
    assert (result.error.code, result.error.details["started"]) == ("workspace_unreachable", False)
    (fleet.folder / "away").rename(store)
    assert tools.sh("ls; cat a ~/old ~/new") == "a\n1\n2\nold\nnew"


def test_a_stale_copy_that_was_used_during_an_outage_does_not_become_the_head(fleet, store):
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s"))
    name = tools.terminal(command="echo old > a").worker
    workers[name].stop()
    tools.sh("echo new > a")
    wait_until_saved(fleet, tools.session)
    kill(fleet, workers, other_than(name), with_disk=True)
    fleet.redis.admin.flushall()
    store.rename(fleet.folder / "away")
    fleet.worker(name, state=name, store=store)
    tools = Tools(fleet.client().session("s"))
    assert tools.sh("cat a; echo meanwhile > b") == "old"

    (fleet.folder / "away").rename(store)
    eventually(lambda: not fleet.keys("environment:*"), "the stale environment to end")
    result = tools.terminal(command="cat *")
    assert result.value["output"] == "new"
    assert tools.session.snapshots()[0].name in " ".join(result.notices)


def test_a_damaged_pack_is_named_and_the_session_does_not_start_empty(fleet, store):
    workers = two_workers(fleet, store=store)
    tools = Tools(fleet.client().session("s"))
    workers[tools.terminal(command="echo text > a").worker].stop()
    (pack,) = store.glob("*/packs/*")
    pack.chmod(0o600)
    pack.write_bytes(bytes(pack.stat().st_size))
    result = tools.terminal(command="true")
    assert result.error.code == "workspace_unreachable"
    assert pack.name.split(".")[0] in result.error.message


@on("docker")
def test_a_session_keeps_its_files_when_its_profile_moves(site_fleet, site, timings):
    timings(save_delay=600)
    worker = site_fleet.worker(
        store=site_fleet.folder / "store", pool={"backends": ["docker", "local"]}, profiles=profile()
    )
    tools = Tools(site_fleet.client().session("s"))
    tools.sh("mkdir d; cd d; echo text > a; echo home > ~/h; export KEPT=yes")
    for terminal in ({"backend": "local", "confine": None}, {}):
        site.write_config(worker.config, profile(**terminal))
        result = tools.terminal(command="echo more >> a; cat ~/h; echo $KEPT")
        assert result.value["output"] == "home\nyes"
        assert "files are kept" in result.notices[0]
    assert tools.sh("cat a") == "text\nmore\nmore"
    assert tools.session.snapshots() == []


def pretend_restart(store):
    """Make the session's head look as though it was saved before its machine last started."""
    snapshot_store = SnapshotStore(str(store), "hermes")
    (root,) = snapshot_store.list_sessions()
    head = snapshot_store.read_head(root)
    snapshot_store.bucket.delete(snapshot_store.key("sessions", root, "heads", f"{head.generation:020d}"))
    snapshot_store.write_head(root, head.model_copy(update={"boot_id": "0"}))


def test_a_copy_that_lost_saved_writes_in_a_power_cut_does_not_replace_the_save(fleet, store, timings):
    timings(save_delay=600)
    worker = fleet.worker(store=store)
    client = fleet.client()
    visit(client, "s", "echo saved > a")
    (file,) = fleet.folder.glob("state/workspaces/*/*/a")
    file.write_bytes(b"")
    pretend_restart(store)
    tools = Tools(client.session("s"))
    assert tools.sh("cat a; echo unsaved > b") == "saved"

    kill(fleet, {"state": worker}, "state", with_disk=False)
    file.write_bytes(b"")
    pretend_restart(store)
    fleet.worker(store=store)
    result = tools.terminal(command="cat a b")
    assert result.value["output"] == "unsaved"
    kept = tools.session.snapshots()[-1]
    assert kept.name in " ".join(result.notices)
    assert tools.session.fork("fork", kept).read_bytes("a") == b"saved\n"


def test_emptying_a_workspace_is_saved_and_a_call_without_an_environment_is_no_loss(fleet, store):
    workers = two_workers(fleet, store=store, profiles=profile())
    tools = Tools(fleet.client().session("s"))
    name = tools.terminal(command="touch a").worker
    wait_until_saved(fleet, tools.session)
    tools.session.snapshots()
    wait_until_saved(fleet, tools.session)
    tools.sh("rm a")
    fleet.site.write_config(workers[name].config, profile(env_passthrough=["NEW"]))
    result = tools.terminal(command="ls")
    assert result.value["output"] == ""
    assert "files are kept" in result.notices[0]


def test_a_deleted_sessions_copy_does_not_come_back_after_a_wipe(fleet, store):
    workers = two_workers(fleet, store=store)
    client = fleet.client()
    name = visit(client, "s", "echo secret > a").worker
    workers[name].stop()
    client.session("s").delete()
    workers[other_than(name)].stop()
    fleet.redis.admin.flushall()
    copy = fleet.folder / name / "workspaces"
    hidden = copy.rename(fleet.folder / "hidden")  # so that the session, and not a survey, finds it
    fleet.worker(name, state=name, store=store)
    tools = Tools(fleet.client().session("s"))
    tools.session.snapshots()
    hidden.replace(copy)
    assert tools.sh("ls") == ""
    assert tools.session.snapshots() == []


def test_a_save_is_put_off_rather_than_get_a_job_killed(fleet, store):
    if not any("memory" in it.controllers for it in cgroups.find_writable()):
        pytest.skip("Only a cgroup counts a save's memory as the session's.")
    worker = fleet.worker(store=store, profiles=profile(confine=None, container_memory=160))
    tools = Tools(fleet.client().session("s"))
    tools.put("hog.py", "import time\ndata = b'x' * (112 << 20)\nopen('full', 'w').close()\ntime.sleep(600)")
    process = tools.start("python3 hog.py")
    tools.sh("until [ -e full ]; do sleep .05; done")
    eventually(lambda: "too little of the session's memory" in worker.log, "a save to be put off")
    assert tools.process(action="poll", session_id=process).value["status"] == "running"
    tools.process(action="kill", session_id=process)
    wait_until_saved(fleet, tools.session)
