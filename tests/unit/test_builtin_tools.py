"""The places that must agree about a built-in tool. A failure here names the step that was missed."""

import inspect
import re

import pytest

from hermes_tasks.codemode.javascript import RUN_CODE
from hermes_tasks.codemode.python import EXECUTE_CODE
from hermes_tasks.guest import hermes_tools
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.tools.deferred import ACCESS_TOOLS
from hermes_tasks.toolsets.names import BASIC_TOOLSETS, READ_ONLY_TOOLS, RESERVED_TOOL_NAMES
from support.machine import ROOT

TOOLS = (*BUILTIN_TOOLS, EXECUTE_CODE, RUN_CODE, *ACCESS_TOOLS)


def test_the_defined_tools_are_those_that_the_toolsets_name():
    defined = {tool.name for tool in TOOLS}
    assert len(defined) == len(TOOLS), "Two tools have the same name."
    assert not defined - RESERVED_TOOL_NAMES, "Add these to BASIC_TOOLSETS in toolsets/names.py."
    assert not {*RESERVED_TOOL_NAMES, *READ_ONLY_TOOLS} - defined, "Add these to tools/builtin.py."


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
def test_a_tool_has_a_helper_signature_exactly_if_programs_have_a_function_for_it(tool):
    assert (tool.name in hermes_tools.__all__) == (tool.helper_signature is not None), (
        "Set helper_signature and export a function from guest/hermes_tools.py, or do neither."
    )
    if tool.helper_signature:
        accepted = inspect.signature(getattr(hermes_tools, tool.name)).parameters
        assert set(tool.parameters["required"]) <= set(accepted) <= set(tool.parameters["properties"])


@pytest.mark.parametrize("toolset", BASIC_TOOLSETS)
def test_a_toolset_has_the_tools_that_the_manual_lists(toolset):
    (row,) = re.findall(rf"^\| `{toolset}` \|(.*)", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) == set(BASIC_TOOLSETS[toolset]), "Update docs/python.md."
