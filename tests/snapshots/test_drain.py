"""`hermes-tasks drain` empties a worker's disk, or says why it cannot."""

import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from hermes_tasks.store import fleet_status
from support.machine import COMMAND, need_root
from support.saves import kill
from support.services import clean_environment
from support.sessions import Tools, keep_busy, outcome_of, profile, run_until
from support.sites import on
from support.unprivileged import Unprivileged
from support.waiting import TIMEOUT, eventually


@pytest.fixture(autouse=True)
def _quick_probes(timings):
    timings(store_probe_interval=0.2, recheck_interval=0.2, result_poll_interval=0.2)


def start_drain(fleet, *arguments):
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url)
    argv = [*COMMAND, "drain", *arguments]
    return subprocess.Popen(argv, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def drain(fleet, *arguments):
    ran = fleet.command("drain", *arguments)
    return ran.returncode, ran.stdout + ran.stderr


def states(fleet):
    leases = fleet.redis.admin.zrange("hermes:leases", 0, -1)
    pairs = (fleet.redis.admin.hmget(f"hermes:lease:{it}", "name", "withdrawn") for it in leases)
    return {name: withdrawn or "serving" for name, withdrawn in pairs}


def test_a_drained_workers_disk_can_go(fleet, sleeper):
    options = {"store": fleet.folder / "store", "profiles": profile(confine=None, warm_pool=1)}
    workers = {"a": fleet.worker("a", state="a", **options)}
    client = fleet.client()
    tools = {name: Tools(client.session(name)) for name in ("closed", "idle", "running", "job", "server")}
    for name, it in tools.items():
        it.sh(f"mkdir src; cd src; echo {name} > file; echo home > ~/file; export KEPT=yes")
    tools["closed"].session.close()
    running = run_until(tools["running"].session, "go", then="echo late >> file")
    tools["job"].start("until [ -e go ]; do sleep .05; done; echo late >> file")
    tools["server"].start(str(sleeper))
    fleet.worker("b", state="b", **options)

    with start_drain(fleet, "a", "--timeout", "600") as first:
        eventually(lambda: states(fleet)["a"] == "draining", "the drain to begin")
        waiting = tools["running"].session.submit("terminal", {"command": "cat file"})
        assert Tools(client.session("new")).terminal(command="true").worker == "b"
        assert tools["idle"].terminal(command="true").worker == "b"
        # A session can still look after its background processes.
        assert tools["job"].terminal(command="touch go").worker == "a"
        assert first.stdout.readline() == "Draining a.\n"
        assert "Running calls: " in first.stdout.readline()
        first.send_signal(signal.SIGINT)
        assert ("The drain goes on" in first.stdout.read(), first.wait(TIMEOUT)) == (True, 130)
    (fleet.folder / "a/workspaces/hermes" / tools["running"].session._core.record.key / "src/go").touch()
    assert outcome_of(running) == ("ok", None)
    result = waiting.result(TIMEOUT)
    assert (result.worker, result.value["output"]) == ("b", "running\nlate")
    assert result.notices == [
        "The environment was restarted, because its worker was taken out of service. The workspace's files "
        "are kept. The home folder, directory and exported variables are kept. Background processes are "
        "gone, and the temporary folder is emptied."
    ]
    eventually(
        lambda: [it["session"] for it in fleet.environments() if it["worker"] == "a"] == ["server"], ""
    )
    assert sleeper.count() == 1

    code, printed = drain(fleet, "a", "--timeout", "0")
    assert (code, printed.splitlines()[-1], sleeper.count()) == (0, "a is drained, and its disk can go.", 0)
    with fleet.client() as operator:
        status = fleet_status.status(operator._context.store)
    assert [it["state"] for it in status["workers"]] == ["drained", "serving"]
    eventually(lambda: not [*fleet.folder.glob("a/*/hermes/" + "?" * 32)], "the disk to be empty")
    kill(fleet, workers, "a", with_disk=True)
    for name, text in {"closed": "closed", "job": "job\nlate", "server": "server"}.items():
        result = Tools(client.session(name)).terminal(command="cat file ~/file; echo $KEPT")
        assert result.value["output"] == f"{text}\nhome\nyes"
        assert "missing" not in "".join(result.notices)
        assert client.session(name).snapshots() == []


def test_a_drain_that_cannot_succeed_says_why_and_leaves_the_worker_in_service(fleet, sleeper):
    worker, store = fleet.worker("a"), fleet.folder / "store"
    client = fleet.client()
    own, borrowing = Tools(client.session("own")), Tools(client.session("borrowing", cwd=str(fleet.folder)))
    own.sh("echo kept > file")
    code, printed = drain(fleet, "b")
    assert (code, "No live worker is named 'b'" in printed, "are: a on " in printed) == (2, True, True)
    code, printed = drain(fleet, socket.gethostname())
    assert (code, "has no shared store" in printed, "It stays in service" in printed) == (1, True, True)

    worker.stop()
    worker = fleet.worker("a", store=store)
    borrowing.start(str(sleeper))
    store.rename(fleet.folder / "away")
    eventually(lambda: "is down" in worker.log, "the worker to notice")
    code, printed = drain(fleet, "a")
    assert (code, "The store is down" in printed) == (1, True)
    (fleet.folder / "away").rename(store)
    eventually(lambda: "works again" in worker.log, "the worker to notice")

    busy = keep_busy(own.session, "sleep 300")
    code, printed = drain(fleet, "a", "--timeout", "0")
    assert (code, outcome_of(busy)[0]) == (1, "cancelled")
    assert re.findall("The session '(.*?)'.* stays. (.*)", printed) == [
        (
            "borrowing",
            "It works in a folder of this machine (cwd), which is never moved. Delete the session first.",
        )
    ]
    assert (own.sh("cat file"), borrowing.sh("pwd"), sleeper.count()) == ("kept", str(fleet.folder), 1)

    borrowing.session.delete()
    code, printed = drain(fleet, "a")
    assert (code, "No other worker can take the sessions of the profile 'default'" in printed) == (0, True)
    worker.stop()
    fleet.worker("a", store=store)
    assert own.sh("cat file") == "kept"


def test_a_copy_with_a_file_that_cannot_be_read_stays(fleet):
    need_root("a file of another user")
    with Unprivileged() as site:
        store = site.folder / "home/store"
        fleet.worker("a", site=site, store=store, pool={"eviction_seconds": 0})
        tools = Tools(fleet.client().session("s"))
        workspace = Path(tools.sh("echo mine > mine; chmod 0 mine; pwd"))
        (workspace / "roots").touch(0o600)
        (workspace / "roots").write_text("only here")
        code, printed = drain(fleet, "a")
        assert (code, "Some of its files cannot be read, such as '" in printed) == (1, True)
        assert tools.sh("ls") == "mine\nroots"
        tools.sh("rm -f roots; chmod 600 mine")
        assert drain(fleet, "a")[0] == 0


def test_workers_on_one_state_folder_are_drained_one_after_another(fleet):
    store = fleet.folder / "store"
    fleet.worker("a", store=store)
    client = fleet.client()
    busy, idle = Tools(client.session("busy")), Tools(client.session("idle"))
    idle.sh("echo idle > file")
    running = run_until(busy.session, "go", then="echo done")
    fleet.worker("b", store=store)

    code, printed = drain(fleet, "a")
    assert (code, "The worker b uses the same state folder. Drain it too." in printed) == (1, True)
    assert busy.terminal(command="touch go").worker == "b"
    assert running.result(TIMEOUT).value["output"] == "in\ndone"
    assert (drain(fleet, "b")[0], drain(fleet, "a")[0]) == (0, 0)
    assert "b is drained, and takes no calls" in fleet.command("doctor").stdout

    shutil.rmtree(fleet.folder / "state/workspaces")
    fleet.worker("c", state="c", store=store)
    assert (idle.sh("cat file"), busy.sh("ls")) == ("idle", "go")


@on("docker", in_full=["ssh"])
def test_environments_that_another_worker_reaches_go_on_running(site, site_fleet):
    fleet, store = site_fleet, site_fleet.folder / "store"
    fleet.worker("a", state="a", store=store, profiles=profile())
    tools = Tools(fleet.client().session("s"))
    job = tools.start("sleep 300")
    running = run_until(tools.session, "go", then="echo done; echo home > ~/drained")
    fleet.worker("b", state="b", store=store, profiles=profile())
    assert drain(fleet, "a")[0] == 0

    assert tools.terminal(command="touch go").notices == []
    assert running.result(TIMEOUT).value["output"] == "in\ndone"
    assert tools.process(action="poll", session_id=job).value["status"] == "running"
    # The last worker empties a Docker daemon on its own machine, and leaves an SSH host alone.
    assert drain(fleet, "b", "--timeout", "0")[0] == 0
    is_docker = site.terminal["backend"] == "docker"
    assert len(site.workspaces(fleet)) == len(site.environments(fleet)) == (0 if is_docker else 1)
    fleet.worker("c", state="c", store=store, profiles=profile())
    assert tools.sh("ls; cat ~/drained; rm ~/drained") == "go\nhome"
    tools.session.close()
