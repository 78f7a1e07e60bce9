"""A connection to an MCP server, through the official SDK."""

import asyncio
import os
import re
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from hermes_tasks.catalog.sources import process_handle
from hermes_tasks.catalog.sources.connection import CallInfo, ConnectionCallbacks
from hermes_tasks.catalog.sources.mcp_http import create_http_client
from hermes_tasks.catalog.sources.mcp_payloads import MAX_MESSAGE_BYTES, LargeMessages
from hermes_tasks.catalog.sources.mcp_stdio import stdio_streams
from hermes_tasks.catalog.sources.mcp_tools import ServerTools
from hermes_tasks.catalog.sources.mcp_values import unreadable_reply_error
from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.config.sources import McpServer
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY
from hermes_tasks.model.result import CallFailedError

PROBE_TIMEOUT = 5
"""Seconds that a server has to answer a health check, on top of twice the time its last listing took."""
RESUBSCRIBE_DELAY = 1
LIST_RETRY_DELAY = 5
EXIT_REPORT_TIMEOUT = 1
_UNAUTHORIZED = (401, 403)
_event_loop_lock = threading.Lock()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mcp", daemon=True).start()
    return loop


class McpConnection:
    """Connects to one MCP server, keeps its tool list current, checks its health and runs calls.

    All connections share one event loop in a background thread. `call` and `close` are called from other
    threads, and the coroutines run on that loop.
    """

    def __init__(self, server: McpServer, label: str, callbacks: ConnectionCallbacks) -> None:
        self._server = server
        self._callbacks = callbacks
        self._process_handle = (
            process_handle.ProcessHandle(label, callbacks.on_failed) if server.command else None
        )
        self._large_messages = LargeMessages(label)
        self._tools = ServerTools(server.tools, self._large_messages)
        self._listing_seconds: float | None = None
        """How long the last listing took. None until the first has succeeded."""
        self._calls: set[Future[Any]] = set()
        self._is_closed = False
        self._tools_changed, self._probe_requested, self._closing = (
            asyncio.Event(),
            asyncio.Event(),
            asyncio.Event(),
        )
        self._http_status: int | None = None
        """The status of the last HTTP request if it failed. The SDK does not expose it."""
        with _event_loop_lock:
            self._loop = _event_loop()
        self._task = asyncio.run_coroutine_threadsafe(self._run(), self._loop)

    @property
    def _status_suffix(self) -> str:
        return f" (HTTP {self._http_status})" if self._http_status else ""

    def call(self, name: str, context: CallInfo, arguments: Payload, timeout_scope: CancelScope) -> Any:
        with self._tools.arguments(name, arguments, timeout_scope) as given:
            return self._wait_for(name, context, given, timeout_scope)

    def _wait_for(
        self, name: str, context: CallInfo, arguments: Arguments, timeout_scope: CancelScope
    ) -> Any:
        future = asyncio.run_coroutine_threadsafe(self._call(name, context, arguments), self._loop)
        self._calls.add(future)
        try:
            if self._is_closed:
                future.cancel()
            if not timeout_scope.wait(future) and future.cancel():
                if not context.cancel_scope.reason:  # the call timed out, so the server may have hung
                    self._loop.call_soon_threadsafe(self._probe_requested.set)
                raise InterruptedError
            return future.result()
        except CancelledError:
            raise ConnectionError from None
        finally:
            self._calls.discard(future)

    def close(self, *, force: bool) -> None:
        self._is_closed = True
        if force and self._process_handle is not None:
            self._process_handle.kill()
        for future in list(self._calls):
            future.cancel()
        self._loop.call_soon_threadsafe(self._closing.set)

    async def _call(self, name: str, context: CallInfo, arguments: Arguments) -> Any:
        try:
            return await self._tools.call(name, arguments, context.progress)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            # Other calls have their own HTTP requests, and may still succeed.
            if self._process_handle is None:
                self._callbacks.on_stale()
            else:
                await self._fail(error)
            raise ConnectionError from None
        except MCPError as error:
            message = error.message or f"MCP error {error.code}."
            if self._http_status in _UNAUTHORIZED:
                message = "The server needs credentials, and no longer accepts the worker's."
            # The server may have dropped our MCP session.
            if self._status_suffix:
                self._probe_requested.set()
                message += f"{self._status_suffix} {CHECK_BEFORE_RETRY}"
            raise CallFailedError("tool_failed", message) from None
        except (ValueError, RuntimeError) as error:
            raise unreadable_reply_error(error) from None

    async def _run(self) -> None:
        """Run the connection until it fails or is closed."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._connect)
                await self._closing.wait()
                tasks.cancel_scope.cancel()
        except Exception as error:
            await self._fail(error)
        finally:
            if self._process_handle is not None:
                self._process_handle.stderr.close()
                self._process_handle.kill()

    async def _connect(self) -> None:
        """Open the MCP session, and list the server's tools now and whenever they change."""
        client = self._tools.client = Client(
            self._transport(),
            message_handler=self._on_message,
            middleware=[self._tools.repair_reply],
            cache=None,
            validate_tool_results=False,
        )
        async with client, anyio.create_task_group() as tasks:
            tasks.start_soon(self._probe, client)
            if (tools := client.server_capabilities.tools) and tools.list_changed:
                tasks.start_soon(self._subscribe, client)
            while True:
                self._tools_changed.clear()
                try:
                    await self._refresh_tools()
                    await self._tools_changed.wait()
                except (MCPError, TimeoutError, ValueError):
                    if self._listing_seconds is None:
                        raise
                    # The previous list stays in use until a retry succeeds.
                    self._probe_requested.set()
                    await asyncio.sleep(LIST_RETRY_DELAY)

    async def _refresh_tools(self) -> None:
        started_at = time.monotonic()
        with anyio.fail_after(self._server.connect_timeout + PROBE_TIMEOUT):
            listings = await self._tools.list()
        self._listing_seconds = time.monotonic() - started_at
        await asyncio.to_thread(self._callbacks.on_listed, listings, dict(self._tools.refused))

    async def _on_message(self, message: object) -> None:
        """Handle a change to the tool list. Since protocol 2026-07-28, `_subscribe` gets these instead."""
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed.set()

    async def _subscribe(self, client: Client) -> None:
        with suppress(ListenNotSupportedError, MCPError):
            while True:
                with suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as changes:
                        # Changes from before the subscription are not replayed, so list the tools again.
                        self._tools_changed.set()
                        async for _ in changes:
                            self._tools_changed.set()
                await asyncio.sleep(RESUBSCRIBE_DELAY)

    async def _probe(self, client: Client) -> None:
        """Check the server's health at intervals, and on request, as after a call has timed out.

        Periodic checks are skipped while calls are running, because a busy server may be unable to answer.
        """
        while True:
            with anyio.move_on_after(self._server.keepalive_interval):
                await self._probe_requested.wait()
            is_due = self._probe_requested.is_set() or not self._calls
            self._probe_requested.clear()
            if not is_due or self._listing_seconds is None:
                continue
            seconds = PROBE_TIMEOUT + 2 * self._listing_seconds
            try:
                with anyio.fail_after(seconds):
                    await client.list_tools()  # the newer protocol has no ping
            except TimeoutError:
                self._callbacks.on_failed(f"It hung: it did not answer within {seconds:.0f} s.")
            # Any other error is still an answer, so the server is alive.
            except (MCPError, ValueError) as error:
                if self._status_suffix or isinstance(error, ConnectionClosedError):
                    self._callbacks.on_stale()

    async def _fail(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._process_handle is not None and isinstance(error, ConnectionClosedError):
            # The subreaper is about to report the exit code, which is a more useful reason.
            with anyio.move_on_after(EXIT_REPORT_TIMEOUT):
                await self._closing.wait()
        # A URL's path or query may hold a key.
        text = re.sub(r"(https?://[^/\s']+)[^\s']*", r"\1", str(error))
        self._report_failure(f"{type(error).__name__}: {text}{self._status_suffix}")

    def _report_failure(self, reason: str) -> None:
        if self._http_status in _UNAUTHORIZED:
            has_headers = bool(self._server.headers)
            advice = "Check the token in its `headers`" if has_headers else "Give a token in `headers`"
            self._callbacks.on_unauthorized(
                f"It needs credentials{self._status_suffix}. {advice}: OAuth is not supported."
            )
        else:
            self._callbacks.on_failed(reason)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            try:
                if self._process_handle is None:
                    yield await self._open_http(stack)
                else:
                    yield await self._open_stdio(stack, self._process_handle)
            except Exception as error:
                # Report it now: once the transport closes, the subreaper would report an ordinary exit.
                await self._fail(error)
                raise

    async def _open_stdio(self, stack: AsyncExitStack, handle: process_handle.ProcessHandle) -> Any:
        server = self._server
        argv = process_handle.under_subreaper(os.path.expanduser(server.command or ""), *server.args)
        cwd = server.cwd and os.path.expanduser(server.cwd)
        streams = await stack.enter_async_context(
            stdio_streams(
                argv,
                process_handle.build_environment(server.env),
                cwd or None,
                handle.stderr,
                self._large_messages,
            )
        )
        handle.stderr.close()
        return streams

    async def _open_http(self, stack: AsyncExitStack) -> Any:
        url, max_bytes = self._server.url or "", MAX_MESSAGE_BYTES
        if self._server.transport == "sse":
            transport = sse_client(
                url, httpx_client_factory=self._create_http_client, max_sse_event_size=max_bytes
            )
        else:
            http = await stack.enter_async_context(self._create_http_client())
            transport = streamable_http_client(
                url, http_client=http, max_sse_event_size=max_bytes, keep_open_on_network_error=True
            )
        return await stack.enter_async_context(transport)

    def _create_http_client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return create_http_client(self._server, self._large_messages, self._record_status)

    async def _record_status(self, response: httpx2.Response) -> None:
        is_sse = self._server.transport == "sse"
        # The SSE transport connects with a GET.
        if response.request.method == "POST" or is_sse:
            self._http_status = response.status_code if response.is_error else None
            is_listed = self._listing_seconds is not None
            if is_sse and self._http_status and (is_listed or self._http_status in _UNAUTHORIZED):
                # The SDK would wait for a reply forever.
                self._report_failure(f"It refused a message{self._status_suffix}.")
