"""What each served tool can do. MCP clients use these hints to decide which calls to ask their user about."""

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
    """Plan mode counts `run_code` and `tool_call` as read-only, but a client never sees what they call."""
    return _ANNOTATIONS.get(tool, _DOES_ANYTHING)
