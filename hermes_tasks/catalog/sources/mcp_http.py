"""The HTTP client for a remote MCP server.

It applies the server's headers and certificates, and keeps large bodies away from the SDK (see
`mcp_payloads.py`).
"""

import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

import httpx2

from hermes_tasks.catalog.sources.mcp_payloads import IncomingMessage, LargeMessages
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.config.sources import McpServer

_LINE_END = re.compile(rb"\r\n?|\n")
_DATA = b"data:"
_MAX_FIELD_BYTES = 8192


def create_http_client(
    server: McpServer,
    large_messages: LargeMessages,
    on_response: Callable[[httpx2.Response], Awaitable[None]],
) -> httpx2.AsyncClient:
    authority = os.path.expanduser(server.ssl_verify) if isinstance(server.ssl_verify, str) else None
    context = ssl.create_default_context(cafile=authority)
    if server.ssl_verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if server.client_cert:
        key = server.client_key and os.path.expanduser(server.client_key)
        context.load_cert_chain(os.path.expanduser(server.client_cert), key)
    return httpx2.AsyncClient(
        headers=server.headers,
        verify=context,
        timeout=httpx2.Timeout(None, connect=server.connect_timeout),
        limits=httpx2.Limits(max_connections=None),
        event_hooks={
            "request": [partial(_swap_request, large_messages)],
            "response": [on_response, partial(_swap_response, large_messages)],
        },
    )


async def _swap_request(large_messages: LargeMessages, request: httpx2.Request) -> None:
    """Replace a placeholder in the request body with the real arguments."""
    # After a redirect, the request already has its real body.
    with suppress(httpx2.RequestNotRead):
        if (body := large_messages.expand_outgoing(request.content)).size != len(request.content):
            request.stream, request.headers["Content-Length"] = _RequestBody(body), str(body.size)


async def _swap_response(large_messages: LargeMessages, response: httpx2.Response) -> None:
    real = httpx2.Response(
        response.status_code, headers=response.headers, stream=response.stream, request=response.request
    )
    response.stream = _ResponseBody(real, large_messages)
    response.headers.pop("Content-Encoding", None)


class _RequestBody(httpx2.AsyncByteStream):
    def __init__(self, body: Payload) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._body.chunks():
            yield chunk


class _ResponseBody(httpx2.AsyncByteStream):
    """A response body, plain or server-sent events, with a placeholder in place of each large message."""

    def __init__(self, real: httpx2.Response, large_messages: LargeMessages) -> None:
        self._real = real
        self._large_messages = large_messages

    async def __aiter__(self) -> AsyncIterator[bytes]:
        message = IncomingMessage()
        if not self._real.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            async for chunk in self._real.aiter_bytes(CHUNK_BYTES):
                message.append(chunk)
            yield await self._large_messages.shrink_incoming(message)
            return
        # The start of the current line. The rest of a `data:` line goes straight into `message`.
        start = b""
        async for piece, is_last in _line_pieces(self._real.aiter_bytes()):
            if start.startswith(_DATA):
                message.append(piece)
            elif (start := start + piece).startswith(_DATA):
                separator = b"\n" if message.data else b""
                message.append(separator + start.removeprefix(_DATA))
            start = start[:_MAX_FIELD_BYTES]
            if is_last and not start and message.data:  # an empty line ends the event
                data, message = await self._large_messages.shrink_incoming(message), IncomingMessage()
                yield b"".join(_DATA + line + b"\n" for line in data.splitlines())
            if is_last:
                if not start.startswith(_DATA):
                    yield start + b"\n"
                start = b""

    async def aclose(self) -> None:
        await self._real.aclose()


async def _line_pieces(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Yield each line in pieces, each with a flag that says whether it ends the line."""
    after_return = False
    async for chunk in chunks:
        *ends, rest = _LINE_END.split(chunk.removeprefix(b"\n") if after_return else chunk)
        after_return = chunk.endswith(b"\r")
        for end in ends:
            yield end, True
        yield rest, False
