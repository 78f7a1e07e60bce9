"""The example's program on every backend, with no credential in the environment."""

import runpy
import subprocess
import sys

import psutil
import pytest

from support.catalog import names, ok, plain
from support.machine import ROOT, need
from support.services import clean_environment
from support.sessions import Tools
from support.sites import on

EXAMPLE = ROOT / "examples/catalog/gateway.py"
SUMMARY = "The last three commits added 6 lines."
TOKEN = "only-for-the-git-server"
# The credential is reversed because this program's own text is in the environment. The SSH host is the
# worker's machine, so only the program and its ancestors are searched there.
SEARCH = f"""
import os
token = {TOKEN[::-1]!r}[::-1].encode()
places, pid = [], os.getpid()
while pid:
    places += [f'/proc/{{pid}}/environ', f'/proc/{{pid}}/cmdline']
    pid = int(open(f'/proc/{{pid}}/stat').read().rpartition(')')[2].split()[1])
for folder, _, files in (*os.walk('.'), *os.walk(os.path.dirname(__file__))):
    places += filter(os.path.isfile, (os.path.join(folder, it) for it in files))
found = []
for place in places:
    try:
        found += [place] * (token in open(place, 'rb').read())
    except OSError:
        pass
print(found, "GIT_TOKEN" in terminal('env')['output'])
"""


@pytest.fixture
def repository(tmp_path):
    git = [need("git"), "-C", tmp_path, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    for lines in (9, 1, 2, 3):
        (tmp_path / f"file{lines}").write_text("line\n" * lines)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", "Add lines"], check=True)
    return tmp_path


@on("docker", "ssh")
def test_a_program_reaches_a_server_and_the_gateway(site_fleet, repository, capsys):
    example = runpy.run_path(str(EXAMPLE))
    profiles = {
        "default": {"mcp_servers": {"git": {**example["GIT_SERVER"], "env": {"GIT_TOKEN": "${GIT_TOKEN}"}}}},
        "withheld": {"mcp_servers": {"plain": plain()}, "tools": {"tool_search": {"remote": False}}},
    }
    worker = site_fleet.worker(profiles=profiles, env={"GIT_TOKEN": TOKEN})
    client = site_fleet.client()

    result = example["summarise"](client, repository)
    assert ok(result)["output"] == f"Found mcp__git__git_show which takes repo_path, revision\n{SUMMARY}\n"
    assert [it.tool for it in result.calls].count("mcp__git__git_show") == 3
    assert capsys.readouterr().out == f"To the user: {SUMMARY}\n"
    children = psutil.Process(worker.process.pid).children(recursive=True)
    assert {it.environ()["GIT_TOKEN"] for it in children if "mcp_server_git" in it.cmdline()} == {TOKEN}
    assert Tools(client.session("catalog-example")).run(SEARCH) == "[] False\n"

    withheld = Tools(client.session("withheld", profile="withheld"))
    assert names(withheld.tool_search(query="echo")) == ["mcp__plain__echo"]
    assert "no tool" in withheld.run("print(tool_search('echo')['error'])")
    told = {it["name"]: it["description"] for it in withheld.session.definitions("mcp")}
    assert "tool_call" not in told["execute_code"]


def test_the_example_runs_as_it_is(repository):
    ran = subprocess.run(
        [sys.executable, EXAMPLE, repository], capture_output=True, text=True, env=clean_environment()
    )
    assert ran.stdout.count(SUMMARY) == 2, ran.stderr
