"""How toolsets and selections combine into a session's scope."""

import re

import pytest

from hermes_tasks import ConfigError
from hermes_tasks.catalog import manifest
from hermes_tasks.codemode.python import EXECUTE_CODE
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.toolsets.scope import Selection

NAMES = ("terminal", "process", "read_file", "write_file", "patch", "search_files")
TOOLS = [tool for tool in BUILTIN_TOOLS if tool.name in NAMES]
CUSTOM = {
    "reading": {"tools": "search_files, read_file"},
    "ops": {"tools": ["read_file"], "includes": ["terminal", "reading"]},
}


def make_manifest(**profile):
    settings = load_worker_config({"profiles": {"default": profile}}).served["default"]
    return manifest.build_manifest(settings, [*TOOLS, EXECUTE_CODE])


def compute_scope(*selections):
    return make_manifest(custom_toolsets=CUSTOM).scope([Selection(**it) for it in selections], False)


@pytest.mark.parametrize(
    ("toolsets", "tools"),
    [
        (["ops"], "read_file terminal process search_files"),
        (["reading", "memory", "file"], "search_files read_file write_file patch"),
        (["hermes-cli"], "terminal process read_file write_file patch search_files execute_code"),
        (["safe"], ""),
    ],
)
def test_toolsets_compose_in_order_and_without_duplicates(toolsets, tools):
    assert compute_scope({"toolsets": toolsets}).tools == tuple(tools.split())


@pytest.mark.parametrize(
    ("custom", "cause"),
    [
        ({"a": {"includes": "b"}, "b": {"includes": "c"}, "c": {"includes": "a"}}, "cycle: a -> b -> c -> a"),
        ({"a": {"includes": "a"}}, "cycle: a -> a"),
        ({"a": {"includes": "files"}}, "Did you mean 'file'"),
        ({"a": {"tools": "read"}}, "there is no tool 'read'"),
        ({"a": {"tool": "read_file"}}, "Did you mean 'tools'"),
        ({"file": {}}, "built-in toolset"),
    ],
)
def test_what_is_wrong_with_a_custom_toolset_is_named(custom, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        make_manifest(custom_toolsets=custom, toolsets=list(custom))


def test_a_childs_programs_have_only_its_own_tools():
    child = {"toolsets": ["code_execution", "terminal"], "additional_tools": ["read_file"], "depth": 1}
    scope = compute_scope(child, {"toolsets": ["file", "code_execution"], "plan_mode": True})
    assert (scope.tools, scope.helpers, scope.plan_mode) == (
        ("execute_code", "read_file"),
        ("read_file",),
        True,
    )


def test_resuming_keeps_the_first_additional_tools_and_adds_none():
    first = {"toolsets": ["reading", "terminal"], "additional_tools": ["patch"]}
    resumed = {"toolsets": ["reading"], "additional_tools": ["patch", "terminal"], "is_resumed": True}
    assert compute_scope(first, resumed).tools == ("search_files", "read_file", "patch")
