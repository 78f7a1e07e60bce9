"""AppArmor cannot be loaded here, so a script stands in for bwrap and prints the same error."""

import os

from support.services import clean_environment
from support.sessions import Tools, profile
from support.sites import on


@on("local")
def test_the_error_and_the_doctor_name_the_fix(fleet):
    script = fleet.folder / "bwrap"
    script.write_text(
        "#!/bin/sh\necho 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2\nexit 1\n"
    )
    script.chmod(0o755)
    env = {"PATH": f"{fleet.folder}:{os.environ['PATH']}"}
    worker = fleet.worker(profiles=profile(confine=True), env=env)
    error = Tools(fleet.client().session("s")).terminal(command="true").error
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url, **env)
    report = fleet.command(
        "doctor", "--config", worker.config, "--state-dir", fleet.folder / "state", env=env
    )
    assert error.code == "backend_unavailable"
    for text in (error.message, report.stdout):
        assert "RTM_NEWADDR" in text
        assert "apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict" in text
