"""A worker with a shared store adopts a release's workspaces, so that they outlive its disk."""

from contextlib import closing

import pytest

from support.machine import Sleeper, open_folder
from support.saves import kill, wait_until_saved
from support.sessions import Tools
from support.sites import on
from upgrade.releases import UpgradedFleet
from upgrade.test_workspaces import PROFILES, contents, make_project

NAMES = {"running": "default", "unused": "default", "closed": "default", "open": "default", "warm": "warm"}


@on("local")
@pytest.mark.usefixtures("short_leases")
def test_the_workspaces_of_a_release_move_to_another_machine(release, site, timings, tmp_path):
    timings(copy_survey_interval=0.2)
    with open_folder() as folder, closing(UpgradedFleet(release, folder, site)) as fleet:
        project, store, job = make_project(folder / "project"), folder / "store", Sleeper()
        fleet.start_old_worker("old", state="old", profiles=PROFILES).ready()
        fleet.old_gateway("store_workspaces", project=project, jobs={"running": job}, image=None)
        fleet.stop_workers()
        options = {"store": store, "profiles": {name: {} for name in PROFILES}}
        workers = {"old": fleet.worker("old", state="old", **options)}
        fleet.beat()
        # No call and no command is needed for a workspace that has no environment.
        closed = fleet.client().session("closed")
        wait_until_saved(fleet, closed)

        ran = fleet.command("drain", "old", "--timeout", "0")
        assert (ran.returncode, job.count(), site.workspaces(fleet)) == (0, 0, []), ran.stderr
        kill(fleet, workers, "old", with_disk=True)
        fleet.worker("new", state="new", **options)
        client = fleet.client()
        for name, profile in NAMES.items():
            session = client.session(name, profile=profile)
            result = Tools(session).terminal(command="cat name; ls -A")
            assert result.value["output"] == f"{name}\nname\nproject"
            assert not any("missing" in it or "another workspace" in it for it in result.notices)
            session.download("project", tmp_path / name)
            assert (contents(tmp_path / name), session.snapshots()) == (contents(project), [])
            session.close()
    site.clear()
