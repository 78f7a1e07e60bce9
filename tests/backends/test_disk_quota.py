"""A session's disk quota, and the free space that is kept for the worker. Each writer stops by itself."""

import errno
import os
import shutil
import subprocess
from contextlib import closing

import pytest

from hermes_tasks import TransferError
from support.machine import need_root, open_folder
from support.services import Fleet
from support.sessions import Tools, outcome_of, profile, run_until, session_opener
from support.sites import on
from support.waiting import TIMEOUT, eventually

everywhere = on("bubblewrap", "landlock", "docker")
QUOTA = 16
QUOTA_NOTICE = f"disk quota of {QUOTA} MiB (terminal.container_disk)"


def writer(path, mebibytes=400):
    """Return a command that writes at most 100 MiB/s, so its progress does not depend on the disk."""
    return f"for i in $(seq {mebibytes}); do head -c 1M /dev/zero; sleep .01; done > {path}"


def mebibytes_in(tools, path):
    return int(tools.sh(f"du -sm {path}").split()[0])


def notices_of(result):
    return " ".join(result.notices)


@pytest.fixture(scope="module")
def served(site):
    with open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        (project := folder / "project").mkdir()
        project.chmod(0o777)
        (project / "theirs").write_bytes(bytes(2 * QUOTA << 20))
        borrowing = {"cwd": str(project), "docker_mount_cwd_to_workspace": True}
        profiles = {
            "default": {"terminal": {"container_disk": QUOTA}},
            "borrowing": {"terminal": {"container_disk": QUOTA, **borrowing}},
            "warm": {"terminal": {"container_disk": QUOTA, "warm_pool": 1}},
        }
        fleet.worker(profiles=profiles)
        fleet.gateway = fleet.client()
        yield fleet
    site.clear()


@pytest.fixture
def open_session(served, request):
    yield from session_opener(served.gateway, request.node.originalname, "default")


@everywhere
def test_a_writer_is_stopped_and_the_session_can_only_delete(open_session, tmp_path):
    tools, other = open_session(), open_session()
    bystander = run_until(other.session, "go", then="head -c 8M /dev/zero > fine")
    server = tools.start("sleep 600")
    tools.write_file(path="notes", content="one\ntwo\n")
    result = tools.terminal(command=writer("big"))
    assert f"killed, because it wrote past the session's {QUOTA_NOTICE}" in notices_of(result), result
    assert QUOTA <= mebibytes_in(tools, "big") < 4 * QUOTA

    refused = tools.write_file(path="more", content="x")
    assert (refused.error.code, QUOTA_NOTICE in refused.error.message) == ("limit_exceeded", True)
    (tmp_path / "upload").write_text("x")
    with pytest.raises(TransferError, match="disk quota"):
        tools.session.upload(tmp_path / "upload")
    again = tools.terminal(command="head -c 8M /dev/zero > again")
    assert (again.value["exit_code"] != 0, QUOTA_NOTICE in notices_of(again)) == (True, True)
    assert tools.patch(path="notes", old_string="two\n", new_string="").status == "ok"
    assert tools.process(action="poll", session_id=server).value["status"] == "running"
    other.sh("touch go")
    assert bystander.result(TIMEOUT).value["exit_code"] == 0

    assert tools.terminal(command="rm big again").notices == []
    assert tools.write_file(path="more", content="x").status == "ok"
    assert tools.terminal(command="head -c 8M /dev/zero > again").value["exit_code"] == 0


@everywhere
def test_the_home_and_temporary_folders_count_with_the_workspace(open_session, site):
    tools = open_session("warm")
    # A container's /tmp is memory, and its /var/tmp is in its own layer.
    temporary = "/var/tmp" if site.pool == "docker" else "$TMPDIR"
    assert tools.terminal(command="head -c 6M /dev/zero | tee a > ~/b").notices == []
    assert QUOTA_NOTICE in notices_of(tools.terminal(command=writer(f"{temporary}/c", 6)))
    assert tools.terminal(command="rm ~/b").notices == []


@everywhere
def test_only_what_is_added_to_a_given_folder_counts(open_session):
    tools = open_session("borrowing")
    assert tools.terminal(command="head -c 8M /dev/zero > mine").notices == []
    assert QUOTA_NOTICE in notices_of(tools.terminal(command=writer("mine")))
    assert tools.terminal(command="rm mine").notices == []


@on("bubblewrap")
def test_an_upload_that_does_not_fit_leaves_nothing(open_session, tmp_path):
    tools = open_session()
    tools.sh(f"head -c {QUOTA - 2}M /dev/zero > big")
    (tmp_path / "upload").write_bytes(bytes(4 << 20))
    with pytest.raises(TransferError, match="disk quota"):
        tools.session.upload(tmp_path / "upload")
    with pytest.raises(OSError, match="disk quota") as raised:
        tools.session.write_bytes("big", bytes(4 << 20))
    assert (raised.value.errno, mebibytes_in(tools, "big") >= QUOTA - 2) == (errno.EDQUOT, True)
    eventually(lambda: tools.sh("ls -A") == "big", "the part that came to be removed")


@on("bubblewrap")
def test_a_background_writer_is_stopped_even_if_its_file_is_deleted(open_session):
    tools = open_session()
    job = tools.start(f"exec 3>hidden; rm hidden; {writer('&3').replace('> &', '>&')}")
    ended = tools.process(action="wait", session_id=job, timeout=TIMEOUT).value
    assert (ended["exit_code"], QUOTA_NOTICE in ended["output"]) == (-9, True), ended
    assert tools.write_file(path="f", content="x").status == "ok"


@on("bubblewrap")
def test_empty_files_and_space_that_is_set_aside_count(served, open_session):
    tools = open_session()
    assert QUOTA_NOTICE in notices_of(tools.terminal(command="mkdir d; seq 20000 | (cd d; xargs touch)"))
    assert QUOTA_NOTICE in notices_of(tools.terminal(command="chmod 0 d"))
    (locked,) = served.folder.glob("state/workspaces/*/*/d")
    eventually(lambda: not locked.stat().st_mode & 0o777, "the folder to have its mode again")
    tools.sh("until chmod 700 d && rm -r d; do :; done")
    assert QUOTA_NOTICE in notices_of(tools.terminal(command="echo kept > f; fallocate -l 200M f"))
    assert (mebibytes_in(tools, "f"), tools.sh("head -1 f")) == (1, "kept")


@on("bubblewrap")
def test_a_session_that_keeps_writing_in_small_steps_can_write_nothing_and_still_delete(open_session):
    tools = open_session()
    tools.terminal(command=f"head -c {QUOTA + 1}M /dev/zero > big")
    for step in range(80):
        tools.terminal(command=f"head -c 900K /dev/zero > part-{step}")
        if step > 30 and not mebibytes_in(tools, f"part-{step}"):
            break
    assert mebibytes_in(tools, ".") <= QUOTA + 36
    tools.run("import os; os.remove('part-0')")
    assert tools.sh("export A=1; rm big part-*; echo done") == "done"
    assert tools.sh("echo $A > last; cat last") == "1"


@on("bubblewrap")
def test_files_from_an_earlier_environment_count(open_session, served):
    tools = open_session()
    tools.terminal(command=f"head -c {QUOTA + 4}M /dev/zero > big")
    tools.session.close()
    with closing(served.gateway.session(tools.session.id)) as session:
        assert Tools(session).write_file(path="f", content="x").error.code == "limit_exceeded"


@on("landlock", "docker")
def test_a_command_that_stops_its_guest_ends_the_environment(open_session, sleeper):
    tools = open_session()
    stop = "kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat)"
    tools.start(f"{sleeper} & sleep 1; {stop}; wait")
    eventually(sleeper.count, "the command to start")
    eventually(lambda: not sleeper.count(), "the command to be killed")
    eventually(lambda: tools.terminal(command="true").status == "ok", "a new environment")


@pytest.fixture
def small_disk(site_fleet):
    need_root("a mount")
    (disk := site_fleet.folder / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@on("landlock")
def test_under_the_default_quota_a_session_cannot_fill_a_smaller_disk(site_fleet, small_disk):
    site_fleet.worker(profiles=profile())
    client = site_fleet.client()
    hog, quiet, new = map(client.session, ("hog", "quiet", "new"))
    with closing(hog), closing(quiet), closing(new):
        bystander = run_until(quiet, "go", then="head -c 1M /dev/zero > fine || exec sleep 60")
        assert "a disk that is nearly full" in notices_of(Tools(hog).terminal(command=writer("big", 250)))
        assert Tools(hog).write_file(path="f", content="x").error.code == "limit_exceeded"
        assert Tools(new).write_file(path="f", content="x").status == "ok"
        Tools(quiet).sh("touch go")
        assert outcome_of(bystander) == ("ok", None)
        assert Tools(hog).terminal(command="rm big").notices == []
        Tools(hog).sh("head -c 50M /dev/zero > big")


def leave_free(disk, mebibytes):
    """Fill the disk from outside any session, until only `mebibytes` are free."""
    (filler := disk / "filler").unlink(missing_ok=True)
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - (mebibytes << 20))


@on("landlock")
def test_a_disk_that_others_fill_is_not_blamed_on_a_session(site_fleet, small_disk):
    site_fleet.worker(profiles=profile())
    with closing(site_fleet.client().session("s")) as session:
        tools = Tools(session)
        tools.sh("head -c 10M /dev/zero > earlier")
        leave_free(small_disk, 12)
        assert tools.write_file(path="f", content="x").status == "ok"
        assert tools.terminal(command="head -c 1M /dev/zero > small").notices == []


@on("landlock")
def test_a_session_gets_its_share_back_when_a_full_disk_has_some_room_again(site_fleet, small_disk):
    site_fleet.worker(profiles=profile())
    leave_free(small_disk, 16)
    with closing(site_fleet.client().session("s")) as session:
        tools = Tools(session)
        tools.sh("true")
        leave_free(small_disk, 1)
        assert tools.write_file(path="f", content="x" * (5 << 20)).error.code == "limit_exceeded"
        leave_free(small_disk, 16)
        assert tools.write_file(path="f", content="x" * (1 << 20)).status == "ok"
