"""Formats tools for the results of `tool_search` and `tool_describe`."""

from collections.abc import Iterable
from typing import Any

from hermes_tasks.catalog.declarations.declared import ToolDeclaration
from hermes_tasks.catalog.declarations.python import render_python
from hermes_tasks.catalog.declarations.typescript import render_typescript
from hermes_tasks.catalog.rewriting import without_large_bounds
from hermes_tasks.catalog.tool import Tool
from hermes_tasks.model.listing import Origin

MAX_SUMMARY_CHARS = 400


def namespace_entries(origins: Iterable[Origin], counts: Iterable[int]) -> list[dict[str, Any]]:
    return [
        {"name": origin.namespace, "source": origin.kind, "toolset": origin.toolset, "tools": count}
        for origin, count in zip(origins, counts, strict=True)
    ]


def search_entry(tool: Tool[Any]) -> dict[str, Any]:
    text = " ".join(tool.description.split())
    summary = text if len(text) <= MAX_SUMMARY_CHARS else f"{text[: MAX_SUMMARY_CHARS - 1]}…"
    return {
        "name": tool.name,
        "source": tool.origin.kind,
        "source_name": tool.origin.name,
        "description": summary,
    }


def describe_tool(tool: Tool[Any], form: str) -> dict[str, Any]:
    """Build the result of `tool_describe`. `form` is "json", "typescript" or "python"."""
    value: dict[str, Any] = {"name": tool.name, "description": tool.description}
    returns = tool.returns and without_large_bounds(tool.returns, describe_bounds=False)
    if form == "json":
        value["parameters"] = tool.shown_parameters
        if returns:
            value["returns"] = returns
    else:
        path = (tool.origin.namespace, tool.short_name) if tool.is_deferred else (tool.name,)
        declared = ToolDeclaration(tool.name, path, tool.description, tool.shown_parameters, returns)
        if form == "typescript":
            value["declaration"] = render_typescript([declared])
        else:
            value["declaration"] = render_python(declared)
    if tool.tags:
        value["tags"] = list(tool.tags)
    if tool.examples:
        value["examples"] = list(tool.examples)
    return value
