"""The worker's side of an upload or a download: it relays the bytes between the client and the guest."""

from binascii import b2a_base64
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from pydantic import Field

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.guest_connection import Channel, GuestMessage
from hermes_tasks.environments.replies import Base64Bytes, ProtocolError, parse_as
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.protocol.archive import CHUNK_BYTES, WINDOW_BYTES
from hermes_tasks.store.connection import Store
from hermes_tasks.store.transfer_channel import TransferChannel
from hermes_tasks.tools.context import ToolContext

MAX_SILENT_HEARTBEATS = 15
DISCONNECTED_WEIGHT = 4
"""How many silent heartbeats one counts as, if the client was connected and no longer even subscribes."""
_CUT_OFF_MESSAGE = "The transfer was cut off, because its client or the broker went away."


@dataclass(frozen=True)
class TransferPaths:
    """The arguments of an upload or a download."""

    source: str
    destination: str
    name: str

    def __str__(self) -> str:
        return f"{self.source} -> {self.destination}"


class _GuestChunk(Message):
    data: Base64Bytes = Field(b"", max_length=CHUNK_BYTES)
    taken: int = Field(0, ge=0)
    """How many of the client's bytes the guest has consumed."""


class _TransferReply(Message):
    path: Any = ""
    """Not `str`, because pydantic would then refuse a name that is not UTF-8."""
    skipped: list[str] = Field([], max_length=100)


def decode_paths(arguments: dict[str, str]) -> TransferPaths:
    """Decode a transfer's arguments. They are percent-encoded, because a path need not be UTF-8."""
    decoded = {key: unquote(value, errors="surrogateescape") for key, value in arguments.items()}
    return TransferPaths(decoded["source"], decoded["destination"], decoded["name"])


def upload(store: Store, paths: TransferPaths, context: ToolContext) -> dict[str, Any]:
    return _transfer(store, context, "upload", paths.destination, paths.name)


def download(store: Store, paths: TransferPaths, context: ToolContext) -> dict[str, Any]:
    return _transfer(store, context, "download", paths.source, paths.name)


def _transfer(store: Store, context: ToolContext, request: str, path: str, name: str) -> dict[str, Any]:
    """Send the guest that request, relay bytes until it replies, and return the result's value."""
    with context.cancel_scope.child() as cancel_scope, closing(_Relay(store, context, cancel_scope)) as relay:
        reply = relay.run(request, {"path": path, "name": name, "path_rules": context.path_rules})
    return {"path": quote(str(reply.path).encode(errors="surrogateescape")), "skipped": reply.skipped}


class _Relay:
    """Forwards chunks and acknowledgements both ways, and ends a transfer that is cut off or stalled."""

    def __init__(self, store: Store, context: ToolContext, cancel_scope: CancelScope) -> None:
        self._store = store
        self._context = context
        self._cancel_scope = cancel_scope
        self._client: TransferChannel | None = None
        self._failure: CallFailedError | None = None
        # Time is counted in heartbeats, so that a worker that was paused does not blame its client.
        self._silent_heartbeats = 0
        self._stalled_heartbeats = 0
        self._position = 0

    def run(self, request: str, arguments: dict[str, Any]) -> _TransferReply:
        try:
            return self._context.request(
                request, arguments, _TransferReply, until=self._cancel_scope, listener=self._on_guest_message
            )
        except CallFailedError as error:
            if error.code == "cancelled" and self._failure:  # `_fail` has cancelled the request
                raise self._failure from None
            raise

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _on_guest_message(self, message: GuestMessage, channel: Channel) -> None:
        chunk, client = parse_as(_GuestChunk, message), self._client
        if client is None:  # the guest's first message only says that it is ready
            self._guest = channel
            self._client = TransferChannel(self._store.address, self._context.id, "worker")
            self._client.open(self._on_client_message, self._on_heartbeat)
        elif (chunk.data or chunk.taken > client.taken) and not self._cancel_scope.reason:
            is_window_full = client.sent - client.taken_by_peer >= WINDOW_BYTES
            if chunk.taken > client.received or is_window_full:
                raise ProtocolError
            client.send(chunk.data, chunk.taken)

    def _on_client_message(self, client: TransferChannel, data: bytes) -> None:
        self._silent_heartbeats = 0
        if client.is_broken:
            self._fail(CallFailedError("tool_failed", _CUT_OFF_MESSAGE))
        else:
            encoded = b2a_base64(data, newline=False).decode()
            self._guest.send({"op": "reply", "data": encoded, "taken": client.taken_by_peer})

    def _on_heartbeat(self, client: TransferChannel, has_subscriber: bool) -> None:
        self._silent_heartbeats += DISCONNECTED_WEIGHT if client.peer_connected and not has_subscriber else 1
        position = client.taken + client.taken_by_peer
        self._stalled_heartbeats = self._stalled_heartbeats + 1 if position == self._position else 0
        self._position = position
        timeout = self._context.profile.terminal.timeout
        if self._silent_heartbeats > MAX_SILENT_HEARTBEATS:
            self._fail(CallFailedError("tool_failed", _CUT_OFF_MESSAGE))
        elif self._stalled_heartbeats * TIMINGS.transfer_heartbeat_interval > timeout:
            message = f"The transfer stood still for {timeout:g} s, the profile's terminal.timeout."
            self._fail(CallFailedError("timeout", message, reason="time_limit", started=True))

    def _fail(self, failure: CallFailedError) -> None:
        if not self._cancel_scope.reason:
            self._failure = failure
            self._cancel_scope.cancel("requested")
