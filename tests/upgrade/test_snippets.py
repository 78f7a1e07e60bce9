"""The Python snippets of a release's manual run, as they were written, on the current code."""

import hashlib
import json
import re
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.catalog import code_of, ok
from support.guarding import ASKS, MARK, install, marks, new_session
from support.machine import need, open_folder
from support.services import Fleet
from support.sessions import Tools
from upgrade.releases import output_of


@pytest.fixture(scope="module")
def snippets(release):
    return [it for it in release.blocks() if it.language == "python"]


@pytest.fixture(scope="module")
def snippet(snippets):
    """Return a function that finds the one snippet of a page that contains a text."""

    def find(page, text):
        (found,) = [it.text for it in snippets if it.page == page and text in it.text]
        return found

    return find


@pytest.fixture(scope="module")
def client(snippet):
    """A client of a current worker that has the release's plugin and hook."""
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "todos.py").write_text(snippet("plugins", "@tool"))
        (folder / "old_hook.py").write_text(snippet("guard", "def pre_call"))
        profiles = {
            "default": {"approvals": ASKS},
            "proposing": {"approvals": {"tools": {"write_file": "propose"}}},
            "todos": {
                "plugins": [str(folder / "todos.py")],
                "approvals": {"tools": {"count_todos": "allow"}},
            },
            "git": {"mcp_servers": {"git": {"command": sys.executable, "args": ["-m", "mcp_server_git"]}}},
            "limited": {"limits": {"session": {"calls_per_minute": 1}}},
        }
        fleet.worker(profiles=profiles, env=install(folder, "hermes_tasks.hooks", old="old_hook"))
        yield fleet.client()


def run(source, **names):
    exec(source, names)
    return SimpleNamespace(**names)


def test_every_snippet_is_used(snippets, snippet):
    used = re.findall(r'snippet\("([\w-]+)", "([^"]+)"\)', Path(__file__).read_text())
    assert {snippet(*it) for it in used} == {it.text for it in snippets}


def test_the_first_program(snippet):
    text, *events = output_of([sys.executable, "-c", snippet("README", "Client.embedded")]).splitlines()
    assert json.loads(text)["output"] == "hello"
    assert (events[0], events[-1]) == ("started", "finished")
    assert {"nested_started", "nested_finished", "output"} <= set(events)


def test_the_asyncio_program(snippet):
    events = output_of([sys.executable, "-c", snippet("python", "AsyncClient")]).split()
    assert events == ["started", "output", "finished"]


def test_approving(snippet, client, capsys):
    session = run(snippet("approvals", "def on_approval"), client=client).session
    ok(session.call("terminal", MARK))
    assert MARK["command"] in capsys.readouterr().out
    assert marks(Tools(session)) == 1


def test_proposing(snippet, client, capsys):
    proposing = SimpleNamespace(session=partial(client.session, profile="proposing"), apply=client.apply)
    ran = run(snippet("approvals", "on_proposals"), client=proposing, code="write_file('a', 'four')")
    assert json.loads(capsys.readouterr().out)["bytes_written"] == 4
    assert Tools(ran.session).get("a") == b"four"


def test_a_program_that_edits(snippet, client):
    tools = new_session(client)
    test = "import unittest\nTIMEOUT = {}\nclass T(unittest.TestCase):\n def test(_): assert TIMEOUT == 30\n"
    tools.put("test_timeout.py", test.format(5))
    assert tools.run(snippet("programs", "TIMEOUT")).split()[-1] == "OK"
    assert tools.get("test_timeout.py").decode() == test.format(30)


def test_a_program_that_finds_a_tool(snippet, client, tmp_path):
    git = [need("git"), "-C", tmp_path, "-c", "user.name=Ada", "-c", "user.email=ada@example.org"]
    for arguments in (["init"], ["commit", "--allow-empty", "--message", "Begin the project"]):
        subprocess.run([*git, *arguments, "--quiet"], check=True)
    program = snippet("catalog", "show a commit").replace("/srv/app", str(tmp_path))
    assert "Begin the project" in new_session(client, profile="git").run(program)


def test_a_gateway_tool(snippet, client):
    session = run(
        snippet("catalog", "def send_message"), client=client, chat=SimpleNamespace(send=len)
    ).session
    assert ok(Tools(session).tool_call(name="send_message", arguments={"text": "Hello"})) == {"sent": 5}


def test_moving_files(snippet, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.bin").write_bytes(b"\0\xff")
    copy = run(snippet("files", "session.upload"), session=new_session(client).session).copy
    assert Path(copy.path, "sum").read_text().split() == [hashlib.sha256(b"\0\xff").hexdigest(), "data.bin"]


def test_the_plugin(client):
    tools = new_session(client, profile="todos")
    tools.put("src/a.py", "# TODO: one\n# TODO: two\n")
    assert ok(tools.tool_call(name="count_todos", arguments={"folder": "src"})) == 2


def test_the_hook(client):
    tools = new_session(client, on_approval=lambda _: "deny")
    assert code_of(tools.write_file(path="poetry.lock", content="")) == "approval_denied"
    assert code_of(tools.terminal(command="echo CONFIDENTIAL")) == "blocked"


def test_the_details_of_an_overload(snippet, client):
    tools = new_session(client, profile="limited")
    tools.sh("true")
    details = eval(snippet("load", "result.error.details"), {"result": tools.terminal(command="true")})
    assert (details["limit"], details["started"]) == ("limits.session.calls_per_minute", False)
    assert details["retry_after"] > 0
