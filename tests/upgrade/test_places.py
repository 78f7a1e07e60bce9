"""A release forgot where a closed session's workspace was. The current code learns it from the workers."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from support.catalog import code_of
from support.machine import open_folder
from support.sessions import Tools
from support.waiting import TIMEOUT
from upgrade.releases import UpgradedFleet

WORKERS = ["east", "west"]


@pytest.fixture(scope="module")
def upgraded(release):
    """Two workers with separate state folders. `lines` has each session's log on each of them.

    `early` is the result of a call made before its worker was back, and the lines that it should read.
    """
    with open_folder() as folder, closing(UpgradedFleet(release, folder)) as fleet:
        (folder / "project").mkdir()
        for worker in [fleet.start_old_worker(name, state=name) for name in WORKERS]:
            worker.ready()
        lines = fleet.old_gateway("store_on_two_workers", workers=WORKERS, folder=folder / "project")
        fleet.stop_workers()
        fleet.worker("east", state="east")
        client = fleet.client()
        name = next(name for name, copies in lines.items() if list(copies) == ["west"])
        early = client.session(name).submit("terminal", {"command": "cat log"})
        fleet.worker("west", state="west")
        early = early.result(TIMEOUT), lines[name]["west"]
        client.session(name).close()
        yield SimpleNamespace(folder=folder, client=client, lines=lines, early=early)


def append_and_close(client, name, line):
    session = client.session(name)
    result = Tools(session).terminal(command=f"echo {line} >> log; cat log")
    session.close()
    assert result.status == "ok", result
    return result


def test_a_closed_session_is_found_on_its_worker_every_time(upgraded):
    for name, copies in upgraded.lines.items():
        if name.startswith("single"):
            ((worker, lines),) = copies.items()
            for count in range(1, 4):
                result = append_and_close(upgraded.client, name, "new")
                assert (result.worker, result.notices) == (worker, [])
                assert result.value["output"].split() == lines + ["new"] * count


def test_a_session_does_not_start_afresh_while_its_worker_is_still_being_upgraded(upgraded):
    result, lines = upgraded.early
    # Which of the two it is depends on how long the worker took to start.
    assert code_of(result) == "workspace_unreachable" or result.value["output"].split() == lines


@pytest.mark.parametrize("name", ["empty", "borrowing"])
def test_a_session_that_left_no_workspace_starts_a_new_one(upgraded, name):
    assert append_and_close(upgraded.client, name, "new").value["output"] == "new"


@pytest.mark.parametrize(("newest", "older"), [WORKERS, WORKERS[::-1]])
def test_of_two_diverged_copies_the_newest_is_used_with_a_notice_and_both_are_kept(upgraded, newest, older):
    name = f"diverged {newest}"
    lines = upgraded.lines[name]
    results = [append_and_close(upgraded.client, name, name.replace(" ", "-")) for _ in range(3)]
    assert [it.worker for it in results] == [newest] * 3
    assert "diverged" in " ".join(results[0].notices)

    (used,) = [it for it in upgraded.folder.glob(f"{newest}/workspaces/*/*/log") if newest in it.read_text()]
    assert used.read_text().split() == lines[newest] + [f"diverged-{newest}"] * 3
    other = upgraded.folder / older / used.relative_to(upgraded.folder / newest)
    assert other.read_text().split() == lines[older]
