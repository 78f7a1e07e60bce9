"""An MCP server made with the official SDK. Given a name in `APPS`, it prints its port and serves there."""

import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sdk", log_level="WARNING")
cancelled = []


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def repeat(text: str, times: int) -> str:
    return text * times


@server.tool()
def bearer(context: Context) -> str:
    return context.request_context.request.headers["authorization"][::-1]


@server.tool()
async def wait(context: Context) -> None:
    try:
        await context.report_progress(1, 2, "waiting")
        await anyio.sleep_forever()
    finally:
        cancelled.append(True)


@server.tool()
def cancels() -> int:
    return len(cancelled)


@server.tool()
async def grow(context: Context) -> None:
    server.add_tool(lambda: "new", name="grown")
    await context.notify_tools_changed()


@server.resource("notes://first")
def first() -> str:
    return "A note."


@server.resource("notes://long")
def long() -> str:
    return "A line é.\n" * 50_000


APPS = {
    "http": server.streamable_http_app,
    "json": lambda: server.streamable_http_app(json_response=True),
    "sse": server.sse_app,
}
if sys.argv[1:]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(APPS[sys.argv[1]](), log_level="error")).run([listener])
else:
    server.run()
