"""Arguments and results that are too large for the worker to parse behave like small ones."""

import json
import subprocess
from contextlib import ExitStack, closing

import pytest

from support.catalog import SDK_SERVER, code_of, ok, plain
from support.guarding import new_session
from support.machine import ROOT, open_folder
from support.masks import untagged
from support.services import Fleet

SECRET = "written-in-place"
LINE = 'é "\N{GRINNING FACE}" \\ \u2028\r\n'
ROWS = [{"n": n, "text": LINE, "more": [None, 1.5, True]} for n in range(5000)]
TRANSPORTS = ("stdio", "http", "json", "sse")
pytestmark = pytest.mark.xdist_group(__name__)


def same_in_gateway(json: list | dict | str):
    """Returns its argument."""
    return json


@pytest.fixture(scope="module")
def tools():
    with ExitStack() as stack:
        servers = {"stdio": {"command": SDK_SERVER[0], "args": SDK_SERVER[1:]}}
        started = {it: subprocess.Popen([*SDK_SERVER, it], stdout=subprocess.PIPE) for it in TRANSPORTS[1:]}
        for process in started.values():
            stack.callback(stack.enter_context(process).kill)
        for name, process in started.items():
            url = f"http://127.0.0.1:{int(process.stdout.readline())}"
            servers[name] = (
                {"url": f"{url}/sse", "transport": "sse"} if name == "sse" else {"url": f"{url}/mcp"}
            )
        profile = {
            "mcp_servers": {name: {**it, "tools": {"resources": True}} for name, it in servers.items()}
            | {"plain": plain(env={"API_TOKEN": SECRET})},
            "plugins": [str(ROOT / "tests/support/toolbox.py")],
            "approvals": {"tools": {"*": "allow"}},
        }
        fleet = stack.enter_context(closing(Fleet(stack.enter_context(open_folder()))))
        fleet.worker(profiles={"default": profile})
        yield new_session(stack.enter_context(fleet.client()), gateway_tools=[same_in_gateway])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_mcp_transport_carries_large_messages_whole(tools, transport):
    code = f"""text = {LINE!r} * 10_000
value = tool_call('mcp__{transport}__repeat', {{'text': text, 'times': 2}})
print(value == {{'result': text * 2, 'structuredContent': {{'result': text * 2}}}})
note = tool_call('mcp__{transport}__read_resource', {{'uri': 'notes://long'}})['structuredContent']
print(note['contents'][0]['text'] == 'A line é.\\n' * 50_000)"""
    assert tools.run(code) == "True\nTrue\n"


@pytest.mark.parametrize("tool", ["same", "same_in_gateway"])
def test_a_value_comes_back_unchanged_but_for_masks_and_cuts(tools, tool):
    assert ok(tools.tool_call(name=tool, arguments={"json": ROWS})) == ROWS
    result = tools.tool_call(name=tool, arguments={"json": LINE * 50_000 + SECRET})
    assert untagged(ok(result)).endswith(f"{LINE}[redacted-secret:API_TOKEN]")
    assert (len(result.value) < 113_000, len(result.notices)) == (True, 2)


def test_a_program_gets_the_notices_and_the_failures_of_large_results(tools):
    code = f"""const rows = Array(9e4).fill('{SECRET[:5]}' + '{SECRET[5:]}')
const {{ structuredContent, notices }} = await api.plain.reply({{structuredContent: rows}})
const reply = {{content: [{{type: 'text', text: 'no'}}], structuredContent: rows, isError: true}}
const failed = await api.plain.reply(reply).catch((it) => it.details)
return [structuredContent.length, structuredContent[0].slice(0, 9), notices.length, failed.message,
  failed.value.structuredContent.length]"""
    assert ok(tools.run_code(code=code))["result"] == [90_000, "[redacted", 1, "no", 90_000]


def test_an_invalid_large_reply_fails_only_its_call(tools):
    assert code_of(tools.mcp__plain__reply(content=[1] * 100_000)) == "tool_failed"
    assert code_of(tools.mcp__plain__reply(content=[{"type": "text"}] * 10_000)) == "tool_failed"
    assert ok(tools.mcp__plain__echo(text="hi")) == {"result": "hi"}


def test_a_large_return_value_keeps_its_logs_and_its_text(tools):
    result = tools.run_code(code="console.log('hi'); return [...Array(1e5).keys()]")
    assert ok(result) == json.loads(result.text) == {"result": list(range(100_000)), "calls": 0, "logs": "hi"}
