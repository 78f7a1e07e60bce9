"""Settings that are not part of the fingerprint apply to running environments."""

import json
import shutil
import time

from hermes_tasks.store import fleet_status
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually

DAY = 24 * 3600


def recorded(fleet, field):
    return [json.loads(fleet.redis.admin.hget(it, "facts"))[field] for it in fleet.keys("environment:*")]


def warm_count(client):
    return sum(it["warm"] for it in fleet_status.status(client._context.store)["workers"])


@on("local")
def test_processes_and_warm_environments_survive_a_change_of_live_settings(fleet, site, sleeper):
    worker = fleet.worker(profiles=profile(warm_pool=1, workspace_retention_seconds=DAY))
    client = fleet.client()
    tools = Tools(client.session("s"))
    tools.sh("touch file")
    tools.start(str(sleeper))
    eventually(lambda: warm_count(client) == 1 and len(site.environments(fleet)) == 2, "the refill")
    before = set(site.environments(fleet))
    changed = {"lifetime_seconds": 900, "max_age_seconds": 2 * DAY, "workspace_retention_seconds": 9 * DAY}
    site.write_config(worker.config, profile(warm_pool=1, timeout=0.2, docker_image="other", **changed))
    result = tools.terminal(command="sleep 30")
    assert (result.status, sleeper.count()) == ("timeout", 1)
    assert not any("restarted" in it for it in result.notices)
    assert Tools(client.session("new")).terminal(command="true", timeout=30).status == "ok"
    assert {it.rpartition(":")[2] for it in fleet.keys("environment:*")} == before
    eventually(lambda: recorded(fleet, "lifetime_seconds") == [900, 900], "the new lifetime")
    tools.session.close()
    (_, first_end), *_ = fleet.redis.admin.zrange("hermes:workspaces", 0, -1, withscores=True)
    assert round((first_end / 1000 - time.time()) / DAY) == 9


@on("local")
def test_a_guest_learns_how_long_to_wait_for_a_worker(fleet, site, sleeper):
    worker = fleet.worker(profiles=profile(lifetime_seconds=600))
    tools = Tools(fleet.client().session("s"))
    tools.start(str(sleeper))
    site.write_config(worker.config, profile(lifetime_seconds=1, reattach_seconds=1))
    eventually(lambda: recorded(fleet, "lifetime_seconds") == [1], "the new lifetime")
    assert (tools.terminal(command="true").notices, sleeper.count()) == ([], 1)
    worker.process.kill()
    eventually(lambda: not sleeper.count(), "the guest to end by itself")


@on("ssh")
def test_a_new_key_file_is_used_for_an_environment_that_runs(fleet, site, tmp_path):
    old = shutil.copy(site.key, tmp_path / "old")
    worker = fleet.worker(profiles=profile(ssh_key=str(old)))
    tools = Tools(fleet.client().session("s"))
    tools.sh("export A=1")
    site.write_config(worker.config, profile())
    old.unlink()
    assert tools.sh("echo $A") == "1"
    tools.session.close()
    assert "to be removed later" not in worker.log
