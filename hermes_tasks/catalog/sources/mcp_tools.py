"""Converts an MCP server's tools to listings, and its replies to result values.

A server's resources and prompts are exposed as four extra tools, which this module calls utilities.
"""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from mcp import Client, MCPError, types
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from hermes_tasks.catalog.registry import MAX_TOOLS
from hermes_tasks.catalog.rewriting import without_unset_keywords
from hermes_tasks.catalog.schema import compile_schema
from hermes_tasks.catalog.sources.mcp_payloads import LargeMessages
from hermes_tasks.catalog.sources.mcp_values import read_reply, tool_value, utility_value
from hermes_tasks.catalog.tool import Arguments, parameter, parameters
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Unparsed
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.config.sources import McpTools
from hermes_tasks.model.listing import Listing
from hermes_tasks.model.result import CallFailedError

PROGRESS_BURST = 20
"""How many progress messages a call may send at once. After that it may send one a second."""
MAX_UTILITY_BYTES = 1024 * 1024
MAX_PAGES_WITHOUT_NEW_TOOLS = 100
_PAGED = parameters(cursor=parameter("string", "The last page's nextCursor."))
_UTILITIES = {
    "resources": [
        Listing(name="list_resources", description="List the server's resources.", parameters=_PAGED),
        Listing(
            name="read_resource",
            description="Read one of the server's resources.",
            parameters=parameters("uri", uri=parameter("string", "As list_resources gives it.")),
        ),
    ],
    "prompts": [
        Listing(name="list_prompts", description="List the server's prompts.", parameters=_PAGED),
        Listing(
            name="get_prompt",
            description="Fill in one of the server's prompts.",
            parameters=parameters(
                "name",
                name=parameter("string", "As list_prompts gives it."),
                arguments=parameter("object", "Its arguments.", additionalProperties={"type": "string"}),
            ),
        ),
    ],
}


class ServerTools:
    """Lists and calls the tools of one MCP server. `McpConnection` sets `client` when it connects."""

    client: Client

    def __init__(self, tool_filter: McpTools, large_messages: LargeMessages) -> None:
        self._large_messages = large_messages
        self.refused: dict[str, str] = {}
        """The tools in the last listing that violate the protocol, each with the reason."""
        self._tool_filter = tool_filter
        self._utilities: list[Listing] = []

    async def repair_reply(self, message: Any, call_next: Any) -> Any:
        """Repair a reply before the SDK validates it. The SDK is stricter than real servers are."""
        reply = await call_next(message)
        if message.method == "tools/list" and isinstance(reply.get("tools"), list):
            return self._drop_invalid_tools(reply)
        if message.method == "tools/call" and reply.get("structuredContent") is not None:
            # Before protocol 2026-07-28 the SDK takes only an object. `call` unwraps it.
            return {"content": [], **reply, "structuredContent": {"value": reply["structuredContent"]}}
        return reply

    def _drop_invalid_tools(self, page: dict[str, Any]) -> dict[str, Any]:
        """Move invalid tools to `refused`, because the SDK would reject the whole page for one of them."""
        valid = []
        for tool in (_repair_tool(it) for it in page["tools"] if isinstance(it, dict)):
            try:
                validate_server_result("tools/list", self.client.protocol_version, {**page, "tools": [tool]})
                valid.append(tool)
            except ValidationError as error:
                wrong = error.errors()[0]
                where = ".".join(map(str, wrong["loc"][2:]))
                self.refused[shorten(str(tool.get("name")))] = shorten(f"Its {where}: {wrong['msg']}.", 300)
        return {**page, "tools": valid}

    async def list(self) -> list[Listing]:
        self.refused = {}
        capabilities = self.client.server_capabilities
        tools = await _list_all_pages(self.client) if capabilities.tools else []
        taken = {it.name for it in tools}
        self._utilities = [
            it
            for kind, listings in _UTILITIES.items()
            if getattr(self._tool_filter, kind) and getattr(capabilities, kind)
            for it in listings
            if it.name not in taken
        ]
        return [*(_to_listing(it) for it in tools if self._passes_filter(it.name)), *self._utilities]

    def arguments(
        self, name: str, data: Payload, timeout_scope: CancelScope
    ) -> AbstractContextManager[Arguments]:
        """Return a context manager that turns JSON arguments into what `call` takes."""
        if not self._is_utility(name):
            return self._large_messages.arguments(data, timeout_scope)
        if data.size > MAX_UTILITY_BYTES:
            message = f"The arguments of {name} are over the limit of {MAX_UTILITY_BYTES >> 20} MiB."
            raise CallFailedError("limit_exceeded", message, limit="arguments", started=False)
        return nullcontext(json.loads(data.read()))

    async def call(self, name: str, arguments: Arguments, progress: Callable[[str], object]) -> Any:
        reported, started_at = 0, time.monotonic()

        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            nonlocal reported
            # Rate-limited, so that a flood of progress messages fills neither Redis nor the event loop.
            if reported < PROGRESS_BURST + time.monotonic() - started_at:
                reported += 1
                progress(message or (f"{done:g} of {total:g}" if total else f"{done:g}"))

        if is_utility := self._is_utility(name):
            result = await getattr(self.client, name)(**arguments)
        else:
            result = await self.client.call_tool(name, arguments, progress_callback=on_progress)  # type: ignore[arg-type]
        if data := self._large_messages.take_reply(result):
            return Unparsed(data, partial(read_reply, is_utility))
        plain = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        if is_utility:
            return utility_value(plain)
        return tool_value({**plain, "structuredContent": (result.structured_content or {}).get("value")})

    def _is_utility(self, name: str) -> bool:
        return any(it.name == name for it in self._utilities)

    def _passes_filter(self, name: str) -> bool:
        if self._tool_filter.include:
            return any(fnmatchcase(name, it) for it in self._tool_filter.include)
        return not any(fnmatchcase(name, it) for it in self._tool_filter.exclude)


async def _list_all_pages(client: Client) -> list[types.Tool]:
    """Follow the pagination cursors until they end, or until the server repeats itself."""
    tools: dict[str, types.Tool] = {}
    cursors: set[str | None] = set()
    cursor, pages_without_new_tools = None, 0
    while len(tools) <= MAX_TOOLS and pages_without_new_tools < MAX_PAGES_WITHOUT_NEW_TOOLS:
        cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # An empty cursor is valid, but some servers use it to mark the last page and then reject it.
            if cursor == "" and error.code == types.INVALID_PARAMS:
                break
            raise
        known, cursor = len(tools), page.next_cursor
        tools |= {it.model_dump_json(): it for it in page.tools}
        pages_without_new_tools = 0 if len(tools) > known else pages_without_new_tools + 1
        if cursor is None or (cursor in cursors and pages_without_new_tools):
            break
    return list(tools.values())


def _repair_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keep only the fields that are used here, so that an error in another does not invalidate the tool."""
    # Many servers omit the schema, or its `type`.
    if isinstance(schema := tool.get("inputSchema") or {}, dict):
        schema = {"type": "object", **without_unset_keywords(schema)}
    texts = {key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)}
    return {**texts, "inputSchema": schema, "outputSchema": _result_schema(tool.get("outputSchema"))}


def _result_schema(output_schema: object) -> dict[str, Any]:
    """Return the schema of a result's value. An unusable output schema is left out, as it is only a hint."""
    properties: dict[str, Any] = {"result": {"type": "string"}}
    if isinstance(output_schema, dict):
        # The `$id` keeps its `$ref`s resolving correctly once it is nested in another schema.
        structured = {**without_unset_keywords(output_schema), "$id": "urn:output"}
        with suppress(ValueError):
            compile_schema({"properties": {"structuredContent": structured}})
            properties["structuredContent"] = structured
    returns = {"type": "object", "properties": properties, "required": list(properties)}
    properties["content"] = {"type": "array", "description": "Every block, if any is not text."}
    return returns


def _to_listing(tool: types.Tool) -> Listing:
    return Listing(
        name=tool.name,
        description=tool.description or tool.title or "",
        parameters=tool.input_schema,
        returns=tool.output_schema,
        tags=[tool.title] if tool.title and tool.description else [],
    )
