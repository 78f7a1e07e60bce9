"""The manual's snippets and commands, as they are written. `tests/hermes` follows the page on Hermes."""

import json
import re
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import requests
import yaml

from hermes_tasks import Client
from hermes_tasks.config.snapshot import load_snapshot
from hermes_tasks.gateways.mcp.tokens import read_holders
from support.catalog import ok
from support.guarding import ASKS, MARK, install, new_session
from support.machine import ROOT, free_port, need, open_folder
from support.masks import untagged
from support.operating import Flower
from support.pages import BLOCKS, FENCED, PAGES, Terminal, block
from support.services import Fleet, clean_environment
from support.waiting import TIMEOUT, eventually

NOT_RUN_HERE = {
    "backends": "An entry point, like the one in tests/backends/test_other_packages.py.",
    "cloud-backends": "The live tests need an account.",
    "deploying": "They change the machine or need a cluster. tests/deploy checks their files.",
    "hermes": "In tests/hermes/test_walkthrough.py.",
    "sandbox": "They change the machine, but for doctor, which is in tests/backends/test_default_sandbox.py.",
}
ONLY_SHOWN = [("load", "result.error.details"), ("monitoring", "A call has ended.")]


@pytest.fixture(scope="module")
def manual():
    """A fleet with the plugin and the hook of the manual."""
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "todos.py").write_text(block("plugins", "@tool"))
        (folder / "hook.py").write_text(block("guard", "def pre_call"))
        plugin = yaml.safe_load(block("plugins", "profiles:"))["profiles"]["default"]
        plugin["plugins"] = {"todos": {"path": str(folder / "todos.py")}}
        profiles = {
            "default": {"approvals": ASKS},
            "proposing": {"approvals": {"tools": {"write_file": "propose"}}},
            "plugin": plugin,
            "git": {"mcp_servers": {"git": {"command": sys.executable, "args": ["-m", "mcp_server_git"]}}},
        }
        fleet.worker(profiles=profiles, env=install(folder, "hermes_tasks.hooks", manual="hook"))
        yield fleet


@pytest.fixture
def terminal(short_path):
    (short_path / "workers").symlink_to(ROOT / "workers")
    with closing(Terminal(short_path)) as terminal:
        yield terminal


@pytest.fixture
def operator(terminal, manual):
    terminal.env["HERMES_TASKS_BROKER_URL"] = manual.redis.url
    return terminal


def python(page, holding, **names):
    exec(block(page, holding), names)
    return names


def test_every_block_is_run_or_has_a_reason():
    source = (ROOT / "tests/docs/test_pages.py").read_text()
    used = {block(*it) for it in re.findall(r'\(\s*"([\w-]+)", "([^"]+)"', source) if _is_page(it[0])}
    code = [it for it in BLOCKS if it.language and it.page not in NOT_RUN_HERE and not _is_profiles(it)]
    assert [it for it in code if it.text not in used] == []


def _is_page(name):
    return any(it.stem == name for it in PAGES)


def _is_profiles(found):
    return found.language == "yaml" and found.text.startswith(("profiles:", "custom_toolsets:"))


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.stem)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", linked.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
    assert page.stem == "README" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("found", [*filter(_is_profiles, BLOCKS)], ids=lambda it: it.page)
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
    snapshot = load_snapshot(tmp_path / "config.yaml")
    assert (snapshot.served.keys(), snapshot.warnings) == (written["profiles"].keys(), [])


@pytest.mark.parametrize(("page", "holding"), [("README", "Client.embedded"), ("python", "AsyncClient")])
def test_the_whole_programs(page, holding):
    argv = [sys.executable, "-c", block(page, holding)]
    printed = subprocess.check_output(argv, text=True, env=clean_environment(), timeout=60)
    assert {"started", "output", "finished"} <= set(printed.split())


def test_approving_and_proposing(manual, capsys):
    client = manual.client()
    ok(python("approvals", "def on_approval", client=client)["session"].call("terminal", MARK))
    assert MARK["command"] in capsys.readouterr().out
    proposing = SimpleNamespace(
        session=lambda *given, **options: client.session(*given, profile="proposing", **options),
        apply=client.apply,
    )
    python("approvals", "on_proposals", client=proposing, code="write_file('a', 'four')")
    assert json.loads(capsys.readouterr().out)["bytes_written"] == 4


def test_the_text_of_a_request(manual):
    asked = []
    tools = new_session(manual.client(), on_approval=lambda it: asked.append(it.text) or "deny")
    tools.terminal(command="rm -rf build")
    assert asked[0].splitlines()[1:] == block("approvals", "Why: ").splitlines()[1:]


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


def test_masks_and_programs(manual):
    tools = new_session(manual.client())
    shown = block("masking", "url = mysql")
    real = re.sub(r"\[.*\]", "Vq83kzTn4w", shown)
    tools.put("db.ini", real)
    assert untagged(tools.sh("cat db.ini")) == untagged(shown).strip()
    for line in block("masking", "copy.ini").splitlines():
        tools.put("copy.ini", "")
        tools.run(line)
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


def test_moving_files(manual, operator, monkeypatch):
    monkeypatch.chdir(operator.folder)
    (operator.folder / "data.bin").write_bytes(b"\0\xff")
    python("files", "session.upload", session=new_session(manual.client()).session)
    assert (operator.folder / "results/out/sum").read_text().endswith("data.bin\n")
    operator.type(block("files", "hermes-tasks upload"))
    assert (operator.folder / "copy.bin").read_bytes() == b"\0\xff"


def test_keeping_and_deleting_a_workspace(manual, operator, capsys):
    client = manual.client()
    client.session("chat-42").delete()  # other pages use the id too
    python("workspaces", "session.delete()", client=client)
    assert "kept" in capsys.readouterr().out
    assert client.session("chat-42").call("read_file", {"path": "notes.md"}).status == "error"
    assert operator.type(block("workspaces", "hermes-tasks delete")) == ["Deleted 'chat-42'.\n"]


def test_the_first_commands(terminal):
    assert terminal.type(block("README", "make demo"), leaving_out=["make "]) == ["workers\n"]
    assert terminal.type(block("guard", "hermes-tasks check").splitlines()[0])[0].startswith("ask")
    assert "per loop" in terminal.type(block("guard", "timeit").replace("timeit", "timeit -n 1"))[0]


def test_reading_the_audit(manual, operator):
    new_session(manual.client(), toolsets=[]).terminal(command="echo refused")
    listing, following = block("audit", "--follow").splitlines()
    assert "echo refused" in operator.type(listing)[0]
    operator.start(following)
    trail = operator.folder / "audit.jsonl"
    eventually(lambda: trail.exists() and "echo refused" in trail.read_text())


def test_a_fleet_its_flower_its_doctor_and_its_metrics(fleet, terminal):
    need("bwrap")
    commands = re.sub(r"redis://\S+", fleet.redis.url, block("fleet", "hermes-tasks beat"))
    assert re.search(r"yes .* default", terminal.type(commands)[-1])
    terminal.type(block("operating", "hermes-tasks doctor"))
    flower = Flower(terminal.type(block("operating", "--port=5555").strip().replace("5555", "0") + " &")[0])
    assert flower.get("").ok
    need("curl")
    commands = block("monitoring", "curl").replace("9464", str(free_port()))
    terminal.env["HERMES_TASKS_NAMESPACE"] = "hermes-watched"
    assert "hermes_tasks_" in terminal.type(commands)[-1]


def test_up(terminal):
    (log,) = terminal.type(block("operating", "hermes-tasks up").strip() + " &")
    with Client(re.search(r"export HERMES_TASKS_BROKER_URL=(\S+)", log)[1]) as client:
        assert new_session(client).sh("echo hello") == "hello"


def test_serving_mcp(operator, tmp_path):
    assert operator.type(block("mcp", "pip install")) == []
    [server] = json.loads(block("mcp", "mcpServers"))["mcpServers"].values()
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([server["command"], *server["args"]], env=operator.env, **pipes) as process:
        print(json.dumps(request), file=process.stdin, flush=True)
        assert "tools" in json.loads(process.stdout.readline())["result"]["capabilities"]

    export, serve = block("mcp", "--http").splitlines()
    operator.type(export)
    service = operator.start(f"{serve} --port 0")
    url = eventually(lambda: re.search(r"http://\S+/mcp", service.log), lambda: service.log)[0]
    headers = {
        "Authorization": f"Bearer {operator.env['HERMES_TASKS_MCP_TOKEN']}",
        "Accept": "application/json, text/event-stream",
    }
    assert requests.post(url, json=request, headers=headers, timeout=TIMEOUT).ok

    tokens = block("mcp", "tokens:").replace("…", "a" * 32, 1).replace("…", "b" * 32)
    (tmp_path / "tokens.yaml").write_text(tokens)
    assert read_holders(str(tmp_path / "tokens.yaml"))["editor"].profile == "untrusted"


def test_what_is_given_to_prometheus(tmp_path):
    queries = block("monitoring", "histogram_quantile").splitlines()
    rules = [{"record": f"example{n}", "expr": it} for n, it in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "manual", "rules": rules}]}))
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "prometheus.yaml").write_text(block("monitoring", "scrape_configs"))
    for kind, file in [("rules", "rules.yaml"), ("config", "prometheus.yaml")]:
        assert "SUCCESS" in subprocess.check_output(
            [need("promtool"), "check", kind, tmp_path / file], text=True
        )
