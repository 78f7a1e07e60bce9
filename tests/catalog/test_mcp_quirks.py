"""The quirks of real MCP servers: in pagination, tool definitions, replies and authentication."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from support.catalog import code_of, names, ok, plain, source
from support.guarding import new_session
from support.machine import open_folder
from support.services import Fleet
from support.waiting import eventually
from support.web import http_server

pytestmark = pytest.mark.xdist_group(__name__)
ROWS = {"type": "array", "items": {"type": "integer"}}
ODD_TOOLS = {
    "null_required": {"inputSchema": {"type": "object", "properties": {}, "required": None}},
    "null_properties": {"inputSchema": {"type": "object", "properties": None}},
    "listed_properties": {"inputSchema": {"type": "object", "properties": []}},
    "null_type": {"inputSchema": {"type": None}, "description": None, "outputSchema": None},
    "nested": {"inputSchema": {"properties": {"a": {"required": None, "enum": None, "default": None}}}},
    "rows": {"outputSchema": ROWS},
    "listed_output": {"outputSchema": []},
    "null_output": {"outputSchema": {"type": "object", "properties": None, "required": None}},
    "broken_output": {"outputSchema": {"type": "object", "properties": {"a": {"type": "text"}}}},
    "odd_extras": {"annotations": [], "icons": "none", "title": 1},
}
# For each server, maps a cursor to that page's tools and the next cursor.
PAGES = {
    "empty": {None: ("a", ""), "": ("b", "2"), "2": ("", "3"), "3": ("c", None)},
    "restarts": {None: ("a", "1"), "1": ("bc", ""), "": ("a", "1")},
    "refuses": {None: ("abc", "")},
    "loops": {None: ("a", "1"), "1": ("b", "2"), "2": ("c", "1")},
    "endless": {None: ("abc", "0"), **{str(it): ("abc", str(it + 1)) for it in range(200)}},
}


def answer(server, method, given):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": server, "version": "1"}}
        return {"result": {"protocolVersion": "2025-11-25", **about}}
    if method == "tools/call":
        return {"result": {"content": [], "structuredContent": [1, 2]}}
    if method != "tools/list":
        return {"error": {"code": -32601, "message": "No such method"}}
    if server not in PAGES:
        return {"result": {"tools": [{"name": name, **it} for name, it in ODD_TOOLS.items()]}}
    if given.get("cursor") not in PAGES[server]:
        return {"error": {"code": -32602, "message": "Invalid cursor"}}
    tools, cursor = PAGES[server][given.get("cursor")]
    return {"result": {"tools": [{"name": it} for it in tools], "nextCursor": cursor}}


@pytest.fixture(scope="module")
def world():
    refusals = {"locked": 401, "old": 401, "forbidden": 403, "failing": 500}

    def respond(request):
        server, message = request.path[1:], request.json or {}
        if server in refusals:
            return refusals[server], {}, b""
        if "id" not in message:
            return 202 if message else 405, {}, b""
        reply = answer(server, message["method"], message.get("params") or {})
        return {"jsonrpc": "2.0", "id": message["id"], **reply}

    with http_server(respond) as web, open_folder() as folder, closing(Fleet(folder)) as fleet:
        servers = {it: {"url": f"{web.url}/{it}"} for it in [*PAGES, *refusals, "odd", "expiring"]}
        servers["old"]["transport"] = "sse"
        fleet.worker(profiles={"default": {"mcp_servers": {**servers, "plain": plain()}}})
        yield SimpleNamespace(client=fleet.client(), refusals=refusals)


def session_with(world, server, *more):
    return new_session(world.client, toolsets=[f"mcp-{server}", *more])


@pytest.mark.parametrize("server", PAGES)
def test_a_list_is_read_to_its_end_and_no_further(world, server):
    tools = session_with(world, server)
    assert sorted(names(tools.tool_search(query=server))) == [f"mcp__{server}__{it}" for it in "abc"]
    eventually(lambda: source(world.client, f"mcp-{server}").get("state") == "up", "the report")
    assert not source(world.client, f"mcp-{server}")["refused"]


@pytest.mark.parametrize("name", ODD_TOOLS)
def test_a_tool_with_a_harmless_flaw_is_kept(world, name):
    tools, name = session_with(world, "odd"), f"mcp__odd__{name}"
    assert ok(tools.tool_call(name=name)) == {"result": "", "structuredContent": [1, 2]}
    for form in ("json", "typescript", "python"):
        ok(tools.tool_describe(name=name, format=form))


def test_the_valid_parts_of_a_flawed_schema_are_kept(world):
    tools = session_with(world, "odd")
    assert ok(tools.tool_describe(name="mcp__odd__nested"))["parameters"]["properties"] == {
        "a": {"default": None}
    }
    assert "number[]" in ok(tools.tool_describe(name="mcp__odd__rows", format="typescript"))["declaration"]


def reply_of(texts, structured, **more):
    return {
        "content": [{"type": "text", "text": it} for it in texts],
        "structuredContent": structured,
        **more,
    }


ROW = {"city": "Zürich", "id": "marker"}


@pytest.mark.parametrize(
    "reply",
    [
        reply_of([json.dumps(ROW)], ROW),
        reply_of([json.dumps(ROW, indent=2, sort_keys=True, ensure_ascii=False) + "\n"], ROW),
        reply_of(["marker"], {"result": "marker"}),
        reply_of(["marker"], {"content": "marker"}),
        reply_of(["marker", "two"], {"result": ["marker", "two"]}),
        reply_of([json.dumps(ROW), "{}"], {"result": [ROW, {}]}),
        reply_of([json.dumps(ROW)], {"result": [ROW]}),
        reply_of([json.dumps([ROW])], {"rows": [ROW]}),
        reply_of([json.dumps([ROW])], [ROW]),
        reply_of([json.dumps(ROW)], ROW, isError=True),
        reply_of([json.dumps([ROW, *["x" * 100] * 2000])], [ROW, *["x" * 100] * 2000]),
        reply_of([], ROW),
    ],
)
def test_a_payload_reaches_the_model_once_and_code_in_both_forms(world, reply):
    result = session_with(world, "plain").tool_call(name="mcp__plain__reply", arguments=reply)
    assert result.text.count("marker") == 1
    assert result.value["structuredContent"] == reply["structuredContent"]


def test_a_payload_reaches_the_model_once_beside_an_image_or_returned_by_a_program(world):
    tools, reply = session_with(world, "plain", "code_mode"), reply_of([json.dumps(ROW)], ROW)
    reply["content"].append({"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"})
    direct = tools.tool_call(name="mcp__plain__reply", arguments=reply)
    returned = tools.run_code(code=f"return await api.plain.reply({json.dumps(reply)})")
    for result in (direct, returned):
        assert (result.status, result.text.count("marker"), "iVBORw0KGgo=" in result.text) == ("ok", 1, True)


@pytest.mark.parametrize(
    "reply",
    [
        reply_of(["Found 1 city."], ROW),
        reply_of([json.dumps({"id": "marker"})], ROW),
        reply_of([json.dumps(ROW), "It may be stale."], ROW),
        reply_of(["3"], {"bars": 3}),
    ],
)
def test_a_text_and_a_structure_that_differ_both_reach_the_model(world, reply):
    result = session_with(world, "plain").tool_call(name="mcp__plain__reply", arguments=reply)
    assert json.loads(result.text) == result.value
    assert result.value["structuredContent"] == reply["structuredContent"]


@pytest.mark.parametrize("server", ["locked", "old", "forbidden", "failing"])
def test_a_server_that_rejects_the_worker_is_reported_as_needing_credentials(world, server):
    tools = session_with(world, server)
    called, searched = tools.tool_call(name=f"mcp__{server}__a"), tools.tool_search(query="a")
    reason = eventually(lambda: source(world.client, f"mcp-{server}").get("reason"), "the reason")
    assert code_of(called) == "tool_unavailable"
    assert f"HTTP {world.refusals[server]}" in reason
    for text in (called.error.message, searched.notices[0], reason):
        assert ("needs credentials" in text) == (server != "failing")
        assert "is down" not in text or server == "failing"


def test_a_token_that_stops_working_is_named_and_the_server_comes_back(world):
    tools = session_with(world, "expiring")
    ok(tools.mcp__expiring__rows())
    world.refusals["expiring"] = 401
    assert "needs credentials" in tools.mcp__expiring__rows().error.message
    eventually(lambda: code_of(tools.mcp__expiring__rows()) == "tool_unavailable", "the connection to end")
    del world.refusals["expiring"]
    eventually(lambda: tools.mcp__expiring__rows().status == "ok", "a new connection")
