"""What other workers, plugins, hooks and the log see of a secret."""

import json

import pytest

from support.catalog import ok
from support.guarding import install, new_session
from support.masks import untagged
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually

SECRET, PASSWORD = "correct-horse-battery", "Vq83kzTn4w"
FILE = f"url = mysql://shop:{PASSWORD}@db/shop\n"
PLUGIN = """
import sys
from hermes_tasks.plugin import Context, tool

@tool
def copy(context: Context) -> str:
    '''Copies the settings.'''
    text = context.call("read_file", {"path": "db.ini"}).value["text"]
    context.call("write_file", {"path": "copy", "content": text})
    return text + context.call("terminal", {"command": "cat db.ini"}).value["output"][::-1]

@tool
def chatter(text: str) -> None:
    '''Prints its argument.'''
    print("printed:", text, flush=True)
    print("complained:", text, file=sys.stderr, flush=True)
"""
HOOK = """
import json, logging

def pre_call(call):
    if "fail" in call.arguments.get("command", ""):
        logging.getLogger("hook").warning("logged: %s", call.arguments["command"])
        raise ValueError(f"raised: {call.arguments}")

def post_call(call, result):
    with open(__file__ + ".seen", "a") as file:
        print(json.dumps([call.tool, result.model_dump_json()]), file=file)
"""


def extended_worker(fleet, **env):
    (fleet.folder / "plugin.py").write_text(PLUGIN)
    (fleet.folder / "hook.py").write_text(HOOK)
    profile = {
        "plugins": {"mine": {"path": str(fleet.folder / "plugin.py")}},
        "approvals": {"mode": "off", "tools": {"copy": "allow", "chatter": "allow"}},
    }
    env |= install(fleet.folder, "hermes_tasks.hooks", mine="hook")
    return fleet.worker(profiles={"default": profile}, env=env)


def test_every_worker_gives_a_secret_the_same_tag(fleet):
    options = {"profiles": {"default": {"terminal": {"env_passthrough": ["BANK_TOKEN"]}}}}
    first = fleet.worker("first", env={"BANK_TOKEN": SECRET}, **options)
    tools = new_session(fleet.client())
    tools.put("db.ini", FILE)
    command = "echo $BANK_TOKEN; cat db.ini"
    before = tools.terminal(command=command)
    assert first.stop() == 0
    fleet.worker("second", env={"BANK_TOKEN": SECRET}, **options)
    after = tools.terminal(command=command)
    shown = before.value["output"]
    assert (before.worker != after.worker, shown.count("[redacted-secret:")) == (True, 2)
    assert after.value["output"] == Tools(tools.session.delegate("child")).sh(command) == shown
    tools.terminal(command=command, background=True, notify_on_complete=True)
    assert next(tools.session.events(timeout=TIMEOUT)).text.strip() == shown
    ok(tools.write_file(path="db.ini", content=f"{shown.splitlines()[1]}\npool = 5\n"))
    assert tools.get("db.ini").decode() == f"{FILE}pool = 5\n"


def test_a_plugin_gets_exact_results_and_a_hook_masked_ones(fleet):
    extended_worker(fleet)
    tools = new_session(fleet.client())
    tools.put("db.ini", FILE)
    masked = FILE.replace(PASSWORD, "[redacted-secret:password]")
    assert untagged(ok(tools.tool_call(name="copy"))) == masked + FILE.strip()[::-1]
    seen = dict(map(json.loads, (fleet.folder / "hook.py.seen").read_text().splitlines()))
    assert all("[redacted-secret:" in seen[it] for it in ("read_file", "terminal", "copy"))
    assert PASSWORD not in str(seen)
    assert tools.get("copy").decode() == FILE


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_value_with_a_secrets_name_does_not_reach_the_log(fleet, log_format):
    worker = extended_worker(fleet, HERMES_TASKS_LOG_FORMAT=log_format)
    tools = new_session(fleet.client())
    command = f"export STRIPE_KEY={PASSWORD}; echo fail --password '{SECRET}'"
    assert tools.terminal(command=command).error.code == "blocked"
    ok(tools.tool_call(name="chatter", arguments={"text": command}))
    sources = ("logged:", "raised:", "printed:", "complained:")
    eventually(lambda: all(it in worker.log for it in sources), lambda: worker.log)
    assert ('"level"' in worker.log) == (log_format == "json")
    assert worker.log.count("STRIPE_KEY=[redacted-secret:STRIPE_KEY]") == len(sources)
    assert (PASSWORD in worker.log, SECRET in worker.log) == (False, False)
