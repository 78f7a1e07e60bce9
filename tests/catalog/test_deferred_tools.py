"""Finding, describing and calling deferred tools, within a session's scope."""

import base64
import json
import random
import re

import pytest

from hermes_tasks import ScopeError
from support.catalog import code_of, names, ok, plain, source
from support.guarding import audit, new_session
from support.sessions import Tools
from support.waiting import eventually

SERVERS = {"plain": plain(), "my-srv": plain(tools={"include": ["echo"], "exclude": ["echo"]})}
PROFILES = {
    "default": {"mcp_servers": SERVERS},
    "bare": {},
    "large": {"mcp_servers": {"plain": plain(5000)}},
    "strict": {
        "mcp_servers": {"plain": plain()},
        "approvals": {"tools": {"mcp__plain__echo": "ask", "mcp__plain__who": "deny", "*tree": "propose"}},
    },
}
pytestmark = pytest.mark.xdist_group(__name__)
ACCESS_TOOLS = ["tool_search", "tool_describe", "tool_call"]
PICTURE = base64.b64encode(random.Random(1).randbytes(300_000)).decode() + "/AKIAABCDEFGHIJKLMNOPQR/"


@pytest.fixture
def tools(client):
    return new_session(client)


def advertised(session):
    return {it["function"]["name"]: it["function"]["description"] for it in session.definitions()}


def test_search_gives_matches_namespaces_or_nothing(tools):
    assert ok(tools.tool_search(query="mcp__my_srv__echo", limit=1)) == {
        "query": "mcp__my_srv__echo",
        "total_available": 11,
        "matches": [
            {
                "name": "mcp__my_srv__echo",
                "source": "mcp",
                "source_name": "my-srv",
                "description": "Repeats a text.",
            }
        ],
    }
    assert sorted(names(tools.tool_search(query="repeating"))) == ["mcp__my_srv__echo", "mcp__plain__echo"]
    assert names(tools.tool_search(query="天气")) == ["mcp__plain__get_item"]
    assert names(tools.tool_search(query="read_file"))[0] == "read_file"
    assert names(tools.tool_search(query="zebra")) == []
    listed = ok(tools.tool_search())["namespaces"]
    assert sorted((it["name"], it["tools"]) for it in listed) == [("my_srv", 1), ("plain", 10)]


def test_an_invalid_tool_is_refused_and_the_sources_other_tools_work(tools, client):
    assert ok(tools.tool_describe(name="mcp__plain__get_item"))["description"] == "查询天气预报"
    assert code_of(tools.tool_call(name="mcp__plain__broken")) == "unknown_tool"
    refused = eventually(lambda: source(client, "mcp-plain").get("refused"), "the refusals")
    assert sorted(refused) == ["broken", "get_item", "malformed", "remote"]
    assert "does not compile" in refused["broken"]
    assert "earlier tool" in refused["get_item"]


def test_a_tool_is_described_in_three_forms(tools):
    name = "mcp__plain__echo"
    assert ok(tools.tool_describe(name=name))["parameters"]["required"] == ["text"]
    assert "text: string" in ok(tools.tool_describe(name=name, format="typescript"))["declaration"]
    assert f"def {name}(*, text: str)" in ok(tools.tool_describe(name=name, format="python"))["declaration"]
    assert "command: string" in ok(tools.tool_describe(name="terminal", format="typescript"))["declaration"]


@pytest.mark.parametrize("wrong", ["mcp__plain__ecko", "echo", "plain.echo"])
def test_an_unknown_name_suggests_similar_names(tools, wrong):
    for result in (tools.tool_describe(name=wrong), tools.tool_call(name=wrong)):
        assert code_of(result) == "unknown_tool"
        assert re.search("Did you mean .*__echo'", result.error.message)


def test_arguments_are_checked_against_a_recursive_schema_and_otherwise_untouched(tools):
    def call(arguments):
        return tools.tool_call(name="mcp__plain__tree", arguments=arguments)

    assert json.loads(ok(call({"kids": [{"kids": [{}]}]}))["result"]) == {"kids": [{"kids": [{}]}]}
    assert json.loads(ok(call('{"size": "3"}'))["result"]) == {"size": 3}
    wrong = call({"kids": [{"kids": [{"size": "big"}]}]})
    assert code_of(wrong) == "invalid_arguments"
    assert "'kids.0.kids.0.size' must be a whole number" in wrong.error.message
    assert "tool_describe" in wrong.error.message
    odd = {"none": None, "big": 10**30, "deep": {"none": None, "text": "null"}}
    assert json.loads(ok(tools.tool_call(name="mcp__plain__get_item", arguments=odd))["result"]) == odd


def text(words):
    return {"type": "text", "text": words}


IMAGE = {"type": "image", "data": PICTURE, "mimeType": "image/png"}


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ({"content": [text("plain")]}, {"result": "plain"}),
        ({"content": [text(" one\r\n\n\ttwo\n")]}, {"result": " one\r\n\n\ttwo\n"}),
        ({"content": [text('{"error": 1}')]}, {"result": '{"error": 1}'}),
        (
            {"content": [], "structuredContent": {"a": [None]}},
            {"result": "", "structuredContent": {"a": [None]}},
        ),
        ({"content": [text("see"), IMAGE]}, {"result": "see", "content": [text("see"), IMAGE]}),
        ({"content": [text("no\nway")], "isError": True}, {"error": "no\nway"}),
    ],
    ids=["plain", "lines", "json", "structured", "image", "error"],
)
def test_results_come_back_unchanged(tools, reply, value):
    result = tools.tool_call(name="mcp__plain__reply", arguments=reply)
    assert (result.status, result.value) == ("error" if "error" in value else "ok", value)
    assert tools.run(f"print(tool_call('mcp__plain__reply', {reply!r}) == {value!r})") == "True\n"


def test_a_long_result_is_whole_in_a_program_and_cut_for_a_model(tools):
    assert (
        tools.run("print(len(tool_call('mcp__plain__echo', {'text': 'x' * 10**6})['result']))") == "1000000\n"
    )
    result = tools.mcp__plain__echo(text="x" * 10**6)
    assert len(result.text) < 120_000
    assert result.notices


@pytest.mark.parametrize("target", [*ACCESS_TOOLS, "execute_code"])
def test_tool_call_cannot_call_an_access_tool_or_start_a_program(tools, target):
    assert code_of(tools.tool_call(name=target, arguments={"code": "1", "name": "x"})) == "unknown_tool"
    result = tools.execute_code(code=f"tool_call({target!r}, {{'code': '1'}})")
    assert [(it.tool, it.status) for it in result.calls] == [(target, "error")]


def test_the_target_of_tool_call_passes_through_the_whole_gate(client, served):
    asked = []
    tools = new_session(client, profile="strict", on_approval=lambda request: asked.append(request) or "once")
    result = tools.execute_code(
        code="tool_call('mcp__plain__echo', {'text': 'hi'})\n"
        "tool_call('mcp__plain__who'), tool_call('mcp__plain__tree')"
    )
    assert [(it.tool[12:], it.decision, it.status) for it in result.calls] == [
        ("echo", "approve", "ok"),
        ("who", "deny", "denied"),
        ("tree", "propose", "proposed"),
    ]
    assert [(it.tool, it.arguments) for it in asked] == [("mcp__plain__echo", {"text": "hi"})]
    assert ok(client.apply(result.proposals[0].id).result()) == {"result": "{}"}
    assert tools.tool_call(name="mcp__plain__who").status == "denied"
    assert audit(served, "--session", tools.session.id)[-1]["tool"] == "mcp__plain__who"


def test_plan_mode_ignores_a_tools_own_read_only_hint(client):
    tools = new_session(client, plan_mode=True)
    assert names(tools.tool_search(query="tree")) == ["mcp__plain__tree"]
    assert code_of(tools.tool_call(name="mcp__plain__tree")) == "blocked"
    assert not {"terminal", "write_file"} & advertised(tools.session).keys()


@pytest.mark.parametrize(
    "scope",
    [
        {"toolsets": ["code_execution", "mcp-my-srv"]},
        {"disabled_toolsets": ["mcp-plain"]},
        {"toolsets": ["code_execution"], "additional_tools": ["mcp__my_srv__echo"]},
    ],
)
def test_the_access_tools_see_only_the_sessions_scope(client, tools, scope):
    for narrow in (new_session(client, **scope), Tools(tools.session.delegate("child", **scope))):
        assert names(narrow.tool_search(query="echo")) == ["mcp__my_srv__echo"]
        assert ok(narrow.tool_search())["total_available"] == 1
        for result in (narrow.tool_describe(name="mcp__plain__echo"), narrow.mcp__plain__echo(text="hi")):
            assert code_of(result) == "unknown_tool"
        assert "plain" not in narrow.tool_describe(name="who").error.message
        assert "no tool" in narrow.run("print(tool_call('mcp__plain__who')['error'])")
        wider = Tools(
            narrow.session.delegate("wider", toolsets=["all"], additional_tools=["mcp__plain__who"])
        )
        assert code_of(wider.mcp__plain__who()) == "unknown_tool"
    with pytest.raises(ScopeError, match="mcp-plain"):
        new_session(client, toolsets=["mcp-plane"])


@pytest.mark.parametrize("options", [{}, {"profile": "bare"}, {"toolsets": ["code_execution"]}])
def test_execute_code_advertises_exactly_what_it_can_call(client, options):
    tools = new_session(client, **options)
    told = advertised(tools.session)
    code = """import hermes_tools as it
for name in sorted(set(it.__all__) - {'json_parse', 'retry', 'shell_quote'}):
    error = it._call(name, {'no_such': 1})['error']
    if error.startswith('Invalid arguments'): print(name)"""
    assert tools.run(code).split() == sorted(re.findall(r"^- (\w+)\(", told["execute_code"], re.M))
    assert [it for it in told if it in ACCESS_TOOLS] == ([] if options else ACCESS_TOOLS)


def test_definitions_stay_small_and_stable_with_thousands_of_tools(client):
    tools = new_session(client, profile="large")
    before = json.dumps(tools.session.definitions())
    assert names(tools.tool_search(query="chore 4321"))[0] == "mcp__plain__made_up_4321"
    ok(tools.mcp__plain__add(name="later"))
    eventually(lambda: ok(tools.tool_search())["total_available"] == 5011, "the new tool")
    assert json.dumps(new_session(client, profile="large").session.definitions()) == before
    assert len(before) < 3 * 4000  # a token of such text has over three characters


def test_definitions_come_in_three_forms(tools):
    openai = [it["function"] for it in tools.session.definitions()]
    for form, key in (("anthropic", "input_schema"), ("mcp", "inputSchema")):
        assert tools.session.definitions(form) == [
            {"name": it["name"], "description": it["description"], key: it["parameters"]} for it in openai
        ]
    with pytest.raises(ValueError, match="anthropic"):
        tools.session.definitions("claude")
