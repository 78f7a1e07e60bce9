"""Calls go to their session's files, on workers that share no disk."""

import itertools
import json
import os
import shutil
import time

import pytest

from support.placement import other_than, outcome_after_a_long_wait, stranded, two_workers, visit
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("short_leases")
UNREACHABLE = ("error", "workspace_unreachable")
MANY_WORKSPACES = 1200
"""More diverged workspaces than a worker is given at once."""


def folder_of(fleet, worker, session):
    return fleet.folder / worker / "workspaces/hermes" / session._core.record.key


def test_a_closed_session_goes_back_to_its_files_even_after_a_wipe(fleet, tmp_path):
    two_workers(fleet)
    client, names = fleet.client(), [f"chat-{number}" for number in range(4)]
    for visits in range(1, 7):
        if visits == 4:
            fleet.redis.admin.flushall()
        results = [visit(client, name, "echo x >> lines; wc -l < lines") for name in names]
        assert [(it.value["output"], it.notices) for it in results] == [(str(visits), [])] * len(names)
    assert len(fleet.site.workspaces(fleet)) == len(names)
    # A given folder is on one machine too.
    assert len({visit(client, "given", "true", cwd=tmp_path).worker for _ in range(8)}) == 1


@pytest.mark.parametrize("state", ["open", "closed"])
def test_calls_fail_while_the_files_are_out_of_reach_and_find_them_again(fleet, state):
    workers, client = two_workers(fleet), fleet.client()
    session = client.session("s")
    home = Tools(session).terminal(command="touch here").worker
    if state == "closed":
        session.close()
    assert stranded(fleet) == []
    workers[home].stop()
    assert stranded(fleet) == [("s", "default", home)]
    for _ in range(2):
        session = client.session("s")
        assert outcome_after_a_long_wait(fleet, session) == UNREACHABLE
        session.close()
    assert visit(client, "new", "true").worker == other_than(home)
    assert "hermes-tasks delete" in fleet.command("status").stdout
    checks = json.loads(fleet.command("doctor", "--json", "--state-dir", fleet.folder / home).stdout)[
        "checks"
    ]
    (finding,) = (it for it in checks if it["check"] == "sessions")
    assert ("'s'" in finding["message"], "hermes-tasks delete" in finding["fix"]) == (True, True)

    fleet.worker(home, state=home)
    assert (visit(client, "s", "ls").value["output"], stranded(fleet)) == ("here", [])


def test_a_session_that_was_out_of_reach_keeps_its_shell_and_its_jobs(fleet, sleeper):
    workers = two_workers(fleet)
    tools = Tools(fleet.client().session("s"))
    home = tools.terminal(command="export A=1").worker
    process = tools.start(str(sleeper))
    workers[home].process.kill()
    assert outcome_after_a_long_wait(fleet, tools.session) == UNREACHABLE
    fleet.worker(home, state=home)
    result = tools.terminal(command="echo $A; ls")
    assert (result.value["output"], result.notices) == ("1", [])
    assert tools.process(action="poll", session_id=process).value["status"] == "running"


@pytest.mark.parametrize("older", ["has files", "is empty and newer"])
def test_of_diverged_copies_the_newest_is_used_and_none_is_deleted(fleet, older):
    two_workers(fleet)
    client = fleet.client()
    sessions = [client.session(name) for name in ("a", "b")]
    for session, newest in zip(sessions, ("one", "two"), strict=True):
        for worker in ("one", "two"):
            folder = folder_of(fleet, worker, session)
            folder.mkdir(parents=True)
            if worker == newest or older == "has files":
                (folder / "deep").mkdir()
                (folder / "deep/file").write_text(worker)
                for path in (folder / "deep/file", folder / "deep", folder):
                    os.utime(path, (0, time.time() - 1000))
        os.utime(folder_of(fleet, newest, session) / "deep/file", (0, time.time() - 500))
    for number, worker in itertools.product(range(MANY_WORKSPACES), ("one", "two")):
        (folder_of(fleet, worker, sessions[0]).parent / f"{number:032x}").mkdir()
    fleet.redis.admin.flushall()

    for name, newest in (("a", "one"), ("b", "two")):
        client.session(name).info()  # its result has no notices, so it must not consume this one
        first, second = (visit(client, name, "cat deep/file") for _ in range(2))
        assert [(it.worker, it.value["output"]) for it in (first, second)] == [(newest, newest)] * 2
        told = ["diverged" in it and it.endswith(f"{other_than(newest)}.") for it in first.notices]
        assert (told, second.notices) == ([True] if older == "has files" else [], [])
    assert len(fleet.site.workspaces(fleet)) == 4 + 2 * MANY_WORKSPACES


def test_files_that_were_away_during_a_wipe_are_used_again(fleet):
    workers, client = two_workers(fleet), fleet.client()
    home = visit(client, "s", "touch here").worker
    workers[home].stop()
    fleet.redis.admin.flushall()
    tools = Tools(client.session("s"))
    assert tools.sh("ls") == ""  # Redis has lost all trace of the files
    fleet.worker(home, state=home)
    result = eventually(lambda: (it := tools.terminal(command="ls")).worker == home and it)
    assert (result.value["output"], "another workspace" in result.notices[0]) == ("here", True)


def test_a_workspace_past_its_retention_no_longer_binds_its_session(fleet):
    workers, client = two_workers(fleet, profiles=profile(workspace_retention_seconds=1)), fleet.client()
    home = visit(client, "s", "touch here").worker
    workers[home].stop()
    eventually(lambda: not stranded(fleet), "the retention to end")
    result = visit(client, "s", "ls")
    assert (result.worker, "another workspace" in result.notices[0]) == (other_than(home), True)


@on("ssh")
def test_a_worker_that_is_down_is_told_from_a_profile_that_has_moved(fleet, site):
    on_ssh = {"site": site, "profiles": profile()}
    local = fleet.worker("one", state="one")
    client = fleet.client()
    visit(client, "s", "touch here")
    fleet.worker("two", state="two", **on_ssh)
    local.stop()
    elsewhere = fleet.worker("new", state="new", site=site, profiles=profile(ssh_host="localhost"))
    assert outcome_after_a_long_wait(fleet, client.session("s")) == UNREACHABLE
    elsewhere.stop()

    moved = fleet.worker("one", state="one", **on_ssh)
    result = visit(client, "s", "ls; touch there")
    assert (result.value["output"], "another workspace" in result.notices[0]) == ("", True)
    assert stranded(fleet) == []

    for worker in (moved, fleet.workers[1]):
        worker.stop()
    fleet.worker("one", state="one")
    assert visit(client, "s", "ls").value["output"] == "here"


def test_a_state_folder_can_be_moved_and_a_copy_of_it_is_another_place(fleet):
    first, client = fleet.worker("one", state="one"), fleet.client()
    visit(client, "s", "touch here")
    first.stop()
    shutil.copytree(fleet.folder / "one", fleet.folder / "copy")
    shutil.move(fleet.folder / "one", fleet.folder / "moved")
    fleet.worker("two", state="moved")
    result = visit(client, "s", "ls")
    assert (result.worker, result.value["output"], result.notices) == ("two", "here", [])
    refused = fleet.command("worker", "--state-dir", fleet.folder / "copy")
    assert (refused.returncode, f"Delete the file {fleet.folder}/copy/id" in refused.stderr) == (2, True)


def test_a_workspace_that_was_removed_from_outside_is_not_taken_for_a_new_one(fleet):
    fleet.worker()
    client = fleet.client()
    assert [visit(client, "s", "touch here").notices for _ in range(2)] == [[], []]
    shutil.rmtree(folder_of(fleet, "state", client.session("s")))
    first, second = (visit(client, "s", "touch again") for _ in range(2))
    assert (["had files before" in it for it in first.notices], second.notices) == ([True], [])
