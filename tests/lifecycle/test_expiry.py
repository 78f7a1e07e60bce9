import os
import signal

import pytest

from hermes_tasks import Client
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until

POOLS = ("confined", "docker", "ssh")
SHORT = profile(lifetime_seconds=1)


def live(fleet):
    return {environment["session"] for environment in fleet.environments()}


def wait_for_an_expiry_sweep(fleet, profile="default"):
    """Wait for a new idle environment to expire, which proves that a sweep has seen the older ones."""
    Tools(fleet.client().session("witness", profile=profile)).sh("true")
    eventually(lambda: "witness" not in live(fleet), "an idle environment to expire")


@on(*POOLS, "apptainer")
def test_an_idle_environment_expires_and_its_files_stay(fleet, site):
    fleet.worker(profiles=SHORT)
    fleet.beat(sweep_interval=0.5)
    tools = Tools(fleet.client().session("s"))
    tools.sh("touch kept; export A=1")
    eventually(lambda: not (fleet.environments() or site.environments(fleet)), "it to expire")
    result = tools.terminal(command='ls; echo "[$A]"')
    assert result.value["output"] == "kept\n[1]"
    assert ("expired" in result.notices[0], "files are kept" in result.notices[0]) == (True, True)


@on("confined")
def test_nothing_expires_under_a_call_or_a_process_however_many_beats_run(fleet, sleeper):
    fleet.worker(profiles=SHORT)
    for _ in range(3):
        fleet.beat()
    calling, serving, detached = (
        Tools(fleet.client().session(name)) for name in ("call", "process", "child")
    )
    call = calling.session.submit("terminal", {"command": f"echo in; {sleeper}"})
    output_until(call, "in")
    process = serving.start(str(sleeper))
    detached.sh(f"(setsid {sleeper} &>/dev/null &)")
    wait_for_an_expiry_sweep(fleet)
    assert (live(fleet), sleeper.count()) == ({"call", "process", "child"}, 3)
    call.cancel()
    serving.process(action="kill", session_id=process)
    eventually(lambda: live(fleet) == {"child"}, "the two that are now idle to expire")


@on("confined")
def test_the_maximum_age_ends_background_processes_and_lets_a_call_finish(fleet, sleeper):
    fleet.worker(profiles=profile(max_age_seconds=1, lifetime_seconds=2))
    fleet.beat()
    tools = Tools(fleet.client().session("s"))
    call = tools.session.submit(
        "terminal", {"command": f"{sleeper} & until [ -e go ]; do sleep .02; done; echo out"}
    )
    eventually(sleeper.count)
    result = eventually(lambda: (it := tools.terminal(command="true")).notices and it, "its retirement")
    assert ("maximum age" in result.notices[0], sleeper.count()) == (True, 1)
    tools.sh("touch go")
    assert call.result(TIMEOUT).value["output"] == "out"
    eventually(lambda: not sleeper.count(), "the retired environment to end")


@on("confined")
def test_a_shorter_lifetime_applies_to_a_running_environment(fleet, site):
    worker = fleet.worker(profiles=profile(lifetime_seconds=600))
    fleet.beat(sweep_interval=0.5)
    Tools(fleet.client().session("old")).sh("true")
    site.write_config(worker.config, SHORT)
    eventually(lambda: not live(fleet), "the environment to expire")


@on(*POOLS)
@pytest.mark.usefixtures("short_leases")
def test_a_sweep_takes_over_a_dead_workers_environment_and_keeps_its_process_alive(fleet, site, sleeper):
    settings = profile(lifetime_seconds=12) | {"short": SHORT["default"]}
    first = fleet.worker("one", profiles=settings)
    fleet.beat(sweep_interval=0.5)
    tools = Tools(fleet.client().session("s"))
    tools.sh("export A=1")
    process = tools.start(str(sleeper))
    first.process.kill()
    first.process.wait()
    fleet.worker("one", profiles=settings)
    eventually(lambda: [it["worker"] for it in fleet.environments()] == ["one"], "a sweep to attach")
    result = tools.terminal(command="echo $A")
    assert (result.value["output"], result.notices) == ("1", [])
    assert tools.process(action="poll", session_id=process).value["status"] == "running"


@on(*POOLS)
def test_with_no_worker_left_an_environment_ends_by_itself(fleet, site, sleeper):
    # The guest may not have heard yet that the last call's result is stored, and waits that long too.
    worker = fleet.worker(profiles=profile(lifetime_seconds=1, reattach_seconds=1))
    Tools(fleet.client().session("s")).start(str(sleeper))
    eventually(sleeper.count)
    worker.process.kill()
    eventually(lambda: not sleeper.count(), "the guest to give up")
    if site.pool != "local":  # there a folder with a dead socket stays, for the next sweep
        eventually(lambda: not site.environments(fleet), "it to clear up after itself")


@on(*POOLS)
def test_a_sweep_removes_this_namespaces_orphans_and_no_others(fleet, site, sleeper):
    settings = profile(lifetime_seconds=600) | {"short": SHORT["default"]}
    for worker in [fleet.start_worker(profiles=settings, namespace=name) for name in ("hermes", "hermes2")]:
        worker.ready()
    Tools(fleet.client().session("orphan")).start(str(sleeper))
    (orphan,) = site.environments(fleet)
    others = [
        Tools(fleet.client().session("recorded")),
        Tools(fleet.client(namespace="hermes2").session("s")),
    ]
    for tools in others:
        tools.sh("export A=1")
    fleet.redis.admin.delete(f"hermes:environment:{orphan}", *fleet.redis.admin.keys("hermes2:environment:*"))
    fleet.beat(sweep_interval=0.5)
    eventually(lambda: orphan not in site.environments(fleet) and not sleeper.count(), "the orphan's removal")
    assert [tools.sh("echo $A") for tools in others] == ["1", "1"]


@on(*POOLS)
def test_a_workspace_goes_after_its_retention_and_never_while_in_use(fleet, site):
    settings = profile(workspace_retention_seconds=1) | {"long": {}}
    fleet.worker(profiles=settings)
    fleet.beat(sweep_interval=0.5)
    client = fleet.client()
    in_use, kept = Tools(client.session("in use")), Tools(client.session("kept", profile="long"))
    for tools in (in_use, kept):
        tools.sh("touch mine")
    kept.session.close()
    staying = set(site.workspaces(fleet))
    doomed = Tools(client.session("doomed"))
    doomed.sh("mkdir -p a/b; chmod 500 a")
    assert len(site.workspaces(fleet)) == 3
    doomed.session.close()
    eventually(lambda: set(site.workspaces(fleet)) == staying, "the workspace's removal")
    assert (in_use.sh("ls"), Tools(client.session("kept", profile="long")).sh("ls")) == ("mine", "mine")


@on("confined")
def test_a_sweep_keeps_foreign_folders_and_workspaces_that_redis_has_forgotten(fleet, site):
    fleet.worker(profiles=profile(lifetime_seconds=1, workspace_retention_seconds=600))
    tools = Tools(fleet.client().session("s"))
    tools.sh("touch mine")
    tools.session.close()
    strangers = [fleet.folder / "state" / kind / "hermes" / "notes" for kind in ("guests", "workspaces")]
    for folder in strangers:
        folder.mkdir()
    fleet.redis.admin.delete("hermes:workspaces")
    fleet.beat()
    eventually(lambda: fleet.redis.admin.exists("hermes:workspaces"), "a scan")
    wait_for_an_expiry_sweep(fleet)
    assert (Tools(fleet.client().session("s")).sh("ls"), all(map(os.path.isdir, strangers))) == ("mine", True)


@on("local")
def test_beat_outlasts_a_restart_of_redis_and_stops_on_a_signal(fleet):
    fleet.worker(profiles=SHORT)
    beat = fleet.beat()
    fleet.redis.stop()
    eventually(lambda: "unavailable" in beat.log)
    fleet.redis.start()
    wait_for_an_expiry_sweep(fleet)
    beat.process.send_signal(signal.SIGTERM)
    assert beat.process.wait(TIMEOUT) == 0


def test_the_embedded_stack_expires_environments_too(tmp_path, no_process_is_left):
    with Client.embedded({"profiles": SHORT}, state_dir=tmp_path) as client:
        tools = Tools(client.session("s"))
        tools.sh("touch kept")
        eventually(lambda: not list(tmp_path.glob("guests/*/*")), "it to expire")
        result = tools.terminal(command="ls")
    assert (result.value["output"], "expired" in result.notices[0]) == ("kept", True)
