"""The hints about each tool's effects, from which MCP clients decide whether to ask their user first."""

from mcp.types import ToolAnnotations


def _hints(*, writes: bool, is_idempotent: bool, is_open_world: bool) -> ToolAnnotations:
    return ToolAnnotations(
        read_only_hint=not writes,
        destructive_hint=writes,
        idempotent_hint=is_idempotent,
        open_world_hint=is_open_world,
    )


_READS = _hints(writes=False, is_idempotent=True, is_open_world=False)
_READS_THE_WEB = _hints(writes=False, is_idempotent=True, is_open_world=True)
_DOES_ANYTHING = _hints(writes=True, is_idempotent=False, is_open_world=True)
_ANNOTATIONS = {
    **dict.fromkeys(("read_file", "search_files", "tool_search", "tool_describe"), _READS),
    **dict.fromkeys(("web_search", "web_extract"), _READS_THE_WEB),
    "write_file": _hints(writes=True, is_idempotent=True, is_open_world=False),
    "patch": _hints(writes=True, is_idempotent=False, is_open_world=False),
}


def get_annotations(tool: str) -> ToolAnnotations:
    """Return a tool's hints. A tool that is not listed above may do anything.

    That includes `run_code` and `tool_call`. Plan mode counts them as read-only because the gate checks their
    nested calls, but an MCP client never sees those.
    """
    return _ANNOTATIONS.get(tool, _DOES_ANYTHING)
