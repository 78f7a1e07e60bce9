"""Real sudo, for an account that exists only in the worker's mount namespace."""

import subprocess
from contextlib import closing

import psutil
import pytest

from support.machine import need, need_root, open_folder
from support.services import Fleet
from support.sessions import Tools
from support.unprivileged import USER, Unprivileged

PASSWORD = "it's $ecret"
PROFILES = {
    "none": {},
    "right": {"terminal": {"sudo_password": "${PASSWORD}"}},
    "wrong": {"terminal": {"sudo_password": "wrong"}},
}


@pytest.fixture(scope="module")
def fleet():
    need("sudo")
    need_root("an account of the test's own")
    hashed = subprocess.check_output([need("openssl"), "passwd", "-6", PASSWORD], text=True).strip()
    with Unprivileged() as site, open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        site.etc["shadow"] = f"root:*:20000::::::\n{USER}:{hashed}:20000::::::\n"
        site.etc["sudoers"] = (
            f"Defaults timestamp_timeout=0, !fqdn, !lecture, !syslog, timestampdir={folder}/sudo\n"
            f"{USER} ALL=(ALL) ALL\n{USER} ALL=(ALL) NOPASSWD: /usr/bin/whoami\n"
        )
        fleet.worker(profiles=PROFILES, env={"PASSWORD": PASSWORD})
        yield fleet


def session(fleet, profile):
    return Tools(fleet.client().session("s", profile=profile))


@pytest.mark.parametrize("pty", [False, True])
def test_without_a_password_sudo_works_where_none_is_needed_and_never_prompts(fleet, pty):
    tools = session(fleet, "none")
    assert tools.sh("sudo whoami", pty=pty) == "root"
    foreground = tools.terminal(command="sudo id -u", pty=pty).value
    background = tools.process(action="wait", session_id=tools.start("sudo id -u", pty=pty), timeout=30).value
    for value in (foreground, background):
        assert (value["exit_code"], "password is required" in value["output"]) == (1, True)


@pytest.mark.parametrize("pty", [False, True])
def test_with_a_password_sudo_works_and_leaves_the_commands_input_alone(fleet, pty):
    command = "echo in | sudo sh -c 'cat; id -u'; timeout 30 sudo -u root id -u"
    assert session(fleet, "right").sh(command, pty=pty).split() == ["in", "0", "0"]


def test_the_password_is_in_no_output_argument_variable_or_file(fleet):
    tools = session(fleet, "right")
    seen = tools.sh(
        "set -x; sudo env; env; home=$(dirname $(command -v sudo)); $home/sudo-askpass; grep -rs . $home"
    )
    tools.start("sudo sleep 2")
    for process in psutil.Process(fleet.workers[0].process.pid).children(recursive=True):
        seen += str(process.as_dict(["cmdline", "environ"]))
    assert ("sudo-askpass" in seen, "$ecret" in seen) == (True, False)


def test_a_wrong_password_is_sent_once(fleet):
    value = session(fleet, "wrong").terminal(command="sudo id -u").value
    assert (value["exit_code"], "1 incorrect password attempt" in value["output"]) == (1, True)
