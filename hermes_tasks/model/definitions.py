"""A session's tools as a model is told of them.

Nothing in them depends on which sources are up or what they list, so a prompt that holds them stays cached.
"""

from typing import Any, Literal, get_args

from hermes_tasks.model.scope import ManifestEntry, Scope, ToolManifest

Format = Literal["openai", "openai-responses", "anthropic", "mcp"]
MOST_NAMESPACE_CHARS = 600


def definitions(offer: ToolManifest, scope: Scope, form: Format) -> list[dict[str, Any]]:
    if form not in get_args(Format):
        raise ValueError(f"The format is one of {', '.join(get_args(Format))}, and not {form!r}.")
    by_name = {tool.name: tool for tool in offer.tools}
    schema_key = {"anthropic": "input_schema", "mcp": "inputSchema"}.get(form, "parameters")
    plain = [
        {"name": it.name, "description": description(it, offer, scope), schema_key: it.parameters}
        for it in map(by_name.__getitem__, scope.tools)
        if it.is_read_only or not scope.plan_mode
    ]
    if form == "openai-responses":
        # That API is strict unless told otherwise, and strict mode allows no optional parameter.
        return [{"type": "function", **it, "strict": False} for it in plain]
    return [{"type": "function", "function": it} for it in plain] if form == "openai" else plain


def description(tool: ManifestEntry, offer: ToolManifest, scope: Scope) -> str:
    if tool.name == "execute_code":
        return f"{tool.description}\n\n{_helpers(offer, scope)}"
    if tool.name == "tool_search" and scope.sources:
        names = ", ".join(it.namespace for it in scope.sources)
        if len(names) > MOST_NAMESPACE_CHARS:
            names = f"{names[:MOST_NAMESPACE_CHARS].rpartition(', ')[0]} and more"
        return f"{tool.description} The namespaces: {names}."
    return tool.description


def _helpers(offer: ToolManifest, scope: Scope) -> str:
    helpers = [f"- {it.helper}" for it in offer.tools if it.name in scope.helpers]
    heading = (
        "Having this tool grants these tools inside programs, as functions that need no import. "
        "Each returns a dict, with a non-empty `error` on failure, and may be called from threads:"
    )
    return "\n".join([heading, *helpers]) if helpers else "Programs in this session can call no tools."
