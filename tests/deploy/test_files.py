"""Each file in `deploy/` passes its own tool, and agrees with the product about names and times."""

import configparser
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hermes_tasks.cli.main import main
from hermes_tasks.config.worker_config import load_worker_config
from support.machine import ROOT, need
from support.services import clean_environment
from support.sessions import Tools

DEPLOY = ROOT / "deploy"
PASSWORDS = ["GATEWAY_PASSWORD", "WORKER_PASSWORD", "FLOWER_PASSWORD", "FLOWER_LOGIN_PASSWORD"]
OLDEST_KUBERNETES = "1.33"


def run(*argv, **options):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=False, **options)


def parse_arguments(arguments):
    """Parse a `hermes-tasks` command line without running it, and return its parameters."""
    return main.commands[arguments[0]].make_context(arguments[0], arguments[1:]).params


def compose(**variables):
    argv = [need("docker-compose"), "--file", DEPLOY / "compose.yaml", "--env-file", "/dev/null"]
    return run(*argv, "config", "--format", "json", env={"DOCKER_GID": "999", **variables})


def test_compose_has_every_service_and_publishes_only_on_loopback(monkeypatch):
    ran = compose(**{name: name.lower() for name in PASSWORDS})
    assert (ran.returncode, ran.stderr) == (0, "")
    services = json.loads(ran.stdout)["services"]
    assert services.keys() == {"redis", "local", "docker", "ssh", "beat", "flower"}
    assert {port["host_ip"] for it in services.values() for port in it.get("ports", [])} == {"127.0.0.1"}
    assert services["flower"]["environment"]["HERMES_TASKS_BROKER_URL"].startswith("redis://flower:")
    monkeypatch.setenv("BUILD_HOST", services["ssh"]["environment"]["BUILD_HOST"])
    for name in ("local", "docker", "ssh"):
        pool = ROOT / "workers" / Path(parse_arguments(services[name]["command"])["pool"]).name
        assert load_worker_config(ROOT / "workers/profiles.yaml", pool).grace_seconds + 15 == 195
        assert services[name]["stop_grace_period"] == "3m15s"
        (mount,) = [it["target"] for it in services[name]["volumes"] if it["source"] == "store"]
        assert services[name]["environment"]["HERMES_TASKS_STORE"] == f"{mount}/store"
        # A new volume gets the owner that its folder has in the image.
        assert re.search(
            f"install --directory --owner 10001 .* {mount} ", (DEPLOY / "Dockerfile").read_text()
        )


@pytest.mark.parametrize("empty", PASSWORDS)
def test_compose_has_no_default_password(empty):
    ran = compose(**dict.fromkeys(PASSWORDS, "x") | {empty: ""})
    assert (ran.returncode, f"required variable {empty}" in ran.stderr) == (1, True)


def test_the_systemd_units_are_valid_and_do_not_kill_the_guests(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        text = re.sub("DelegateSubgroup=.*", "", unit.read_text())  # unknown before systemd 254
        # systemd checks that the program exists.
        (tmp_path / unit.name).write_text(text.replace("/opt/hermes-tasks/bin/hermes-tasks", sys.executable))
        parse_arguments(shlex.split(re.search("ExecStart=(.*)", text)[1])[1:])
    units = [tmp_path / f"hermes-tasks-{it}.service" for it in ("worker@local", "beat", "flower")]
    ran = run(need("systemd-analyze"), "verify", "--recursive-errors=no", *units)
    assert (ran.returncode, [it for it in ran.stderr.splitlines() if "hermes-tasks" in it]) == (0, [])
    worker = configparser.RawConfigParser(strict=False)
    worker.read(DEPLOY / "systemd/hermes-tasks-worker@.service")
    assert worker["Service"]["KillMode"] == "process"
    assert worker.getint("Service", "TimeoutStopSec") == load_worker_config().grace_seconds + 15


def test_the_manifests_match_kubernetes_schemas_and_their_workers_can_start(tmp_path):
    folder = DEPLOY / "kubernetes"
    files = [folder / it for it in yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]]
    assert {*files, folder / "kustomization.yaml"} == set(folder.iterdir())
    objects = [it for file in files for it in yaml.safe_load_all(file.read_text())]
    ran = run(sys.executable, "-m", "kubernetes_validate", "--strict", "-k", OLDEST_KUBERNETES, *files)
    assert (ran.returncode, ran.stdout.count(" passed for ")) == (0, len(objects)), ran.stdout + ran.stderr

    for name, text in objects[0]["data"].items():
        (tmp_path / name).write_text(text)
    pods = [it["spec"]["template"]["spec"] for it in objects if "template" in it.get("spec", {})]
    workers = [
        (pod, given) for pod in pods if (given := parse_arguments(pod["containers"][0]["args"])).get("pool")
    ]
    assert len(workers) == 2
    for pod, given in workers:
        worker_config = load_worker_config(*(tmp_path / Path(given[it]).name for it in ("config", "pool")))
        assert worker_config.served
        assert pod["terminationGracePeriodSeconds"] >= worker_config.grace_seconds + 15
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "hermes-tasks-store"}}]
    autoscalers = [it["spec"] for it in objects if it["kind"] == "HorizontalPodAutoscaler"]
    assert [len(it["behavior"]["scaleDown"]["policies"]) for it in autoscalers] == [1, 1]


def test_the_local_pods_hook_drains_its_worker(fleet):
    pods = next(yaml.safe_load_all((DEPLOY / "kubernetes/local.yaml").read_text()))["spec"]["template"][
        "spec"
    ]
    *shell, script = pods["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    fleet.worker(pool="local", env={"HERMES_TASKS_STORE": str(fleet.folder / "store")})
    Tools(fleet.client().session("s")).sh("touch file")
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url, HOSTNAME=socket.gethostname())
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    ran = run(*shell, script.replace("/proc/1/fd/1", str(fleet.folder / "log")), env=env)
    assert (ran.returncode, fleet.site.workspaces(fleet)) == (0, []), (fleet.folder / "log").read_text()


def test_each_alert_is_quiet_and_then_fires():
    folder = DEPLOY / "prometheus"
    for arguments in ("check rules alerts.yaml", "test rules alerts.test.yaml"):
        ran = run(need("promtool"), *arguments.split(), cwd=folder)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    alerts = set(re.findall(r"- alert: (\w+)", (folder / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", (folder / "alerts.test.yaml").read_text()))
