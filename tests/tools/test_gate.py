import json

import pytest

from hermes_tasks import ScopeError
from hermes_tasks.toolsets.names import BASIC_TOOLSETS

pytestmark = pytest.mark.own_environment
ONLY_ON = ["local"]  # the gate does its work before any backend is reached
FILE_TOOLS = BASIC_TOOLSETS["file"]


def names(tools):
    return [definition["function"]["name"] for definition in tools.session.definitions()]


def described(tools):
    return tools.session.definitions()[-1]["function"]["description"]


def nested(levels):
    value = {}
    for _ in range(levels - 1):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "f", "offset": "2", "limit": " 1 "},
        {"path": "f", "offset": 2.0, "limit": None},
        {"path": "f", "offset": "2.0", "limit": "null"},
        '{"path": "f", "offset": 2}',
        json.dumps('{"path": "f", "offset": 2}'),
    ],
)
def test_arguments_are_accepted_as_models_send_them(tools, arguments):
    tools.put("f", "a\nb\n")
    assert tools.session.call("read_file", arguments).value["content"] == "2|b"


def test_booleans_lists_and_choices_may_come_as_text(tools):
    assert tools.sh("echo 1", background="False", workdir=None, watch_patterns=None) == "1"
    started = tools.terminal(command="true", background="true", watch_patterns='["a", "b"]').value
    assert started["watch_patterns"] == ["a", "b"]
    assert tools.process(action="List").status == "ok"


def test_text_that_looks_like_something_else_stays_text(tools):
    for content in ("null", "3", '{"a": 1}'):
        tools.write_file(path="1", content=content)
        assert tools.get("1") == content.encode()


def test_every_violation_is_named_and_nothing_runs(tools):
    result = tools.terminal(command="touch ran", timeout="soon", pty=[], work_dir="x", watch_patterns=[1])
    assert (result.status, result.error.code) == ("error", "invalid_arguments")
    assert len(result.error.details["violations"]) == 4
    for part in ("'timeout' must be a whole number", "'pty'", "Did you mean 'workdir'", "'watch_patterns.0'"):
        assert part in result.value["error"]
    assert json.loads(result.text)["error"] == result.error.message
    assert tools.sh("ls") == ""


def test_violations_of_a_tools_own_rules_are_named_with_the_others(tools):
    for result, names in [
        (tools.terminal(command=" ", timeout=9999, pty=7), ["'pty'", "'command'", "'timeout'"]),
        (tools.patch(path=3), ["'path'", "'old_string'", "'new_string'"]),
    ]:
        assert [violation.split()[0] for violation in result.error.details["violations"]] == names


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ({}, "invalid_arguments", "'command' is required"),
        ({"command": None}, "invalid_arguments", "'command' is required"),
        ({"command": 5}, "invalid_arguments", "must be a string"),
        ({"command": "a\0b"}, "invalid_arguments", "NUL"),
        ({"command": "echo \ud83d"}, "invalid_arguments", "surrogate"),
        ({"command": b"ls"}, "invalid_arguments", "bytes"),
        ({"command": "ls", "timeout": float("nan")}, "invalid_arguments", "not JSON"),
        ({"command": "ls", "timeout": -1}, "invalid_arguments", "at least 0"),
        ({"command": "ls", "timeout": True}, "invalid_arguments", "whole number"),
        ({"command": "ls", "timeout": "x" * 10**6}, "invalid_arguments", "whole number"),
        (["ls"], "invalid_arguments", "object"),
        ('{"command": ', "invalid_arguments", "not JSON"),
        ({"command": "x" * 2**24}, "limit_exceeded", "16 MiB"),
        (nested(64), "invalid_arguments", "no parameter 'a'"),
        (nested(65), "limit_exceeded", "64 levels"),
        ("[" * 100_000, "limit_exceeded", "64 levels"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_arguments_are_a_short_result_and_the_next_call_works(tools, arguments, code, cause):
    result = tools.session.call("terminal", arguments)
    assert (result.status, result.error.code) == ("error", code)
    assert cause in result.value["error"]
    assert len(result.text) < 500
    assert tools.sh("echo next") == "next"


def test_nested_arguments_pass_the_same_checks(tools):
    code = "for bad in (5, '\\ud83d', 'x' * 2**24): print(terminal(bad)['error'])"
    result = tools.execute_code(code=code)
    for line, cause in zip(
        result.value["output"].splitlines(), ("a string", "surrogate", "16 MiB"), strict=True
    ):
        assert cause in line


@pytest.mark.parametrize(
    "name", ["termnal", "", "a b\n\0\ud83d", "x" * 10**6, "session.close", "wake"], ids=len
)
def test_an_unknown_tool_is_a_result(tools, name):
    result = tools.session.call(name, {})
    assert (result.status, result.error.code) == ("error", "unknown_tool")
    assert "terminal" in result.error.message


def test_a_session_has_every_tool_by_default_and_none_with_an_empty_list(open_session):
    assert names(open_session()) == [
        "terminal",
        "process",
        *FILE_TOOLS,
        "web_extract",
        "execute_code",
        "run_code",
    ]
    assert open_session().web_search(query="a").error.code == "tool_unavailable"
    empty = open_session(toolsets=[])
    assert (names(empty), empty.read_file(path="f").error.code) == ([], "unknown_tool")


def test_a_tool_out_of_scope_is_refused_and_never_suggested(open_session):
    tools = open_session(toolsets=["file"], additional_tools=["process"])
    assert names(tools) == [*FILE_TOOLS, "process"]
    assert tools.terminal(command="true").error.code == "unknown_tool"
    assert "terminal" not in tools.termina().error.message


def test_reopening_keeps_or_narrows_a_scope_and_never_widens_it(open_session):
    first = open_session("one", toolsets=["file", "terminal"])
    assert names(open_session("one")) == [*FILE_TOOLS, "terminal", "process"]
    assert names(open_session("one", toolsets=["file", "code_execution"])) == FILE_TOOLS
    assert (
        names(open_session("one", toolsets=["terminal", "file"], additional_tools=["process"])) == FILE_TOOLS
    )
    assert first.terminal(command="true").error.code == "unknown_tool"


def test_a_misspelt_toolset_raises(open_session):
    with pytest.raises(ScopeError, match="Did you mean 'file'"):
        open_session(disabled_toolsets=["files"])


def test_execute_code_grants_the_helpers_and_says_so(open_session):
    tools = open_session(toolsets=["code_execution"])
    assert tools.run("print(terminal('echo in')['output'])") == "in\n"
    assert "grants" in described(tools)
    assert all(
        f"- {name}(" in described(tools)
        for name in ["terminal", "read_file", "write_file", "patch", "search_files"]
    )


@pytest.mark.parametrize(
    "scope",
    [{"disabled_toolsets": ["terminal"]}, {"profile": "tight", "toolsets": ["code_execution", "file"]}],
    ids=["disabled", "scoped"],
)
def test_a_program_cannot_call_what_is_withheld(open_session, scope):
    tools = open_session(**scope)
    result = tools.execute_code(code="print(terminal('touch ran')['error']); write_file('f', '')")
    assert "no tool 'terminal'" in result.value["output"]
    assert [receipt.decision for receipt in result.calls] == ["deny", "allow"]
    assert "- terminal(" not in described(tools)
    assert tools.run("import os; print(os.listdir())") == "['f']\n"


def test_going_around_the_helper_functions_gains_nothing(tools):
    code = """
from hermes_tools import _call
for call in [('execute_code', {'code': '1'}), ('process', {'action': 'list'}),
             ('terminal', {'command': 'true', 'background': True})]:
    _call(*call)
"""
    assert [receipt.decision for receipt in tools.execute_code(code=code).calls] == ["deny"] * 3
