"""The streamable HTTP transport. Each token has its own MCP server, so tokens share no state."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, nullcontext
from typing import Any

import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hermes_tasks.common.text import shorten
from hermes_tasks.gateways.mcp.tokens import token_digest
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES
from hermes_tasks.model.errors import ConfigError

PATH = "/mcp"
MAX_BODY_BYTES = 4 * MAX_ARGUMENT_BYTES  # with room for JSON's escapes
MAX_CONNECTIONS = 1000
"""How many MCP connections one token may have open. Only the older protocol has connections."""
SHUTDOWN_TIMEOUT = 3


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on '{shorten(host)}', port {port}: {error}.") from None


def get_origin(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve_http(
    servers: Mapping[str, Server[Any]],
    listener: socket.socket,
    on_ready: Callable[[], object],
    until: Callable[[], Awaitable[None]],
) -> None:
    """Serve until the awaitable from `until` completes. `servers` is keyed by bearer token."""
    managers = {
        token_digest(token): StreamableHTTPSessionManager(
            server, max_request_body_size=MAX_BODY_BYTES, max_sessions=MAX_CONNECTIONS
        )
        for token, server in servers.items()
    }
    router = _TokenRouter(managers, {get_origin(listener), f"http://localhost:{listener.getsockname()[1]}"})
    web = _WebServer(
        uvicorn.Config(
            router, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT
        )
    )
    async with asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
        for manager in managers.values():
            await stack.enter_async_context(manager.run())
        tasks.create_task(web.serve([listener]))
        on_ready()
        await until()
        web.should_exit = True


class _WebServer(uvicorn.Server):
    """A uvicorn server that leaves signal handling to `McpService`."""

    def capture_signals(self) -> Any:
        return nullcontext()


class _TokenRouter:
    """The ASGI application that checks a request's origin and token, and passes it to that token's server."""

    def __init__(self, managers: Mapping[str, StreamableHTTPSessionManager], origins: set[str]) -> None:
        """`managers` is keyed by token digest, so the duration of a lookup reveals nothing about a token."""
        self._managers = managers
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._route(scope)(scope, receive, send)

    def _route(self, scope: Scope) -> ASGIApp:
        headers = Headers(scope=scope)
        if not self._origins.issuperset(headers.getlist("origin")):
            return PlainTextResponse("Requests from web pages are refused.", 403)
        if scope["path"].rstrip("/") != PATH:
            return PlainTextResponse(f"The server is at {PATH}.", 404)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (manager := self._managers.get(token_digest(token.strip()))):
            return manager.handle_request
        return PlainTextResponse(
            "Send the header 'Authorization: Bearer <token>'.", 401, {"WWW-Authenticate": "Bearer"}
        )
