"""The worker's image, built on a base that is made here. Run by `pytest tests/deploy --build-image`."""

import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from support.machine import ROOT, need
from support.services import Fleet, clean_environment
from support.sessions import Tools, outcome_of, run_until
from support.waiting import TIMEOUT, eventually


def make_base(site, archive):
    """Build the base image. It trusts this machine's certificates, so that a package mirror works."""
    trusted = Path(ssl.get_default_verify_paths().capath, "ca-certificates.crt")
    options = ["--quiet", "--variant=minbase", f"--customize-hook=upload {trusted} /etc/trusted.crt"]
    subprocess.run([need("mmdebstrap"), *options, "bookworm", archive], check=True)
    changes = ["ENV PIP_CERT=/etc/trusted.crt PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
    site.client.api.import_image_from_file(str(archive), "base", "local", changes=changes)


@pytest.mark.timeout(900)
def test_a_worker_in_the_image_is_not_root_confines_a_call_and_stops(sites, short_path):
    site = sites("docker")
    env = clean_environment(**site.env, DOCKER_BUILDKIT="0")

    def docker(*arguments):
        return subprocess.check_output([need("docker"), *map(str, arguments)], env=env, text=True, cwd=ROOT)

    make_base(site, short_path / "base.tar")
    docker(
        *[
            "build",
            "--network=host",
            "--build-arg=BASE=base:local",
            "-f",
            "deploy/Dockerfile",
            "-t",
            "built",
            ".",
        ]
    )
    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["local"]
    with closing(Fleet(short_path)) as fleet:
        env["HERMES_TASKS_BROKER_URL"] = fleet.redis.url_of("worker")
        options = ["--detach", "--name=worker", "--network=host", "--env=HERMES_TASKS_BROKER_URL"]
        options += ["--cap-drop=ALL", *(f"--security-opt={it}" for it in service["security_opt"])]
        docker("run", *options, "built", *service["command"])
        container = site.client.containers.get("worker")
        try:
            eventually(lambda: b"is ready" in container.logs(), container.logs)
            tools = Tools(fleet.client(fleet.redis.url_of("gateway")).session("s"))
            assert (
                tools.sh("id -u; pwd; ls /var/lib/hermes-tasks 2>/dev/null | wc -l") == "10001\n/workspace\n0"
            )
            assert tools.run("print(terminal('echo 1')['output'])").strip() == "1"
            assert tools.run_code(code="const it: number = 2; return it").status == "ok"

            call = run_until(tools.session, "go")
            container.kill("TERM")
            eventually(lambda: b"Stopping" in container.logs(), container.logs)
            docker("exec", "worker", "sh", "-c", "cd /var/lib/hermes-tasks/workspaces/*/* && touch go")
            assert (outcome_of(call), container.wait(timeout=TIMEOUT)["StatusCode"]) == (("ok", None), 0)
        finally:
            site.clear()
