"""Narrows a session's scope to the tools that one caller may use."""

from typing import NamedTuple

from hermes_tasks.toolsets.names import DEFERRED_ACCESS_TOOLS, PROGRAM_TOOLS
from hermes_tasks.toolsets.scope import MadeBy, Scope

_CALL_OTHER_TOOLS = {*PROGRAM_TOOLS, *DEFERRED_ACCESS_TOOLS}


class AllowedTools(NamedTuple):
    """The built-in tools that a call may name, and whether it may name the session's deferred tools."""

    built_in: tuple[str, ...]
    has_deferred: bool


def get_allowed_tools(scope: Scope, made_by: MadeBy, *, via_tool_call: bool) -> AllowedTools:
    """Return the tools that the gateway, a program or a plugin may call.

    `via_tool_call` is true for the target of `tool_call` or `tool_describe`.
    """
    plain = tuple(it for it in scope.tools if it not in _CALL_OTHER_TOOLS)
    if made_by == "plugin":
        return AllowedTools(plain, False)
    if made_by == "python":
        if via_tool_call:
            return AllowedTools(tuple(it for it in plain if it in scope.helpers), True)
        return AllowedTools(scope.helpers, False)
    if via_tool_call:
        return AllowedTools(plain, True)
    # Allow these even when they are not advertised, because `tool_describe` also covers built-in tools.
    access_tools = DEFERRED_ACCESS_TOOLS if scope.tools else ()
    return AllowedTools((*(scope.tools if made_by == "gateway" else plain), *access_tools), True)
