"""What of its session's scope a call can reach, which depends on who makes it and how."""

from typing import NamedTuple

from hermes_tasks.toolsets.names import DEFERRED_ACCESS_TOOLS, PROGRAM_TOOLS
from hermes_tasks.toolsets.scope import MadeBy, Scope

_CALL_OTHER_TOOLS = {*PROGRAM_TOOLS, *DEFERRED_ACCESS_TOOLS}


class AllowedTools(NamedTuple):
    built_in: tuple[str, ...]
    has_deferred: bool


def get_allowed_tools(scope: Scope, made_by: MadeBy, *, via_tool_call: bool) -> AllowedTools:
    """`via_tool_call` is for the target of `tool_call` or `tool_describe`."""
    plain = tuple(it for it in scope.tools if it not in _CALL_OTHER_TOOLS)
    if made_by == "plugin":
        return AllowedTools(plain, False)
    if made_by == "python":
        return (
            AllowedTools(tuple(it for it in plain if it in scope.helpers), True)
            if via_tool_call
            else AllowedTools(scope.helpers, False)
        )
    if via_tool_call:
        return AllowedTools(plain, True)
    # With nothing deferred the bridge is not advertised, but `tool_describe` still has its use.
    access_tools = DEFERRED_ACCESS_TOOLS if scope.tools else ()
    return AllowedTools((*(scope.tools if made_by == "gateway" else plain), *access_tools), True)
