"""Workspaces that are deeper than Python's recursion and than the longest path."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from hermes_tasks import Client, HermesTasksError
from hermes_tasks.protocol.folders import get_latest_mtime, make_folders, remove_tree
from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools, profile
from support.sites import on
from support.unprivileged import Unprivileged
from support.waiting import eventually

DIG = """
import os
for depth in range(2500):
    os.mkdir("d")
    os.chdir("d")
    if depth in (1200, 2499):
        with open("found.txt", "w") as file:
            file.write("needle")
"""
LOCK = (
    "mkdir -p a/b/c/d && touch a/b/c/d/f && chmod 0 a/b/c/d && chmod 400 a/b/c && chmod 500 a/b && chmod 0 a"
)
BRIEF = {"lifetime_seconds": 1, "workspace_retention_seconds": 1}


def dig(tools):
    tools.put("dig.py", DIG)
    tools.sh("python3 dig.py")


@on("local", "docker", in_full=["ssh"])
def test_a_deep_workspace_is_deleted_and_swept(fleet, site):
    worker, client = fleet.worker(profiles=profile()), fleet.client()
    deleted, swept, plain = (Tools(client.session(it)) for it in ("deleted", "swept", "plain"))
    for tools in (deleted, swept):
        dig(tools)
    plain.sh("touch file")
    deleted.session.delete()
    assert len(site.workspaces(fleet)) == 2
    site.write_config(worker.config, profile(**BRIEF))
    fleet.beat()
    eventually(lambda: not site.workspaces(fleet), "the sweep")


@on("local")
def test_a_workspace_that_cannot_be_removed_holds_up_no_other_and_goes_later(site, no_process_is_left):
    if os.getuid() != 0:
        pytest.skip("Only root can give a file to another user.")
    with Unprivileged() as user, open_folder() as folder, closing(Fleet(folder, site=user)) as fleet:
        worker, client = fleet.worker(profiles=profile(**BRIEF)), fleet.client()
        kept = user.folder / "home/kept"
        workspaces = {}
        for name in "abcd":
            tools = Tools(client.session(name))
            workspaces[tools.sh(f"mkdir -p {kept}/inner; ln -s {kept} link; {LOCK}; pwd")] = name
            tools.session.close()
        stuck = list(workspaces)[::2]
        for path in stuck:
            os.makedirs(f"{path}/roots/inner")
        fleet.beat()
        eventually(lambda: [it for it in workspaces if os.path.exists(it)] == stuck, "the others to go")
        eventually(lambda: worker.log.count("is put off") >= 2)
        assert [os.listdir(it) for it in stuck] == [["roots"]] * 2
        for path in stuck:
            os.rmdir(f"{path}/roots/inner")
        eventually(lambda: not user.workspaces(fleet), "another try")
        assert os.listdir(kept) == ["inner"]


def test_the_embedded_stack_searches_a_deep_workspace_and_clears_it_away(tmp_path, no_process_is_left):
    config = {"profiles": {"default": {"terminal": {"confine": False}, "approvals": {"mode": "off"}}}}
    with Client.embedded(config) as client:
        tools = Tools(client.session("s"))
        dig(tools)
        workspace = tools.sh("pwd")
        assert "found.txt" in tools.search_files(pattern="found.txt", target="files").text
        assert "needle" in tools.search_files(pattern="needle", path="d").text
        assert tools.write_file(path="e/" * 1200 + "file", content="x").status == "ok"
        with pytest.raises(HermesTasksError, match="folders deep"):
            tools.session.download("d", tmp_path)
    assert not os.path.exists(workspace.partition("/workspaces/")[0])


def test_the_newest_change_is_found_at_any_depth(tmp_path):
    root = tmp_path / "root"
    make_folders(f"{root}/{'e/' * 1200}")
    later = int(time.time()) + 30
    subprocess.run([sys.executable, "-c", f"{DIG}os.utime('found.txt', (0, {later}))"], cwd=root, check=True)
    try:
        assert get_latest_mtime(str(root)) == later
    finally:
        remove_tree(root)
    assert (os.listdir(tmp_path), get_latest_mtime(str(tmp_path)), get_latest_mtime(str(root))) == ([], 0, 0)
