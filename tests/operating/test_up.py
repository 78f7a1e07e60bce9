"""`up`, and the commands that inspect the fleet that it runs."""

import json
import re
import signal
import socket
import subprocess
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import redis
import yaml

from hermes_tasks import Client
from hermes_tasks.monitoring.flower import is_installed
from support.catalog import plain
from support.machine import COMMAND, descendants, free_port, missing, open_folder
from support.operating import Flower
from support.services import Worker, clean_environment, run_command
from support.waiting import TIMEOUT, eventually, until_started

pytestmark = pytest.mark.xdist_group(__name__)


@pytest.fixture(scope="module")
def up():
    if not is_installed():
        missing("The extra 'flower'")
    before = descendants()
    with open_folder() as folder:
        (temporary := folder / "tmp").mkdir()
        argv = [*COMMAND, "up", "--workers", "2", "--port", "0", "--flower-port", "0"]
        service = Worker(
            folder / "log", argv, clean_environment(TMPDIR=str(temporary), XDG_STATE_HOME=str(folder))
        )
        try:
            url = re.search(r"export HERMES_TASKS_BROKER_URL=(\S+)", service.ready().log)[1]
            env = clean_environment(HERMES_TASKS_BROKER_URL=url, XDG_STATE_HOME=str(folder))
            with Client(url) as client:
                yield SimpleNamespace(**locals())
        finally:
            service.stop()


def doctor(*arguments, env):
    ran = run_command("doctor", "--json", *arguments, env=env)
    report = json.loads(ran.stdout)
    assert (ran.returncode, ran.stderr) == (0 if report["ok"] else 1, "")
    assert all(it["fix"] for it in report["checks"] if it["status"] != "ok")
    return report["checks"]


def faults(checks):
    return {it["check"]: it["message"] for it in checks if it["status"] == "fault"}


def test_up_runs_calls_on_a_broker_with_a_password_and_flower_shows_them(up):
    call = up.client.session("s").submit("terminal", {"command": "echo hello"})
    assert call.result(TIMEOUT).value["output"] == "hello"
    flower = Flower(up.service.log)
    assert flower.task(call.id, "SUCCESS")["worker"] == f"hermes@{call.result().worker}"
    eventually(lambda: len(flower.get("api/workers").json()) == 2, "Flower to know both workers")
    with (
        closing(redis.from_url(re.sub(r"//.*@", "//", up.url))) as stranger,
        pytest.raises(redis.AuthenticationError),
    ):
        stranger.ping()
    descendants = psutil.Process(up.service.process.pid).children(recursive=True)
    listening = [
        it for member in descendants for it in member.net_connections() if it.status == psutil.CONN_LISTEN
    ]
    assert [it.laddr.ip for it in listening] == ["127.0.0.1"] * 2


def test_logs_draws_the_nested_calls_as_a_tree(up):
    code = "terminal('echo 1 > a'); read_file('\\x1b[2Jnone'); print('done')"
    call = up.client.session("s").submit("execute_code", {"code": code})
    call.result(TIMEOUT)
    span = r"[\d.]+ m?s"
    assert re.fullmatch(
        rf"done\n\nexecute_code +ok +{span}  on worker-\d\n"
        rf"├─ 1 terminal +ok +\+{span} +{span}  echo 1 > a\n"
        rf"└─ 2 read_file +error +\+{span} +{span}  \\+x1b\[2Jnone\n",
        run_command("logs", call.id, env=up.env).stdout,
    )


def test_status_watch_follows_a_killed_worker_coming_back(up):
    with subprocess.Popen(
        [*COMMAND, "status", "--watch", "--json"], env=up.env, stdout=subprocess.PIPE
    ) as watch:

        def pids():
            return {it["name"]: it["pid"] for it in json.loads(watch.stdout.readline())["workers"]}

        try:
            first = pids()
            assert list(first) == ["worker-1", "worker-2"]
            (doomed,) = (it for it in descendants() if it.pid == first["worker-2"])
            doomed.kill()
            eventually(lambda: pids().get("worker-2", doomed.pid) != doomed.pid, "the worker's successor")
        finally:
            watch.terminate()


def test_doctor_finds_no_fault_in_a_healthy_fleet(up):
    checks = doctor(env=up.env)
    assert faults(checks) == {}
    assert {it["check"] for it in checks} == {
        "broker",
        "workers",
        "beat",
        "store",
        "configuration",
        "default: backend",
    }


def test_doctor_says_what_is_wrong_and_hangs_on_nothing(fleet, sleeper):
    fleet.redis.admin.config_set("maxmemory-policy", "allkeys-lru")
    (fleet.folder / "broken.py").write_text("import os; raise OSError('no ' + os.environ['A_TOKEN'])")
    servers = {"good": plain(), "absent": {"command": "no-such-program"}}
    servers |= {
        "mute": {"command": "sleep", "args": [sleeper.seconds], "connect_timeout": 2},
        "off": {"command": "x", "enabled": False},
    }
    plugins = {"broken": {"path": "broken.py", "env": {"A_TOKEN": "s3cret-s3cret"}}}
    profiles = {
        "tools": {"mcp_servers": servers, "plugins": plugins},
        "folder": {"terminal": {"cwd": str(fleet.folder / "none")}},
        "far": {"terminal": {"backend": "ssh", "ssh_host": "127.0.0.1", "ssh_port": free_port()}},
    }
    (config := fleet.folder / "config.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url, HERMES_TASKS_STATE_DIR=str(fleet.folder))
    checks = doctor("--config", config, "--timeout", "50", env=env)
    causes = {
        "broker": "allkeys-lru",
        "workers": "No worker",
        "beat": "No beat",
        "folder: backend": "does not exist",
        "far: backend": "127.0.0.1",
        "tools: mcp-absent": "no-such-program",
        "tools: mcp-mute": "did not list its tools",
        "tools: plugin-broken": "OSError",
    }
    found = faults(checks)
    assert {name: causes.get(name, "?") in text for name, text in found.items()} == dict.fromkeys(
        causes, True
    ), found
    assert {"tools: backend", "tools: mcp-good"} <= {it["check"] for it in checks if it["status"] == "ok"}
    assert not any(secret in json.dumps(checks) for secret in ("s3cret", fleet.redis.password))


def test_doctor_gives_up_on_a_silent_broker_and_explains_a_wrong_file(tmp_path):
    (tmp_path / "c.yaml").write_text("profiles: {default: {terminal: {bakend: local}}}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        ran = run_command("doctor", "--broker", url, "--config", tmp_path / "c.yaml", "--timeout", "1")
    assert (ran.returncode, ran.stdout.count("Fix: "), "bakend" in ran.stdout) == (1, 2, True), ran.stdout


def test_a_second_up_at_the_same_address_is_refused(up):
    ran = run_command("up", "--state-dir", up.folder / "other", env=up.env)
    assert (ran.returncode, "is taken" in ran.stderr) == (2, True)


def test_stopping_up_ends_the_running_calls_and_leaves_nothing(up, sleeper):
    session = up.client.session("last")
    session.call("terminal", {"command": str(sleeper), "background": True})
    events = until_started(session.submit("terminal", {"command": str(sleeper)})).events(timeout=TIMEOUT)
    eventually(lambda: sleeper.count() == 2)
    up.service.process.send_signal(signal.SIGTERM)
    assert list(events)[-1].result.error.details["reason"] == "shutdown"
    assert up.service.process.wait(TIMEOUT) == 0
    assert (descendants() - up.before, list(up.temporary.iterdir())) == (set(), [])
    assert "Traceback" not in up.service.log
