"""What of its session's scope a call can reach, which depends on who makes it and how."""

from typing import NamedTuple

from hermes_tasks.toolsets.names import DEFERRED_ACCESS_TOOLS, PROGRAM_TOOLS
from hermes_tasks.toolsets.scope import MadeBy, Scope

_NOT_PLAIN = {*PROGRAM_TOOLS, *DEFERRED_ACCESS_TOOLS}


class Reach(NamedTuple):
    built_in: tuple[str, ...]
    has_deferred: bool


def reach(scope: Scope, made_by: MadeBy, *, is_bridged: bool) -> Reach:
    """`is_bridged` is for the target of `tool_call` or `tool_describe`."""
    plain = tuple(it for it in scope.tools if it not in _NOT_PLAIN)
    if made_by == "plugin":
        return Reach(plain, False)
    if made_by == "python":
        return (
            Reach(tuple(it for it in plain if it in scope.helpers), True)
            if is_bridged
            else Reach(scope.helpers, False)
        )
    if is_bridged:
        return Reach(plain, True)
    # With nothing deferred the bridge is not advertised, but `tool_describe` still has its use.
    bridge = DEFERRED_ACCESS_TOOLS if scope.tools else ()
    return Reach((*(scope.tools if made_by == "gateway" else plain), *bridge), True)
