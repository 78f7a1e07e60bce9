"""An MCP server's tools and results, in our terms. Resources and prompts are reached through tools too."""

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
    client: Client

    def __init__(self, tool_filter: McpTools, large_messages: LargeMessages) -> None:
        self._large_messages = large_messages
        self.refused: dict[str, str] = {}
        """Those of the last list that break the protocol."""
        self._tool_filter = tool_filter
        self._utilities: list[Listing] = []

    async def repair_reply(self, message: Any, call_next: Any) -> Any:
        """A middleware that repairs replies, since the SDK is stricter than real servers are."""
        reply = await call_next(message)
        if message.method == "tools/list" and isinstance(reply.get("tools"), list):
            return self._drop_invalid_tools(reply)
        if message.method == "tools/call" and reply.get("structuredContent") is not None:
            # Before protocol 2026-07-28 the SDK takes only an object. `call` unwraps it.
            return {"content": [], **reply, "structuredContent": {"value": reply["structuredContent"]}}
        return reply

    def _drop_invalid_tools(self, page: dict[str, Any]) -> dict[str, Any]:
        """The SDK would refuse a whole page for one of its tools."""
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
        """Gives what `call` takes for a call's arguments as JSON."""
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
            # The clock allows ever more, so a flood fills neither Redis nor the event loop.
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
    """Follows the cursors until there is none, or until the server repeats itself."""
    tools: dict[str, types.Tool] = {}
    cursors: set[str | None] = set()
    cursor, pages_without_new_tools = None, 0
    while len(tools) <= MAX_TOOLS and pages_without_new_tools < MAX_PAGES_WITHOUT_NEW_TOOLS:
        cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # An empty cursor is valid, but some servers mean "no more" by it, and refuse to take it back.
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
    """Keeps only the fields that are used here, so that a flaw in another does not cost the tool."""
    if isinstance(schema := tool.get("inputSchema") or {}, dict):  # many leave the obvious unsaid
        schema = {"type": "object", **without_unset_keywords(schema)}
    texts = {key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)}
    return {**texts, "inputSchema": schema, "outputSchema": _result_schema(tool.get("outputSchema"))}


def _result_schema(output_schema: object) -> dict[str, Any]:
    """The schema of a result's value. An output schema only informs, so one that is unusable is left out."""
    properties: dict[str, Any] = {"result": {"type": "string"}}
    if isinstance(output_schema, dict):
        # With an id of its own, so that its `$ref`s still lead into it.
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
