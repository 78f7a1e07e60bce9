"""Builds the MCP server for one session."""

from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity

from hermes_tasks import AsyncSession
from hermes_tasks.config.fields import DAY
from hermes_tasks.gateways.mcp.annotations import get_annotations
from hermes_tasks.gateways.mcp.approvals import Approver
from hermes_tasks.gateways.mcp.tool_call import Reply, ToolCallHandler
from hermes_tasks.model.errors import HermesTasksError

NAME = "hermes-tasks"


def make_server(session: AsyncSession, approver: Approver) -> Server[Any]:
    async def list_tools(_context: object, _page: object) -> types.ListToolsResult:
        try:
            definitions = await session.definitions("mcp")
        except HermesTasksError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        tools = [types.Tool(**it, annotations=get_annotations(it["name"])) for it in definitions]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Reply:
        return await ToolCallHandler(approver, context, params).serve(session)

    server = Server(
        NAME,
        version=version(NAME),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # No tool parameter is sent as an HTTP header, so the SDK need not list the tools for each call.
        get_tool_input_schema=lambda _: None,
    )
    # Each server has a key of its own, so a `requestState` is valid only in the session that issued it.
    server.middleware.append(
        RequestStateBoundary(RequestStateSecurity.ephemeral(ttl=DAY), default_audience=NAME)
    )
    return server
