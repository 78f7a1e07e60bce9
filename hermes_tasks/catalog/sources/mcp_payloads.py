"""Keeps large MCP messages away from the SDK, which would parse them in the worker's memory.

The SDK gets a small placeholder that holds a token. For a request, the transport replaces the placeholder
with the real arguments. For a reply, the caller uses the token to fetch the real message.
"""

import asyncio
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
from mcp import types

from hermes_tasks.catalog.sources.mcp_values import make_arguments_placeholder, make_message_placeholder
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded, json_chunks
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import MIB, ChildLimits, run_in_child

_TOKEN_KEY = f"hermes-tasks/{secrets.token_hex(8)}"
"""The key of a placeholder's token. It never leaves the worker, so no model or server can forge one."""
MAX_MESSAGE_BYTES = 4 * MAX_ARGUMENT_BYTES
UNCLAIMED_REPLY_TTL = 30
"""Seconds that a large reply is kept. A call that was cancelled never fetches its reply."""
_SMALL_BYTES = 256 * 1024
_END_BYTES = 200
_ID = rb'"id"\s*:\s*(\d{1,15}|"[\w-]*")'
_FIRST_ID = re.compile(rb'\A\s*\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?' + _ID + rb'(?!\s*,\s*"method")')
_LAST_ID = re.compile(_ID + rb'\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z')


class IncomingMessage:
    """Collects one message as it arrives.

    Past `MAX_MESSAGE_BYTES` only the last bytes are tracked, since the request id may be at either end.
    """

    def __init__(self) -> None:
        self.data = Payload()
        self._end = b""

    def append(self, piece: bytes) -> None:
        self._end = (self._end + piece[-_END_BYTES:])[-_END_BYTES:]
        if self.data.size <= MAX_MESSAGE_BYTES:
            self.data.append(piece)

    def as_error(self, reason: str) -> bytes:
        """Return a JSON-RPC error in place of this reply, or b"" if its request id cannot be found."""
        if not (found := _FIRST_ID.search(self.data.read(0, _END_BYTES)) or _LAST_ID.search(self._end)):
            return b""
        error = {"code": types.PARSE_ERROR, "message": reason}
        return json.dumps({"jsonrpc": "2.0", "id": json.loads(found[1]), "error": error}).encode()


class LargeMessages:
    """Holds one connection's large messages by token, and swaps them with their placeholders."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._by_token: dict[str, Payload] = {}

    @contextmanager
    def arguments(self, data: Payload, cancel_scope: CancelScope) -> Iterator[dict[str, Any]]:
        """Yield the arguments to give the SDK: the real ones if they are small, or else a placeholder."""
        if data.size <= INLINE_BYTES:
            yield json.loads(data.read())
            return
        work, token = partial(make_arguments_placeholder, data), secrets.token_hex(16)
        small = _offload(work, data, cancel_scope, "Sending the arguments")
        self._by_token[token] = data
        try:
            yield {**small, _TOKEN_KEY: token}
        finally:
            del self._by_token[token]

    def expand_outgoing(self, message: bytes) -> Payload:
        """Return the message with its real arguments, or an empty payload if their call has ended."""
        if _TOKEN_KEY.encode() in message:
            request = json.loads(message)
            match request:
                case {"method": "tools/call", "params": {"arguments": dict(given)}} if _TOKEN_KEY in given:
                    if (data := self._by_token.get(str(given[_TOKEN_KEY]))) is None:
                        return Payload()
                    request["params"]["arguments"] = Encoded(data)
                    return Payload(json_chunks(request))
        return Payload(message)

    async def shrink_incoming(self, message: IncomingMessage) -> bytes:
        """Return the message or a placeholder for it to give the SDK, or b"" if it is to be dropped."""
        data = message.data
        if data.size <= INLINE_BYTES:
            return data.read()
        if data.size > MAX_MESSAGE_BYTES:
            max_mib = MAX_MESSAGE_BYTES // MIB
            return message.as_error(f"The server's reply is over the limit of {max_mib} MiB. Ask for less.")
        token, cancel_scope = secrets.token_hex(16), CancelScope()
        # The work is charged to the source, because the reply's session is not known yet.
        cancel_scope.root_session = self._label
        work = partial(make_message_placeholder, data, {_TOKEN_KEY: token})
        try:
            small = await anyio.to_thread.run_sync(
                _offload, work, data, cancel_scope, "Reading the server's reply", abandon_on_cancel=True
            )
        except CallFailedError as error:
            return message.as_error(error.message)
        finally:
            cancel_scope.cancel("requested")
        if small is None:
            return data.read()
        self._by_token[token] = data
        asyncio.get_running_loop().call_later(UNCLAIMED_REPLY_TTL, self._by_token.pop, token, None)
        return bytes(small)

    def take_reply(self, result: types.Result) -> Payload | None:
        """Return the real reply if `result` is a placeholder, and otherwise None."""
        if (token := (result.meta or {}).get(_TOKEN_KEY)) is None:
            return None
        if (data := self._by_token.pop(str(token), None)) is None:
            raise ValueError("it was not picked up in time.")
        return data


def _offload(work: "partial[Any]", data: Payload, cancel_scope: CancelScope, what: str) -> Any:
    limits = ChildLimits(1024 * MIB if data.size > 4 * MIB else 512 * MIB, 30, 300)
    return run_in_child(work, cancel_scope, what, limits, is_small=data.size <= _SMALL_BYTES)
