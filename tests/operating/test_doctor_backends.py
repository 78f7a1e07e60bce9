"""`doctor` on each backend."""

import json

from support.services import clean_environment, run_command
from support.sites import on


@on("docker", "ssh")
def test_doctor_starts_an_environment_on_each_backend_and_removes_it(site, short_path):
    before = site.environments(None), site.workspaces(None)
    site.write_config(
        config := short_path / "c.yaml", {"there": {}, "bare": {"terminal": {"python": "/none"}}}
    )
    arguments = ["--json", "--config", config, "--state-dir", short_path / "state", "--timeout", "50"]
    ran = run_command("doctor", *arguments, env=clean_environment(**site.env))
    found = {it["check"]: it["status"] for it in json.loads(ran.stdout)["checks"]}
    assert (found["there: backend"], found["bare: backend"], ran.returncode) == ("ok", "fault", 1), ran.stdout
    assert (site.environments(None), site.workspaces(None)) == before
