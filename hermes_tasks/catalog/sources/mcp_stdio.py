"""The stdio transport for a local MCP server.

It replaces the SDK's own transport, which holds each line in memory however long the line is.
"""

import logging
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream, Process
from mcp import types
from mcp.shared.message import SessionMessage

from hermes_tasks.catalog.sources.mcp_payloads import IncomingMessage, LargeMessages
from hermes_tasks.common.payload import INLINE_BYTES
from hermes_tasks.common.text import shorten

EXIT_TIMEOUT = 2
MAX_CONCURRENT_LARGE_MESSAGES = 8
_CLOSED = (anyio.ClosedResourceError, anyio.BrokenResourceError, OSError)
logger = logging.getLogger(__name__)


@asynccontextmanager
async def stdio_streams(
    argv: list[str],
    env: Mapping[str, str],
    cwd: str | None,
    stderr: socket.socket,
    large_messages: LargeMessages,
) -> AsyncIterator[Any]:
    """Start the server, and yield the read and write streams that the SDK expects."""
    process = await anyio.open_process(argv, env=env, cwd=cwd, stderr=stderr.fileno(), start_new_session=True)
    to_sdk, received = anyio.create_memory_object_stream[SessionMessage | Exception]()
    sent, from_sdk = anyio.create_memory_object_stream[SessionMessage]()
    assert process.stdin is not None
    assert process.stdout is not None
    with to_sdk, received, sent, from_sdk:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_read, process.stdout, to_sdk, large_messages)
                tasks.start_soon(_write, from_sdk, process.stdin, to_sdk, large_messages)
                yield received, sent
                tasks.cancel_scope.cancel()
        finally:
            await _stop(process)


async def _read(
    pipe: ByteReceiveStream, to_sdk: ObjectSendStream[Any], large_messages: LargeMessages
) -> None:
    slots = anyio.Semaphore(MAX_CONCURRENT_LARGE_MESSAGES)

    async def deliver(line: IncomingMessage) -> None:
        text = (await large_messages.shrink_incoming(line)).decode(errors="replace")
        with suppress(*_CLOSED):
            if text.strip() and (message := _parse(text, line)):
                await to_sdk.send(message)

    async def deliver_large(line: IncomingMessage) -> None:
        await deliver(line)
        slots.release()

    line = IncomingMessage()
    async with to_sdk, anyio.create_task_group() as tasks:
        with suppress(*_CLOSED):
            async for chunk in pipe:
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line.append(end)
                    if line.data.size <= INLINE_BYTES:
                        await deliver(line)
                    else:  # in its own task, so that it does not delay other calls' replies
                        await slots.acquire()
                        tasks.start_soon(deliver_large, line)
                    line = IncomingMessage()
                line.append(rest)


def _parse(text: str, line: IncomingMessage) -> SessionMessage | None:
    """Parse a line. An invalid reply becomes an error for its request, so that the call does not hang."""
    for attempt in (text, line.as_error("The server's reply cannot be read: it is not valid JSON-RPC.")):
        with suppress(ValueError):
            return SessionMessage(types.jsonrpc_message_adapter.validate_json(attempt, by_name=False))
    logger.warning("An MCP server wrote a line that is not a message: %s", shorten(text))
    return None


async def _write(
    from_sdk: ObjectReceiveStream[SessionMessage],
    pipe: ByteSendStream,
    to_sdk: ObjectSendStream[Any],
    large_messages: LargeMessages,
) -> None:
    try:
        async for it in from_sdk:
            text = it.message.model_dump_json(by_alias=True, exclude_unset=True)
            if message := large_messages.expand_outgoing(text.encode()):
                message.append(b"\n")
                for chunk in message.chunks():
                    await pipe.send(chunk)
            # Release the payload's temporary file before waiting for the next message.
            del message
    except _CLOSED:
        # Otherwise pending requests would wait forever.
        await to_sdk.aclose()


async def _stop(process: Process) -> None:
    """Close the server's stdin and wait for it to exit. If it does not, have the subreaper kill its tree."""
    assert process.stdin is not None
    with anyio.move_on_after(EXIT_TIMEOUT, shield=True), suppress(*_CLOSED):
        await process.stdin.aclose()
        await process.wait()
    with anyio.move_on_after(EXIT_TIMEOUT, shield=True), suppress(*_CLOSED):
        if process.returncode is None:
            process.terminate()
        await process.aclose()
