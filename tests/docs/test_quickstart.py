"""Follow the README and the quickstart, and compare the output with what they show."""

import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from support.machine import ROOT, need
from support.operating import Flower
from support.pages import assert_printed, block, output_of, run_script
from support.waiting import eventually


def test_the_readme_installs_the_package_and_makes_a_call(tmp_path):
    """To stay quick and offline, pip installs only this package. Its dependencies come from PYTHONPATH."""
    apt, make_venv, *commands = block("README", "pip install").splitlines()
    assert apt.startswith("sudo apt")  # it would change the machine
    env = {
        "HOME": str(tmp_path),
        "PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin:{Path(need('redis-server')).parent}",
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one inverted
        "PIP_COMPILE": "0",
        "PIP_REQUIRE_VIRTUALENV": "1",  # Debian's pip also refuses to install outside one
    }
    add_dependencies = f"export PYTHONPATH={shlex.quote(sysconfig.get_path('purelib'))}"
    script = "\n".join([make_venv, add_dependencies, *commands, "command -v hermes-tasks"])
    printed = subprocess.check_output(["bash", "-ec", script], cwd=ROOT, env=env, text=True, timeout=120)
    assert printed.splitlines()[-2:] == ["hello", f"{tmp_path}/.venvs/hermes-tasks/bin/hermes-tasks"]


def test_the_quickstart_installs_as_the_readme_does_but_with_flower():
    readme = block("README", "pip install").replace("pip install .", "pip install '.[flower]'")
    assert readme.startswith(block("quickstart", "pip install"))


def test_the_readmes_program():
    assert_printed(run_script("README", "Client.embedded"), output_of("README", "Client.embedded"))


def test_the_first_call_and_the_first_program(terminal):
    [printed] = terminal.type(block("quickstart", "echo hello"))
    assert_printed(printed, output_of("quickstart", "echo hello"))

    (terminal.folder / "todo.py").write_text(block("quickstart", "Buy milk"))
    [printed] = terminal.type(block("quickstart", "run todo.py").strip() + " 2> calls.log")
    # The two streams are compared separately, because a terminal may interleave them either way.
    shown = output_of("quickstart", "run todo.py").splitlines(keepends=True)
    assert_printed(printed, "".join(it for it in shown if not it.startswith("[")))
    calls = (terminal.folder / "calls.log").read_text()
    assert_printed(calls, "".join(it for it in shown if it.startswith("[")))
    assert (terminal.folder / "notes.txt").exists()


def test_the_fleet_of_two_workers(terminal):
    up = block("quickstart", "hermes-tasks up")
    assert block("operating", "hermes-tasks up").endswith(up)
    [log] = terminal.type(up.strip() + " &")
    assert_printed(log, output_of("quickstart", "hermes-tasks up"))
    terminal.type(re.search("export .*", log)[0])

    printed = "".join(terminal.type(block("quickstart", "--session chat-1")))
    assert_printed(printed, output_of("quickstart", "--session chat-1"))
    [printed] = terminal.type(block("quickstart", "hermes-tasks calls"))
    assert_printed(printed, output_of("quickstart", "hermes-tasks calls"))
    flower = Flower(log)
    eventually(lambda: len(flower.get("api/tasks").json()) >= 3, "Flower to list the calls")

    (terminal.folder / "first_client.py").write_text(block("quickstart", "with Client()"))
    [printed] = terminal.type("python first_client.py")
    assert_printed(printed, output_of("quickstart", "with Client()"))
