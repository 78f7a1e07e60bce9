"""One connection to an MCP server, through the official SDK. All of them share one event loop."""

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
from hermes_tasks.catalog.sources.connection import Caller, Reports
from hermes_tasks.catalog.sources.mcp_http import http_client
from hermes_tasks.catalog.sources.mcp_payloads import MAX_MESSAGE_BYTES, Payloads
from hermes_tasks.catalog.sources.mcp_stdio import stdio_streams
from hermes_tasks.catalog.sources.mcp_tools import ServerTools
from hermes_tasks.catalog.sources.mcp_values import unreadable
from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.config.sources import McpServer
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY
from hermes_tasks.model.result import CallFailedError

PROBE_SECONDS = 5
LISTEN_AGAIN_SECONDS = 1
LIST_AGAIN_SECONDS = 5
LAST_WORDS_SECONDS = 1
_UNAUTHORIZED = (401, 403)
_first_use = threading.Lock()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mcp", daemon=True).start()
    return loop


class McpLink:
    def __init__(self, server: McpServer, label: str, reports: Reports) -> None:
        self._server = server
        self._reports = reports
        self._tether = process_handle.ProcessHandle(label, reports.failed) if server.command else None
        self._payloads = Payloads(label)
        self._tools = ServerTools(server.tools, self._payloads)
        self._listing_seconds: float | None = None
        self._calls: set[Future[Any]] = set()
        self._is_closed = False
        self._changed, self._doubted, self._closing = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._status: int | None = None
        """The status of the last HTTP request if that failed, which the SDK does not pass on."""
        with _first_use:
            self._loop = _event_loop()
        self._life = asyncio.run_coroutine_threadsafe(self._live(), self._loop)

    @property
    def _refusal(self) -> str:
        return f" (HTTP {self._status})" if self._status else ""

    def call(self, name: str, context: Caller, arguments: Payload, limit: CancelScope) -> Any:
        with self._tools.arguments(name, arguments, limit) as given:
            return self._wait_for(name, context, given, limit)

    def _wait_for(self, name: str, context: Caller, arguments: Arguments, limit: CancelScope) -> Any:
        outcome = asyncio.run_coroutine_threadsafe(self._call(name, context, arguments), self._loop)
        self._calls.add(outcome)
        try:
            if self._is_closed:
                outcome.cancel()
            if not limit.wait(outcome) and outcome.cancel():
                if not context.cancel_scope.reason:
                    self._loop.call_soon_threadsafe(self._doubted.set)
                raise InterruptedError
            return outcome.result()
        except CancelledError:
            raise ConnectionError from None
        finally:
            self._calls.discard(outcome)

    def close(self, *, at_once: bool) -> None:
        self._is_closed = True
        if at_once and self._tether is not None:
            self._tether.cut()
        for outcome in list(self._calls):
            outcome.cancel()
        self._loop.call_soon_threadsafe(self._closing.set)

    async def _call(self, name: str, context: Caller, arguments: Arguments) -> Any:
        try:
            return await self._tools.call(name, arguments, context.progress)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if self._tether is None:  # the other calls have connections of their own
                self._reports.replace()
            else:
                await self._fail(error)
            raise ConnectionError from None
        except MCPError as error:
            message = error.message or f"MCP error {error.code}."
            if self._status in _UNAUTHORIZED:
                message = "The server needs credentials, and no longer accepts the worker's."
            if self._refusal:  # it may have forgotten our session
                self._doubted.set()
                message += f"{self._refusal} {CHECK_BEFORE_RETRY}"
            raise CallFailedError("tool_failed", message) from None
        except (ValueError, RuntimeError) as error:
            raise unreadable(error) from None

    async def _live(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._connect)
                await self._closing.wait()
                tasks.cancel_scope.cancel()
        except Exception as error:
            await self._fail(error)
        finally:
            if self._tether is not None:
                self._tether.stderr.close()
                self._tether.cut()

    async def _connect(self) -> None:
        client = self._tools.client = Client(
            self._transport(),
            message_handler=self._hear,
            middleware=[self._tools.sift],
            cache=None,
            validate_tool_results=False,
        )
        async with client, anyio.create_task_group() as tasks:
            tasks.start_soon(self._probe, client)
            if (tools := client.server_capabilities.tools) and tools.list_changed:
                tasks.start_soon(self._listen, client)
            while True:
                self._changed.clear()
                try:
                    await self._list()
                    await self._changed.wait()
                except (MCPError, TimeoutError, ValueError):
                    if self._listing_seconds is None:
                        raise
                    self._doubted.set()  # the old list stays meanwhile
                    await asyncio.sleep(LIST_AGAIN_SECONDS)

    async def _list(self) -> None:
        began = time.monotonic()
        with anyio.fail_after(self._server.connect_timeout + PROBE_SECONDS):
            listings = await self._tools.list()
        self._listing_seconds = time.monotonic() - began
        await asyncio.to_thread(self._reports.listed, listings, dict(self._tools.refused))

    async def _hear(self, message: object) -> None:
        """Changes come this way before protocol 2026-07-28, and by `_listen` since."""
        if isinstance(message, types.ToolListChangedNotification):
            self._changed.set()

    async def _listen(self, client: Client) -> None:
        with suppress(ListenNotSupportedError, MCPError):
            while True:
                with suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as changes:
                        self._changed.set()  # none is replayed
                        async for _ in changes:
                            self._changed.set()
                await asyncio.sleep(LISTEN_AGAIN_SECONDS)

    async def _probe(self, client: Client) -> None:
        """After a call has run out of time, and now and then. One that is busy may well be deaf."""
        while True:
            with anyio.move_on_after(self._server.keepalive_interval):
                await self._doubted.wait()
            is_due = self._doubted.is_set() or not self._calls
            self._doubted.clear()
            if not is_due or self._listing_seconds is None:
                continue
            seconds = PROBE_SECONDS + 2 * self._listing_seconds
            try:
                with anyio.fail_after(seconds):
                    await client.list_tools()  # the newer protocol has no ping
            except TimeoutError:
                self._reports.failed(f"It hung: it did not answer within {seconds:.0f} s.")
            except (MCPError, ValueError) as error:  # or else it has answered
                if self._refusal or isinstance(error, ConnectionClosedError):
                    self._reports.replace()

    async def _fail(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._tether is not None and isinstance(error, ConnectionClosedError):
            with anyio.move_on_after(LAST_WORDS_SECONDS):  # its keeper knows more, and is about to say so
                await self._closing.wait()
        # A URL's path or query may hold a key.
        text = re.sub(r"(https?://[^/\s']+)[^\s']*", r"\1", str(error))
        self._report_failure(f"{type(error).__name__}: {text}{self._refusal}")

    def _report_failure(self, reason: str) -> None:
        if self._status in _UNAUTHORIZED:
            advice = (
                "Check the token in its `headers`" if self._server.headers else "Give a token in `headers`"
            )
            self._reports.unauthorized(
                f"It needs credentials{self._refusal}. {advice}: OAuth is not supported."
            )
        else:
            self._reports.failed(reason)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            try:
                yield await (
                    self._reach(stack) if self._tether is None else self._launch(stack, self._tether)
                )
            except Exception as error:  # now, since closing it makes its keeper report a mere exit
                await self._fail(error)
                raise

    async def _launch(self, stack: AsyncExitStack, held: process_handle.ProcessHandle) -> Any:
        server = self._server
        argv = process_handle.kept(os.path.expanduser(server.command or ""), *server.args)
        cwd = server.cwd and os.path.expanduser(server.cwd)
        streams = await stack.enter_async_context(
            stdio_streams(
                argv, process_handle.variables(server.env), cwd or None, held.stderr, self._payloads
            )
        )
        held.stderr.close()
        return streams

    async def _reach(self, stack: AsyncExitStack) -> Any:
        url, most = self._server.url or "", MAX_MESSAGE_BYTES
        if self._server.transport == "sse":
            transport = sse_client(url, httpx_client_factory=self._http, max_sse_event_size=most)
        else:
            http = await stack.enter_async_context(self._http())
            transport = streamable_http_client(
                url, http_client=http, max_sse_event_size=most, keep_open_on_network_error=True
            )
        return await stack.enter_async_context(transport)

    def _http(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return http_client(self._server, self._payloads, self._note)

    async def _note(self, response: httpx2.Response) -> None:
        is_sse = self._server.transport == "sse"
        if response.request.method == "POST" or is_sse:  # which connects with a GET
            self._status = response.status_code if response.is_error else None
            is_listed = self._listing_seconds is not None
            if is_sse and self._status and (is_listed or self._status in _UNAUTHORIZED):
                self._report_failure(f"It refused a message{self._refusal}.")  # the SDK would wait on
