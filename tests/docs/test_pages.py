"""Run the code blocks of the reference pages on the client and on operating a fleet."""

import json
import re
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest
import requests
import yaml

from hermes_tasks.gateways.mcp.tokens import read_token_file
from support.catalog import ok
from support.guarding import ASKS, MARK, new_session
from support.machine import ROOT, free_port, need, open_folder
from support.operating import Flower
from support.pages import assert_printed, block, output_of, python, run_script
from support.services import Fleet
from support.terminals import PseudoTerminal
from support.waiting import TIMEOUT, eventually

NOT_RUN = {
    ("monitoring", "A call has ended."): "It shows a log line. tests/deploy/test_monitoring.py checks those.",
    ("store", "AWS_REGION"): "It needs an account at Amazon. tests/snapshots uses SeaweedFS instead.",
    ("fleet", "redis+sentinel://worker"): "It shows a URL. tests/faults/test_sentinel.py uses that form.",
    ("operating", "├─"): "It shows output whose times vary.",
    ("deploying", "docker build"): "A build takes minutes. `pytest tests/deploy --build-image` does one.",
    ("deploying", "docker compose up"): "It needs an image registry. tests/deploy checks the Compose file.",
    ("deploying", "useradd"): "It changes the machine. tests/deploy checks the units.",
    ("deploying", "kubectl apply"): "It needs a cluster. tests/deploy checks the manifests.",
}


@pytest.fixture(scope="module")
def manual():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        proposing = {"approvals": {"tools": {"write_file": "propose"}}}
        fleet.worker(profiles={"default": {"approvals": ASKS}, "proposing": proposing})
        yield fleet


def test_the_asyncio_program():
    assert_printed(run_script("python", "AsyncClient"), output_of("python", "AsyncClient"))


def test_a_session_with_variables(manual, capsys):
    python("python", "SHOP_TOKEN", client=manual.client())
    assert_printed(capsys.readouterr().out, output_of("python", "SHOP_TOKEN"))


def test_exact_input_and_output(manual, capsys):
    python("exec", "GREETING", session=manual.client().session("exact"))
    assert_printed(capsys.readouterr().out, output_of("exec", "GREETING"))


def test_following_a_call_that_may_change_workers(manual, capsys):
    python("recovery", "call.events()", session=manual.client().session("recovered"))
    assert_printed(capsys.readouterr().out, output_of("recovery", "call.events()"))


def test_listing_and_deleting_a_users_sessions(manual, operator, capsys):
    client = manual.client()
    client.session("chat-42").delete()  # other pages use this id too
    python("housekeeping", "info.is_live", client=client)
    assert_printed(capsys.readouterr().out, output_of("housekeeping", "info.is_live"))
    (table,) = operator.type(block("housekeeping", "hermes-tasks sessions"))
    assert_printed(table, output_of("housekeeping", "hermes-tasks sessions"))
    python("housekeeping", "create=False", client=client)
    assert list(client.sessions(labels={"user": "u17"})) == []


def test_a_shell_and_a_script(manual, terminal):
    session = manual.client().session("chat-42")
    ok(session.call("terminal", {"command": "mkdir -p src && cd src && export STAGE=test"}))
    terminal.env["HERMES_TASKS_BROKER_URL"] = manual.redis.url
    assert terminal.type(block("shell", "STAGE")) == ["test in src\n"]
    with PseudoTerminal(manual, *block("shell", "--profile").split()[3:]) as person:
        person.expect(r"\[chat-42\] src")
    session.delete()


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
    terminal.env["HERMES_TASKS_NAMESPACE"] = "hermes-stored"
    commands = block("store", "/mnt/shared").replace("/mnt/shared/hermes", str(fleet.folder))
    assert re.search(rf"{fleet.folder}/store +up", terminal.type(commands)[-1])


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
    assert read_token_file(str(tmp_path / "tokens.yaml"))["editor"].profile == "untrusted"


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
