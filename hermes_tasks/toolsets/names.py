"""The names of the built-in tools and toolsets, and the rules for composing custom toolsets from them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from hermes_tasks.common.text import suggest
from hermes_tasks.model.listing import GATEWAY, Origin

BASIC_TOOLSETS = {
    "terminal": ["terminal", "process"],
    "file": [
        "read_file",
        "write_file",
        "patch",
        "search_files",
    ],
    "web": ["web_search", "web_extract"],
    "code_execution": ["execute_code"],
    "code_mode": ["run_code"],
}
BUILT_IN_TOOLS = [tool for tools in BASIC_TOOLSETS.values() for tool in tools]
ENVIRONMENT_TOOLS = frozenset((*BASIC_TOOLSETS["terminal"], *BASIC_TOOLSETS["file"]))
"""The tools that act only through requests to the session's guest."""
PROGRAM_TOOLS = ("execute_code", "run_code")
DEFERRED_ACCESS_TOOLS = ("tool_search", "tool_describe", "tool_call")
"""The three tools through which a model finds and calls deferred tools."""
# `tool_call` and `run_code` act only through other calls, each of which passes the gate itself.
READ_ONLY_TOOLS = (
    "read_file",
    "search_files",
    "web_search",
    "web_extract",
    *DEFERRED_ACCESS_TOOLS,
    "run_code",
)
RESERVED_TOOL_NAMES = frozenset((*BUILT_IN_TOOLS, *DEFERRED_ACCESS_TOOLS))
"""The names that no MCP server, plugin or gateway may give to a tool."""
_PLATFORMS = (
    "acp api-server bluebubbles cli cron dingtalk discord email feishu gateway homeassistant matrix "
    "mattermost qqbot signal slack sms telegram wecom wecom-callback weixin whatsapp yuanbao"
)
# Hermes Agent runs these toolsets itself. They are accepted as empty, so it can pass its list on unchanged.
_GATEWAY_ONLY = (
    "clarify computer_use context_engine cronjob delegation discord discord_admin feishu_doc feishu_drive "
    "homeassistant image_gen kanban memory project session_search skills spotify todo tts video video_gen "
    "vision x_search yuanbao"
)


def source_wildcard(origin: Origin) -> str:
    """Return the entry that stands, in a list of tool names, for all the tools that a source has."""
    return f"{origin.toolset}:*"


def is_source_toolset(toolset: str) -> bool:
    """Return whether the name is that of an MCP server's or a plugin's toolset."""
    return toolset.startswith(("mcp-", "plugin-"))


TOOLSETS = {
    **BASIC_TOOLSETS,
    GATEWAY.toolset: [source_wildcard(GATEWAY)],
    **{name: ["web_search"] for name in ("search", "browser")},
    **dict.fromkeys(("safe", "hermes-webhook"), BASIC_TOOLSETS["web"]),
    "debugging": [tool for name in ("terminal", "web", "file") for tool in BASIC_TOOLSETS[name]],
    **dict.fromkeys(["all", "*", "coding", *(f"hermes-{it}" for it in _PLATFORMS.split())], BUILT_IN_TOOLS),
    **{name: [] for name in _GATEWAY_ONLY.split()},
}
"""The tools of each toolset that needs no configuration, including Hermes Agent's names for them."""


class CustomToolsetLike(Protocol):
    """An entry of a profile's `custom_toolsets`, which this package cannot import from `config`."""

    @property
    def tools(self) -> list[str]: ...

    @property
    def includes(self) -> list[str]: ...


def expand_toolsets(names: Iterable[str], toolsets: Mapping[str, list[str]]) -> list[str]:
    """Return the tools of the named toolsets, in order and without duplicates."""
    return list(dict.fromkeys(tool for name in names for tool in toolsets.get(name, [])))


def build_toolsets(
    custom: Mapping[str, CustomToolsetLike], sources: Iterable[Origin] = ()
) -> dict[str, list[str]]:
    """Return the tools of every toolset that a profile has: built-in, of its sources, and custom.

    Raise `ValueError` if a custom toolset has a name that is taken, includes an unknown one, or is in a
    cycle.
    """
    for name, toolset in custom.items():
        if name in TOOLSETS or is_source_toolset(name):
            raise ValueError(f"{name!r} is the name of a built-in toolset")
        for other in toolset.includes:
            if other not in TOOLSETS and other not in custom and not is_source_toolset(other):
                advice = suggest(other, [*TOOLSETS, *custom])
                raise ValueError(f"{name!r} includes {other!r}, which is no toolset. {advice}")
    toolsets = dict(TOOLSETS)
    for origin in sources:
        # Toolset names in a configuration file are converted to lower case.
        toolsets[origin.toolset] = toolsets[origin.toolset.lower()] = [source_wildcard(origin)]
    everything = expand_toolsets(
        [*BASIC_TOOLSETS, *filter(is_source_toolset, toolsets), GATEWAY.toolset], toolsets
    )
    toolsets |= dict.fromkeys(("all", "*"), everything)
    try:
        for name in TopologicalSorter({name: it.includes for name, it in custom.items()}).static_order():
            if name in custom:
                included = expand_toolsets(custom[name].includes, toolsets)
                toolsets[name] = list(dict.fromkeys([*custom[name].tools, *included]))
    except CycleError as error:
        raise ValueError(f"they include each other in a cycle: {' -> '.join(error.args[1][::-1])}") from None
    return toolsets


def is_read_only(tool: str, marked: Iterable[str]) -> bool:
    """Return whether plan mode allows the tool.

    `marked` are the globs in `approvals.read_only`. A tool's own claim to be read-only is not trusted.
    """
    return tool in READ_ONLY_TOOLS or any(fnmatchcase(tool, it) for it in marked)
