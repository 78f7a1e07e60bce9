"""`terminal.warm_pool`."""

import pytest

from hermes_tasks import ConfigError
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.store import fleet_status
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually


def warm_count(client):
    return sum(it["warm"] for it in fleet_status.status(client._context.store)["workers"])


def wait_for_warm(fleet, client, count):
    """Wait until exactly `count` warm environments exist and are ready, and return their ids."""

    def found():
        ids = set(fleet.site.environments(fleet)) - {it["id"] for it in fleet.environments()}
        return [ids] if len(ids) == count == warm_count(client) else None

    return eventually(found, f"{count} warm environments")[0]


@on("local", "confined", "ssh", "docker")
@pytest.mark.usefixtures("short_leases")
def test_a_warm_environment_goes_to_one_session_whose_files_outlast_it_and_redis(site_fleet):
    fleet, profiles = site_fleet, profile(warm_pool=1)
    worker, client = fleet.worker(profiles=profiles), fleet.client()
    tools, taken = {}, set()
    for name in ("first", "second"):
        taken |= wait_for_warm(fleet, client, 1)
        tools[name] = Tools(client.session(name))
        assert tools[name].sh(f"ls -A; echo ${{MARK:-none}}; export MARK=1; echo {name} > mine") == "none"
    assert {it["id"] for it in fleet.environments()} == taken
    assert len(taken) == 2

    assert worker.stop() == 0
    assert set(fleet.site.environments(fleet)) == taken
    # On Docker each session has the adopted volume, and an empty one that points at it.
    assert len(fleet.site.workspaces(fleet)) == (4 if "docker" in str(fleet.site.terminal) else 2)
    fleet.worker(profiles=profiles)
    assert tools["first"].sh("echo $MARK; cat mine") == "1\nfirst"

    for it in tools.values():
        it.session.close()
    fleet.redis.admin.flushall()
    wait_for_warm(fleet, client, 1)
    assert Tools(client.session("second")).sh("cat mine") == "second"


@on("local")
def test_the_warm_pool_follows_the_configuration_and_survives_sweeps(fleet, tmp_path):
    brief = {"lifetime_seconds": 1, "workspace_retention_seconds": 1}
    worker, client = fleet.worker(profiles=profile(warm_pool=2, **brief)), fleet.client()
    fleet.beat()
    first = wait_for_warm(fleet, client, 2)
    assert Tools(client.session("elsewhere", cwd=tmp_path)).sh("pwd") == str(tmp_path)
    eventually(lambda: not fleet.environments(), "a sweep")
    assert wait_for_warm(fleet, client, 2) == first

    fleet.site.write_config(worker.config, profile(warm_pool=1, **brief))
    assert wait_for_warm(fleet, client, 1) < first
    fleet.site.write_config(worker.config, profile(warm_pool=1, env_passthrough=["NEW"]))
    eventually(
        lambda: not wait_for_warm(fleet, client, 1) & first, "a warm environment with the new settings"
    )
    worker.process.kill()
    eventually(lambda: not fleet.site.environments(fleet), "the warm environment to end with its worker")


@pytest.mark.parametrize("size", [-1, "many", 1000])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(ConfigError, match="warm_pool"):
        load_worker_config({"profiles": profile(warm_pool=size)})
