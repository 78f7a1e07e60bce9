"""An upload or a download, from the worker, which relays its bytes between the client and the guest."""

import json
from binascii import b2a_base64
from contextlib import closing
from typing import Any
from urllib.parse import quote, unquote

from pydantic import Field

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.guest_connection import Channel, GuestMessage
from hermes_tasks.environments.replies import Base64Bytes, ProtocolError, parse_as
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.execution.sanitize import sanitize_result
from hermes_tasks.model.result import CallFailedError, Message, Result
from hermes_tasks.protocol.archive import CHUNK_BYTES, WINDOW_BYTES
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store
from hermes_tasks.store.transfer_channel import HEARTBEAT_INTERVAL, TransferChannel
from hermes_tasks.tools.context import ToolContext

MAX_SILENT_BEATS = 15
UNHEARD_BEAT = 4
"""What a beat counts for if a client that was there no longer even listens."""
_PLAN_MODE = "The session is in plan mode, in which nothing is written to its environment."
_CUT_OFF = "The transfer was cut off, because its client or the broker went away."


class _Moved(Message):
    data: Base64Bytes = Field(b"", max_length=CHUNK_BYTES)
    taken: int = Field(0, ge=0)


class _Done(Message):
    path: Any = ""
    """Not `str`, for which pydantic would refuse a name that is not UTF-8."""
    skipped: list[str] = Field([], max_length=100)


def transfer(
    store: Store, claimed: ClaimedCall, context: ToolContext, recorder: CallRecorder, *, plan_mode: bool
) -> Result:
    """It is the gateway's act and not a model's, so it passes no gate. Its paths come percent-encoded."""
    asked = {key: unquote(it, errors="surrogateescape") for key, it in json.loads(claimed.arguments).items()}
    is_refused = plan_mode and claimed.operation == "upload"
    recorder.ending = facts = {
        "id": context.id,
        "tool": claimed.tool,
        "summary": shorten(context.mask(f"{asked['source']} -> {asked['destination']}"), 300),
        "backend": context.profile.terminal.backend,
        "decision": "deny" if is_refused else "allow",
    }
    recorder.note({**facts}, at_once=True)
    path = asked["destination" if claimed.operation == "upload" else "source"]
    try:
        if is_refused:
            raise CallFailedError("blocked", _PLAN_MODE, started=False)
        with context.cancel_scope.child() as limit, closing(_Relay(store, context, limit)) as relay:
            done = relay.run(
                claimed.operation, {"path": path, "name": asked["name"], "path_rules": context.fence}
            )
        copy = quote(str(done.path).encode(errors="surrogateescape"))
        result = Result(status="ok", value={"path": copy, "skipped": done.skipped})
    except CallFailedError as error:
        result = error.result()
    if result.status == "denied":
        facts["decision"] = "deny"
    return sanitize_result(result, context)


class _Relay:
    def __init__(self, store: Store, context: ToolContext, limit: CancelScope) -> None:
        self._store = store
        self._context = context
        self._limit = limit
        self._transfer_channel: TransferChannel | None = None
        self._failure: CallFailedError | None = None
        # Counted in beats, so that a worker that stood still does not blame its client.
        self._silent_beats = self._still_beats = self._position = 0

    def run(self, operation: str, arguments: dict[str, Any]) -> _Done:
        try:
            return self._context.request(
                operation, arguments, _Done, until=self._limit, listener=self._from_guest
            )
        except CallFailedError as error:
            raise (self._failure if error.code == "cancelled" and self._failure else error) from None

    def close(self) -> None:
        if self._transfer_channel is not None:
            self._transfer_channel.close()

    def _from_guest(self, message: GuestMessage, channel: Channel) -> None:
        moved, transfer_channel = parse_as(_Moved, message), self._transfer_channel
        if transfer_channel is None:  # its first message only says that it is ready
            self._channel = channel
            self._transfer_channel = TransferChannel(self._store.address, self._context.id, "worker")
            self._transfer_channel.open(self._from_client, self._on_beat)
        elif (moved.data or moved.taken > transfer_channel.taken) and not self._limit.reason:
            if (
                moved.taken > transfer_channel.received
                or transfer_channel.sent - transfer_channel.taken_by_peer >= WINDOW_BYTES
            ):
                raise ProtocolError
            transfer_channel.send(moved.data, moved.taken)

    def _from_client(self, transfer_channel: TransferChannel, data: bytes) -> None:
        self._silent_beats = 0
        if transfer_channel.is_broken:
            self._fail(CallFailedError("tool_failed", _CUT_OFF))
        else:
            packed = b2a_base64(data, newline=False).decode()
            self._channel.send({"op": "reply", "data": packed, "taken": transfer_channel.taken_by_peer})

    def _on_beat(self, transfer_channel: TransferChannel, is_heard: bool) -> None:
        self._silent_beats += UNHEARD_BEAT if transfer_channel.peer_connected and not is_heard else 1
        position, patience = (
            transfer_channel.taken + transfer_channel.taken_by_peer,
            self._context.profile.terminal.timeout,
        )
        self._still_beats = self._still_beats + 1 if position == self._position else 0
        self._position = position
        if self._silent_beats > MAX_SILENT_BEATS:
            self._fail(CallFailedError("tool_failed", _CUT_OFF))
        elif self._still_beats * HEARTBEAT_INTERVAL > patience:
            message = f"The transfer stood still for {patience:g} s, the profile's terminal.timeout."
            self._fail(CallFailedError("timeout", message, reason="time_limit", started=True))

    def _fail(self, failure: CallFailedError) -> None:
        if not self._limit.reason:
            self._failure = failure
            self._limit.cancel("requested")
