"""Run the code blocks of the reference pages as they are written."""

import re
import subprocess
import sys
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from hermes_tasks.config.worker_config import load_worker_config
from support.catalog import ok
from support.guarding import ASKS, install, new_session
from support.machine import need, open_folder
from support.masks import untagged
from support.pages import BLOCKS, block, is_configuration, python
from support.services import Fleet
from support.waiting import eventually

# test_structure.py counts a block as covered when a test file names it as ("page", "text in the block").
NOT_RUN = {
    ("backends", "entry-points"): "tests/backends/test_other_packages.py uses an entry point like it.",
    ("cloud-backends", "HERMES_TASKS_LIVE"): "The live tests need an account.",
    ("load", "result.error.details"): "It only shows the shape of a value.",
    ("sandbox", "hermes-tasks doctor"): "tests/backends/test_default_sandbox.py runs doctor.",
    ("sandbox", "apt install bubblewrap"): "It changes the machine.",
    ("sandbox", "apparmor_parser"): "It changes the machine.",
}


@pytest.fixture(scope="module")
def manual():
    """A fleet with the plugin and the hook of the manual."""
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "todos.py").write_text(block("plugins", "@tool"))
        (folder / "hook.py").write_text(block("guard", "def pre_call"))
        plugin = yaml.safe_load(block("plugins", "profiles:"))["profiles"]["default"]
        plugin["plugins"] = {"todos": {"path": str(folder / "todos.py")}}
        untrusted = yaml.safe_load(block("security", "untrusted:"))["profiles"]["untrusted"]
        del untrusted["terminal"]  # The scope does not depend on the backend, so Docker is not needed.
        profiles = {
            "default": {"approvals": ASKS},
            "plugin": plugin,
            "sandboxed": {"terminal": {"confine": None}},
            "untrusted": untrusted,
            "without-web": {"toolsets": untrusted["toolsets"]},
            "git": {"mcp_servers": {"git": {"command": sys.executable, "args": ["-m", "mcp_server_git"]}}},
        }
        fleet.worker(profiles=profiles, env=install(folder, "hermes_tasks.hooks", manual="hook"))
        yield fleet


@pytest.mark.parametrize("found", [*filter(is_configuration, BLOCKS)], ids=lambda it: it.page)
def test_each_configuration_loads(found, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", found.text):
        monkeypatch.setenv(name, "a secret of the test")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".hermes").mkdir()
    (tmp_path / ".hermes/config.yaml").write_text("terminal: {backend: local}")
    (tmp_path / "todos.py").write_text(block("plugins", "@tool"))
    written = yaml.safe_load(found.text)
    written = written if "profiles" in written else {"profiles": {"default": written}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(written))
    worker_config = load_worker_config(tmp_path / "config.yaml")
    assert (worker_config.served.keys(), worker_config.warnings) == (written["profiles"].keys(), [])


def test_the_programs_the_plugin_and_the_hook(manual):
    client = manual.client()
    tools = new_session(client, profile="plugin", on_approval=lambda _: "deny")
    tools.put(
        "test_a.py", "from unittest import *\nTIMEOUT = 5  # TODO\nclass A(TestCase):\n def test(_): 1\n"
    )
    assert "OK" in tools.run(block("programs", "TIMEOUT"))
    assert b"TIMEOUT = 30" in tools.get("test_a.py")
    [[path, lines]] = ok(tools.run_code(code=block("run-code", "Promise.all")))["result"]
    assert (path.endswith("test_a.py"), lines) == (True, 4)
    assert ok(tools.tool_call(name="count_todos")) == 1
    assert tools.write_file(path="a.lock", content="").error.code == "approval_denied"
    assert tools.terminal(command="echo CONFIDENTIAL").error.code == "blocked"


@pytest.mark.parametrize(
    ("page", "containing"),
    [("tools", "hello.py"), ("environments", "STAGE=test"), ("faults", "idempotency_key")],
)
def test_an_example_prints_what_its_last_comment_says(manual, capsys, page, containing):
    python(page, containing, session=new_session(manual.client()).session)
    assert capsys.readouterr().out == block(page, containing).rpartition("  # ")[2]


def test_the_example_of_a_patch(manual):
    tools = new_session(manual.client())
    tools.put("app.py", "def total(prices):\n    subtotal = sum(prices)\n    return subtotal\n")
    tools.sh("touch old.py a.txt")
    ok(tools.patch(mode="patch", patch=block("tools", "Begin Patch")))
    assert tools.sh("ls").split() == ["b.txt", "main.py", "notes.txt"]
    assert tools.get("main.py").endswith(b"    return round(subtotal, 2)\n")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"profile": "without-web"}, "'urls' must not be empty"),
        ({"profile": "untrusted"}, "has no tool 'web_extract'"),
        ({"disabled_toolsets": ["web"]}, "has no tool 'web_extract'"),
    ],
)
def test_what_keeps_a_program_from_the_web_tools(manual, options, error):
    """Check the security page's advice. No URL is given, so a call that is in scope fetches nothing."""
    assert error in new_session(manual.client(), **options).run("print(web_extract([])['error'])")


def test_masks_and_programs(manual):
    tools = new_session(manual.client())
    shown = block("masking", "url = mysql")
    real = re.sub(r"\[.*\]", "Vq83kzTn4w", shown)
    tools.put("db.ini", real)
    assert untagged(tools.sh("cat db.ini")) == untagged(shown).strip()
    tools.run(block("masking", "copy.ini"))
    assert tools.get("copy.ini").decode() == real


def test_the_catalog(manual, tmp_path):
    client, sent = manual.client(), []
    git = [need("git"), "-C", tmp_path, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "The first", "--allow-empty"], check=True)
    program = block("catalog", "show a commit").replace("/srv/app", str(tmp_path))
    assert "The first" in new_session(client, profile="git").run(program)
    chat = SimpleNamespace(send=lambda text: sent.append(text) or True)
    session = python("catalog", "def send_message", client=client, chat=chat)["session"]
    result = session.call("tool_call", {"name": "send_message", "arguments": {"text": "Hello"}})
    assert (ok(result), sent) == ({"sent": True}, ["Hello"])


def test_moving_files(manual, operator, monkeypatch, capsys):
    monkeypatch.chdir(operator.folder)
    (operator.folder / "data.bin").write_bytes(b"\0\xff")
    session = new_session(manual.client()).session
    python("files", "mkdir out", session=session)
    assert python("files", "io.BytesIO", session=session)["buffer"].getvalue() == b"a,b\n1,2\n"
    python("files", "session.write_bytes", session=session)
    assert capsys.readouterr().out.endswith("b'\\x00\\xff'\ndata/b.bin\n")
    assert (operator.folder / "results/out/sum").read_text().endswith("data.bin\n")
    operator.type(block("files", "hermes-tasks upload"))
    assert (operator.folder / "copy.bin").read_bytes() == b"\0\xff"


def test_coming_back_to_a_session(manual, capsys):
    need("bwrap")
    client = SimpleNamespace(session=partial(manual.client().session, profile="sandboxed"))
    python("coming-back", "tomorrow", client=client)
    assert capsys.readouterr().out == "test in app, dark\n"


def test_keeping_and_deleting_a_workspace(manual, operator, capsys):
    client = manual.client()
    client.session("chat-42").delete()  # other pages use the id too
    python("workspaces", "session.delete()", client=client)
    assert "kept" in capsys.readouterr().out
    assert client.session("chat-42").call("read_file", {"path": "notes.md"}).status == "error"
    assert operator.type(block("workspaces", "hermes-tasks delete")) == ["Deleted 'chat-42'.\n"]


def test_reading_the_audit(manual, operator):
    new_session(manual.client(), toolsets=[]).terminal(command="echo refused")
    listing, following = block("audit", "--follow").splitlines()
    assert "echo refused" in operator.type(listing)[0]
    operator.start(following)
    trail = operator.folder / "audit.jsonl"
    eventually(lambda: trail.exists() and "echo refused" in trail.read_text())


def test_checking_a_command(terminal):
    command, output = block("guard", "hermes-tasks check").splitlines()
    assert terminal.type(command) == [f"{output}\n"]
    assert "per loop" in terminal.type(block("guard", "timeit").replace("timeit", "timeit -n 1"))[0]
