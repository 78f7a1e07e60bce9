"""The stdio transport, which serves one client on standard input and output."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server


async def serve_stdio(server: Server[Any], stop: asyncio.Event) -> None:
    """Serve until the client closes either stream or `stop` is set. Then cancel unanswered requests."""
    try:
        async with stdio_server(cast(Any, _read_lines(stop))) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* ConnectionError:
        pass


async def _read_lines(stop: asyncio.Event) -> AsyncIterator[str]:
    """Yield the lines of standard input until it ends or `stop` is set.

    This replaces the SDK's reader, which cannot be interrupted and would keep the process alive after a
    signal.
    """
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        with suppress(RuntimeError):  # the loop has been closed
            try:
                with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
                    for line in stdin:
                        loop.call_soon_threadsafe(lines.put_nowait, line)
            finally:
                loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, name="hermes-tasks-stdin", daemon=True).start()
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: lines.put_nowait(""))
    try:
        while line := await lines.get():
            yield line
    finally:
        stopping.cancel()
