"""Large arguments take a different path through the gate than small ones, with the same outcomes."""

import hashlib
import json
import re
from contextlib import closing
from pathlib import Path

import pytest

from hermes_tasks.plugin import tool
from support.guarding import ASKS, MARK, audit, install, marks, new_session, requests_of
from support.machine import open_folder
from support.services import Fleet
from support.sessions import outcome_of
from support.waiting import TIMEOUT

MEGA = 1_000_000
WIDE = "\N{GRINNING FACE}"
"""One of these makes Python use four bytes for each character of a string."""
SECRET = "a-secret-of-the-worker"
PROFILES = {
    "default": {
        "approvals": ASKS | {"deny": ["uname*"], "tools": {"asked": "ask"}},
        "terminal": {"env_passthrough": ["SERVICE_API_KEY"]},
    },
    "proposing": {"approvals": {"tools": {"write_file": "propose"}}},
}
# The first size is parsed in the worker and kept as JSON. The second is parsed in a child process.
each_size = pytest.mark.parametrize("size", [5000, 300_000])


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    hooks = install(tmp_path_factory.mktemp("hooks"), "hermes_tasks.hooks", names="support.hooks")
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(profiles=PROFILES, env={"SERVICE_API_KEY": SECRET, **hooks})
        yield fleet


def text_of(size):
    return f'{"a" * 70} "\\\t{WIDE}\n' * (size // 80)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def digest_tool(name, **properties):
    """A gateway tool that returns the digest of its arguments."""
    return tool(name=name, description="A tool.", parameters={"type": "object", "properties": properties})(
        lambda **given: digest(json.dumps(given, sort_keys=True))
    )


@each_size
def test_large_arguments_reach_each_kind_of_tool_unchanged(client, size):
    text = text_of(size)
    tools = new_session(client, gateway_tools=[digest_tool("foreign", count={"type": "integer"})])
    tools.write_file(path="written", content=text)
    tools.tool_call(name="write_file", arguments=json.dumps({"path": "bridged", "content": text}))
    tools.sh(f"cat > command <<'END'\n{text}END")
    tools.run(f"write_file('nested', {text!r})")
    process = tools.start("cat > typed")
    assert tools.process(action="submit", session_id=process, data=text[:-1]).status == "ok"
    tools.process(action="close", session_id=process)
    tools.process(action="wait", session_id=process)
    assert tools.sh("sha256sum written bridged command nested typed").split()[::2] == [digest(text)] * 5
    expected = digest(json.dumps({"count": 1, "text": [text]}))
    assert tools.foreign(text=[text], count="1").value == expected


@each_size
def test_a_tools_own_rules_apply(client, size):
    tools, text = new_session(client), text_of(size)
    tools.write_file(path="a", content=text + "1")
    assert "must not be empty" in tools.terminal(command=" " * size).error.message
    assert "are the same" in tools.patch(path="a", old_string=text, new_string=text).error.message
    assert tools.patch(path="a", old_string=text + "1", new_string=text + "2").status == "ok"
    violations = tools.terminal(command=text, timeout="long", more=1).error.details["violations"]
    assert [re.search(r"'(\w+)'", it)[1] for it in sorted(violations)] == ["timeout", "more"]


@each_size
def test_the_guard_reads_to_the_end(client, size):
    tools, padding = new_session(client), "#" * size + "\n"
    small, large = tools.start("bash"), tools.start(padding + "bash")
    refused = [
        tools.terminal(command=padding + "uname"),
        tools.execute_code(code=padding + "import os; os.system('uname')"),
        tools.process(action="submit", session_id=small, data=padding + "uname"),
        tools.process(action="submit", session_id=large, data="uname"),
    ]
    assert ["deny list" in it.error.message for it in refused] == [True] * 4
    nested = tools.execute_code(code=f"terminal('#' * {size} + '\\nuname')")
    assert [it.decision for it in nested.calls] == ["deny"]


@each_size
def test_a_mask_at_the_end_is_refused(client, size):
    tools = new_session(client)
    mask = tools.sh(f"echo {SECRET}")
    assert SECRET not in mask
    assert "mask of a secret" in tools.terminal(command=f"{'#' * size}\necho {mask}").error.message


@each_size
def test_a_request_and_the_audit_show_large_arguments_masked_and_truncated(guarded, client, size):
    tools = new_session(client)
    command = f": {SECRET}\n{'#' * size}\n{MARK['command']} # {SECRET}"
    call = tools.session.submit("terminal", {"command": command})
    (request,) = requests_of(call)
    assert SECRET not in request.model_dump_json()
    for shown in (request.text, request.arguments["command"]):
        assert (MARK["command"] in shown, "omitted" in shown) == (True, size > 20_000)
    client.answer(request.id, "once")
    assert (outcome_of(call), marks(tools)) == (("ok", None), 1)
    assert audit(guarded, "--call", call.id)[-1]["summary"].startswith(": [redacted-secret:")


def test_a_request_for_very_many_arguments_stays_small_and_says_what_it_leaves_out(client):
    asked, given = [], {f"key{it}": "a" * 1000 for it in range(3000)}
    tools = new_session(
        client, gateway_tools=[digest_tool("asked")], on_approval=lambda it: asked.append(it) or "once"
    )
    assert tools.asked(**given).value == digest(json.dumps(given, sort_keys=True))
    assert "2,000 more arguments" in asked[0].text
    assert len(asked[0].model_dump_json()) < 1.5 * MEGA


@each_size
def test_a_proposal_is_applied_with_its_whole_arguments(client, size):
    tools, text = new_session(client, profile="proposing"), text_of(size)
    result = tools.execute_code(code=f"text = {text!r}; write_file('a', text); write_file('b', text[1:])")
    assert [it.arguments["path"] for it in result.proposals] == ["a", "b"]
    assert [outcome_of(client.apply(it.id)) for it in result.proposals] == [("ok", None)] * 2
    assert tools.sh("sha256sum a b").split()[::2] == [digest(text), digest(text[1:])]


@each_size
def test_a_hook_sees_the_whole_arguments_and_its_grant_covers_no_others(client, size):
    asked, text = [], text_of(size)
    tools = new_session(client, on_approval=lambda it: asked.append(it) or "session")
    assert digest(text) in tools.write_file(path="digest", content=text).error.message
    for content in (text + "1", text + "1", text + "2"):
        assert tools.write_file(path="ask", content=content).status == "ok"
    assert len(asked) == 2


def test_more_values_than_a_hook_is_given_are_refused(client):
    result = new_session(client, gateway_tools=[digest_tool("foreign")]).foreign(rows=[[]] * 100_000)
    assert (result.error.code, result.error.details["started"]) == ("limit_exceeded", False)


def test_a_pattern_that_would_backtrack_for_a_minute_is_stopped_and_holds_up_no_other_call(client):
    words = {"type": "array", "items": {"not": {"pattern": r"^(a|a(?=a)|aa)*\1b$"}}}
    tools, quiet = (new_session(client, gateway_tools=[digest_tool("words", words=words)]) for _ in range(2))
    first, *others = [tools.session.submit("words", {"words": ["a" * 14] * 3400}) for _ in range(4)]
    assert next(others[-1].events(timeout=TIMEOUT)).type == "started"
    assert quiet.words(words=["c"]).status == "ok"
    assert "words.0" in quiet.words(words=["aab"]).error.message
    assert "takes too many steps" in quiet.words(words=["a" * 40]).error.message
    for call in others:
        call.cancel()
    assert outcome_of(others[-1]) == ("cancelled", "cancelled")
    assert first.result(5 * TIMEOUT).error.code == "limit_exceeded"


def test_the_costliest_arguments_at_once_neither_bloat_the_worker_nor_starve_a_quiet_session(fleet):
    worker = fleet.worker(profiles={"default": {"limits": {"argument_megabytes": 1024}}})
    client, text = fleet.client(), "a" * 16 * MEGA + WIDE
    many = f"""from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(50).map(terminal, ['sleep 1 #{WIDE}' + 'a' * 30_000] * 50))"""
    costly = [
        ("read_file", {"path": [[]] * 2 * MEGA}, "invalid_arguments"),
        ("terminal", {"command": "true", "watch_patterns": str([[]] * MEGA)}, "invalid_arguments"),
        ("terminal", {"command": "exit; " + "a|" * 100_000 + "a"}, None),
        ("execute_code", {"code": "assert read_file([[]] * 1_000_000)['error']"}, None),
        ("execute_code", {"code": many}, None),
        *[("terminal", {"command": f"sleep 1; wc -c <<'END'\n{text}\nEND"}, None)] * 3,
    ]
    calls = [new_session(client).session.submit(name, arguments) for name, arguments, _ in costly]
    assert new_session(client).sh("echo quiet") == "quiet"
    errors = [it.result(5 * TIMEOUT).error for it in calls]
    assert [it and it.code for it in errors] == [code for *_, code in costly]
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 200 * MEGA
