"""`tool_search`, `tool_describe` and `tool_call`, with which a model finds and calls deferred tools."""

from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.tools.context import ToolContext


def _search(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    settings = context.profile.tools.tool_search
    limit = min(arguments.get("limit", settings.search_default_limit), settings.max_search_limit)
    return context.catalog.search(context, arguments["query"].strip(), limit)


def _describe(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    return context.catalog.describe(context, arguments["name"].strip(), arguments["format"])


def _never_runs(context: ToolContext, arguments: Arguments) -> None:
    raise AssertionError("The gate replaces tool_call with its target.")


_NAME = parameter("string", "The tool's name, as tool_search gives it.", minLength=1, maxLength=10_000)
TOOL_SEARCH = Tool(
    "tool_search",
    "Find more tools, by keywords or by name. An empty query lists their namespaces. Read a tool's "
    "parameters with tool_describe, and run it with tool_call.",
    parameters(
        query=parameter("string", "What the tool should do.", default="", maxLength=10_000),
        limit=parameter("integer", "The most matches to give.", minimum=1),
    ),
    _search,
    helper_signature="tool_search(query, limit=None) -> {matches: [{name, description}]}",
)
TOOL_DESCRIBE = Tool(
    "tool_describe",
    "Give a tool's description and parameters.",
    parameters(
        "name",
        name=_NAME,
        format=parameter(
            "string",
            "JSON Schema, or a declaration in a language.",
            enum=["json", "typescript", "python"],
            default="json",
        ),
    ),
    _describe,
    helper_signature="tool_describe(name, format='json') -> {name, description, parameters}",
)
TOOL_CALL = Tool(
    "tool_call",
    "Run a tool that tool_search found, and give its result as it is.",
    parameters("name", name=_NAME, arguments=parameter("object", "The tool's own arguments.", default={})),
    _never_runs,
    helper_signature=(
        "tool_call(name, arguments) -> the tool's own result, of any type; an MCP tool's is {result}"
    ),
)
ACCESS_TOOLS = (TOOL_SEARCH, TOOL_DESCRIBE, TOOL_CALL)
