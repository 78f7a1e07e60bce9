"""A copy or a shell that was removed, filled or spoiled neither replaces the save nor blocks its session."""

import shutil

import pytest

from support.docker_site import IMAGE
from support.placement import visit
from support.saves import wait_until_saved
from support.sessions import Tools, profile
from support.sites import on


def test_a_session_in_the_sandbox_comes_back(fleet, timings):
    timings(save_delay=0.1, guest_ping_interval=0.1)
    worker = fleet.worker(store=fleet.folder / "store", profiles=profile(confine=None))
    client = fleet.client()
    visit(client, "s", "echo a > a; echo h > ~/h")
    for folder in ("workspaces", "homes"):
        for is_left_empty in (False, True):
            (copy,) = fleet.folder.glob(f"state/{folder}/*/*")
            shutil.rmtree(copy)
            if is_left_empty:
                copy.mkdir()
            assert visit(client, "s", "cat a ~/h").value["output"] == "a\nh", (folder, is_left_empty)
    visit(client, "s", "rm a; chmod 0 ~ .")
    assert visit(client, "s", "chmod 700 ~; ls; cat ~/h").value["output"] == "h"

    visit(client, "s", "mkdir lib; echo > lib/libc.so.6; export KEPT=1 LD_LIBRARY_PATH=$PWD/lib")
    tools = Tools(client.session("s"))
    assert "LD_LIBRARY_PATH" in tools.terminal(command="true").notices[-1]
    tools.sh("export LD_LIBRARY_PATH=/harmless")
    tools.terminal(command="exec false")
    assert tools.sh("echo $KEPT $LD_LIBRARY_PATH") == "1 /harmless"
    assert tools.session.snapshots() == []

    wait_until_saved(fleet, tools.session)
    fleet.site.write_config(worker.config, profile(confine=True))
    tools.sh("echo strict >> ~/h")
    fleet.site.write_config(worker.config, profile(confine=None))
    notices = tools.terminal(command="true").notices
    (kept,) = tools.session.snapshots()
    assert kept.name in " ".join(notices)
    tools.session.restore(kept)
    assert tools.sh("cat ~/h") == "h\nstrict"


def test_a_session_that_turns_to_a_cwd_keeps_its_own_files_and_its_home(fleet, timings):
    timings(save_delay=600)
    worker = fleet.worker(store=fleet.folder / "store", profiles=profile(confine=None))
    client, project = fleet.client(), fleet.folder / "project"
    project.mkdir()
    tools = Tools(client.session("s"))
    tools.sh("echo a > a; echo h > ~/h")
    fleet.site.write_config(worker.config, profile(confine=None, cwd=str(project)))
    assert tools.sh("ls") == ""
    tools.session.close()
    for copy in [*fleet.folder.glob("state/workspaces/*/*"), *fleet.folder.glob("state/homes/*/*")]:
        shutil.rmtree(copy)
    assert visit(client, "s", "cat ~/h").value["output"] == "h"
    fleet.site.write_config(worker.config, profile(confine=None))
    assert visit(client, "s", "cat a ~/h").value["output"] == "a\nh"


@pytest.fixture
def filled_image(site):
    script = "mkdir -p /workspace; echo image > /workspace/a; touch -d 2001-01-01 /workspace/a /workspace"
    container = site.client.containers.run(IMAGE, ["bash", "-c", script], detach=True, network_mode="none")
    container.wait()
    container.commit("with-workspace")
    container.remove()
    yield "with-workspace"
    site.client.images.remove("with-workspace", force=True)


@on("docker")
def test_what_an_image_puts_in_a_new_volume_is_not_taken_for_a_copy(filled_image, site_fleet, site):
    store = site_fleet.folder / "store"
    site_fleet.worker(store=store, profiles=profile(docker_image=filled_image))
    client = site_fleet.client()
    visit(client, "s", "echo mine >> a")
    for volume in site.client.volumes.list(filters={"name": client.session("s")._core.record.key}):
        volume.remove()
    result = visit(client, "s", "cat a")
    assert (result.value["output"], result.notices) == ("image\nmine", [])
    assert client.session("s").snapshots() == []
