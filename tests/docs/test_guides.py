"""Follow the how-to guides, and compare the output with what they show.

tests/hermes/test_walkthrough.py follows the guide for Hermes Agent.
"""

import json
import re
from contextlib import closing
from importlib.util import find_spec

import pytest
import yaml

from hermes_tasks import Client
from hermes_tasks.toolsets.names import BASIC_TOOLSETS
from support.guarding import new_session
from support.machine import ROOT, end_guests, free_port, missing, need, open_folder
from support.pages import Bash, assert_printed, block, output_of, python, run_script
from support.scripted_model import scripted_model
from support.services import Fleet
from support.waiting import TIMEOUT, output_until

NOT_RUN = {
    ("how-to/hermes-agent", "gateway setup"): "It needs an account with a chat service.",
}
PUBLIC_PROFILE = block("how-to/isolate-users", "public:")
APPROVAL_RULES = block("how-to/approve-commands", "command_allowlist")


@pytest.fixture(scope="module")
def manual():
    """A fleet with the profiles that the guides write."""
    profiles = yaml.safe_load(PUBLIC_PROFILE)["profiles"] | yaml.safe_load(APPROVAL_RULES)["profiles"]
    need("bwrap")
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(profiles=profiles, pool={})
        fleet.beat()
        yield fleet


def test_the_gateway_runs_a_models_tool_calls_through_the_real_sdk(terminal):
    if not find_spec("openai"):
        missing("The package openai")
    prompt = "Write a script that prints 6 * 7, and run it."
    (terminal.folder / "gateway.py").write_text(block("how-to/write-a-gateway", "import OpenAI"))
    with scripted_model() as model:
        model.scripts[prompt] = [
            [("write_file", {"path": "answer.py", "content": "print(6 * 7)"})],
            [("terminal", {"command": "python3 answer.py"})],
            "The script printed 42.",
        ]
        terminal.env |= {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "unused", "MODEL": "scripted"}
        [printed] = terminal.type(block("how-to/write-a-gateway", "python gateway.py"))
    assert_printed(printed, output_of("how-to/write-a-gateway", "python gateway.py"))
    assert json.loads(model.results(prompt)[-1])["output"] == "42"
    request = model.requests[prompt]
    offered = {it["function"]["name"] for it in request["tools"]}
    assert offered == {"terminal", "process", *BASIC_TOOLSETS["file"]}
    *_, asked, answered = request["messages"]
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"]


def test_streaming_a_calls_output(manual, capsys):
    run_and_stream = python("how-to/write-a-gateway", "def run_and_stream")["run_and_stream"]
    result = run_and_stream(new_session(manual.client()).session, "terminal", '{"command": "seq 2"}')
    assert (result.status, capsys.readouterr().out) == ("ok", "1\n2\n")


def test_repeating_a_call_with_an_idempotency_key(manual, capsys):
    python("how-to/write-a-gateway", "idempotency_key", session=new_session(manual.client()).session)
    assert_printed(capsys.readouterr().out, output_of("how-to/write-a-gateway", "idempotency_key"))


def test_one_user_cannot_read_anothers_file():
    printed = run_script("how-to/isolate-users", "diary.txt")
    assert_printed(printed, output_of("how-to/isolate-users", "diary.txt"))


def test_the_profile_for_untrusted_users(manual, operator, monkeypatch):
    (operator.folder / "profiles.yaml").write_text(PUBLIC_PROFILE)
    monkeypatch.chdir(operator.folder)
    printed = run_script("how-to/isolate-users", "user-1/chat-1")
    assert_printed(printed, output_of("how-to/isolate-users", "user-1/chat-1"))
    session = manual.client().session("program", profile="public")
    program = session.call("execute_code", {"code": "print(web_extract([])['error'])"})
    assert "no tool" in program.value["output"], program

    [report] = operator.type(block("how-to/isolate-users", "hermes-tasks doctor"))
    assert "bubblewrap" in report
    assert "1,024 MiB of memory" in report


def test_approving_at_a_prompt():
    printed = run_script("how-to/approve-commands", "def ask_user", typed="y\n")
    echoed = printed.replace("[y/N] ", "[y/N] y\n")  # as a terminal would show the typed answer
    assert_printed(echoed, output_of("how-to/approve-commands", "def ask_user"))


def test_checking_commands_against_the_rules(terminal):
    (terminal.folder / "approvals.yaml").write_text(APPROVAL_RULES)
    printed = "".join(terminal.type(block("how-to/approve-commands", "hermes-tasks check")))
    assert_printed(printed, output_of("how-to/approve-commands", "hermes-tasks check"))


def test_answering_by_the_requests_id(tmp_path, monkeypatch):
    (tmp_path / "approvals.yaml").write_text(APPROVAL_RULES)
    monkeypatch.chdir(tmp_path)
    printed = run_script("how-to/approve-commands", "client.answer")
    assert_printed(printed, output_of("how-to/approve-commands", "client.answer"))


def test_deploying_by_hand_and_then_replacing_the_worker(terminal):
    for program in ("bwrap", "curl", "openssl", "redis-server"):
        need(program)
    (terminal.folder / "broker_config").symlink_to(ROOT / "broker_config")
    ports = {"6380": str(free_port()), "9464": str(free_port())}

    def on_free_ports(commands):
        return re.sub(r"6380|9464", lambda port: ports[port[0]], commands)

    with closing(Bash(terminal)) as bash:
        try:
            bash.run(on_free_ports(block("how-to/deploy", "redis-server")))
            assert bash.run(on_free_ports(block("how-to/deploy", "hermes-tasks beat"))) == "ok\n"
            printed = bash.run(block("how-to/deploy", "GATEWAY_URL"))
            assert_printed(printed, output_of("how-to/deploy", "GATEWAY_URL"))
            report = bash.run(block("how-to/deploy", "hermes-tasks doctor"))
            warnings = [it for it in report.splitlines() if it.startswith("warning")]
            assert warnings
            assert all("untrusted" in it or "build" in it for it in warnings), report

            with Client(bash.run("printf %s $GATEWAY_URL")) as client:
                tools = new_session(client)
                tools.sh("export KEPT=yes")
                background = tools.start("sleep 300")
                running = tools.session.submit("terminal", {"command": "echo begun; sleep 1"})
                output_until(running, "begun")
                upgrade = block("how-to/upgrade", "git pull").splitlines(keepends=True)
                replace_worker = "".join(it for it in upgrade if not it.startswith("git pull"))
                assert bash.run(on_free_ports(replace_worker)) == "ok\n"
                assert running.result(TIMEOUT).status == "ok"
                assert tools.sh("echo $KEPT") == "yes"
                assert tools.process(action="poll", session_id=background).value["status"] == "running"
                tools.session.close()
            bash.run("kill $(jobs -p); wait")
        finally:
            end_guests(terminal.folder.glob("*/guests/*/*/pid"))
