"""Builds the tool definitions that a gateway sends to a model.

The definitions do not depend on which sources are up or on the tools that they list. A prompt that contains
them therefore stays the same, and stays in the provider's cache.
"""

from typing import Any, Literal, get_args

from hermes_tasks.toolsets.scope import ManifestEntry, Scope, ToolManifest

Format = Literal["openai", "openai-responses", "anthropic", "mcp"]
MAX_NAMESPACE_CHARS = 600


def build_definitions(manifest: ToolManifest, scope: Scope, format: Format) -> list[dict[str, Any]]:
    """Return the definitions of the tools in `scope`, in the format of one model API."""
    if format not in get_args(Format):
        raise ValueError(f"The format is one of {', '.join(get_args(Format))}, and not {format!r}.")
    by_name = {tool.name: tool for tool in manifest.tools}
    schema_key = {"anthropic": "input_schema", "mcp": "inputSchema"}.get(format, "parameters")
    plain = [
        {"name": it.name, "description": describe_tool(it, manifest, scope), schema_key: it.parameters}
        for it in map(by_name.__getitem__, scope.tools)
        if it.is_read_only or not scope.plan_mode
    ]
    if format == "openai-responses":
        # That API is strict unless told otherwise, and strict mode allows no optional parameter.
        return [{"type": "function", **it, "strict": False} for it in plain]
    if format == "openai":
        return [{"type": "function", "function": it} for it in plain]
    return plain


def describe_tool(tool: ManifestEntry, manifest: ToolManifest, scope: Scope) -> str:
    """Return a tool's description, with the helpers or namespaces that this scope gives it."""
    if tool.name == "execute_code":
        return f"{tool.description}\n\n{_describe_helpers(manifest, scope)}"
    if tool.name == "tool_search" and scope.sources:
        names = ", ".join(it.namespace for it in scope.sources)
        if len(names) > MAX_NAMESPACE_CHARS:
            names = f"{names[:MAX_NAMESPACE_CHARS].rpartition(', ')[0]} and more"
        return f"{tool.description} The namespaces: {names}."
    return tool.description


def _describe_helpers(manifest: ToolManifest, scope: Scope) -> str:
    helpers = [f"- {it.helper}" for it in manifest.tools if it.name in scope.helpers]
    heading = (
        "Having this tool grants these tools inside programs, as functions that need no import. "
        "Each returns a dict, with a non-empty `error` on failure, and may be called from threads:"
    )
    return "\n".join([heading, *helpers]) if helpers else "Programs in this session can call no tools."
