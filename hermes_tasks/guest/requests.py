"""The `Request` that a handler receives, and the encoding of its replies."""

from __future__ import annotations

import binascii

from .crashes import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Protocol

    Handler = Callable[["Request"], None]

    class _Channels(Protocol):
        """The part of `channels.RequestChannels` that is used through a request."""

        def receive(self, payload: bytes) -> None: ...
        def finish(self, message: dict[str, Any]) -> None: ...
        def cancel(self) -> None: ...


class RequestError(Exception):
    """Fails a request. The model sees the message, and the worker uses `code` as the call's error code.

    `details` become the `value` of the call's result.
    """

    def __init__(self, message: str, code: str = "tool_failed", **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.details = details


class Request:
    """One request from the worker. Its handler sends any number of messages, and then one final message.

    A handler that finishes later sets the callbacks: `on_cancel` runs when the worker cancels the request or
    stays away, `on_reply` when the worker sends a `reply` on the request's channel, and `on_finish` after
    the final message. Each function in `on_attach` runs when a worker attaches, with that worker's offsets.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        session_ref: str,
        send: Callable[[dict[str, Any], bool], None],
        send_packets: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self.session_ref = session_ref
        """Identifies the session that sent the request. Several sessions can share an environment."""
        self.arguments = arguments
        self.notices: list[str] = []
        self.finished = False
        self.is_cancelled = False
        self.is_attached = True
        """False while no worker receives its messages, which are then dropped."""
        self.channels: _Channels | None = None
        """Set by `channels.open_channels`."""
        self.on_attach: list[Callable[[dict[str, Any]], object]] = []
        self.on_cancel: Callable[[], object] = lambda: None
        self.on_reply: Callable[[dict[str, Any]], object] = lambda _: None
        self.on_finish: Callable[[], object] = lambda: None
        self._send = send
        self._send_packets = send_packets

    def cancel(self) -> None:
        """Tell the handler to stop. A final message still follows."""
        self.is_cancelled = True
        if self.channels is not None:
            self.channels.cancel()
        self.on_cancel()

    def send(self, kind: str, **fields: object) -> None:
        """Send an intermediate message, such as live output."""
        if not self.finished:
            self._send({"kind": kind, **fields}, False)

    def send_again(self, kind: str, **fields: object) -> None:
        """Send an intermediate message from `on_attach`, even if the request has finished since."""
        self._send({"kind": kind, **fields}, False)

    def send_packets(self, payload: bytes) -> None:
        if not self.finished:
            self._send_packets(payload)

    def done(self, **fields: object) -> None:
        """Finish the request successfully, with `fields` as the reply."""
        self.finish({"kind": "done", **fields})

    def finish(self, message: dict[str, Any]) -> None:
        """Send the final message, after any bytes on the request's channels. Later calls do nothing."""
        if self.channels is None:
            self.send_final(message)
        else:
            self.channels.finish(message)

    def send_final(self, message: dict[str, Any]) -> None:
        """Send the final message now, with the notices. Handlers call `finish` instead."""
        if not self.finished:
            self._send({**message, "notices": self.notices}, True)
            self.finished = True
            self.on_finish()


def encode_error(error: Exception) -> dict[str, Any]:
    """Return the `failed` message for an exception."""
    if isinstance(error, RequestError):
        return {"kind": "failed", "code": error.code, "message": str(error), "details": error.details}
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, BlockingIOError):
        message += ". The environment may be at its limit of processes: kill some."
    failed = {"kind": "failed", "code": "tool_failed", "message": message, "details": {}}
    # An unexpected exception is a bug. The connection removes the traceback and sends it to the worker's log.
    return failed if isinstance(error, OSError) else {**failed, "traceback": describe(error)}


def run_and_encode(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `work`, and return its result as a `done` message or its exception as a `failed` message."""
    try:
        return {"kind": "done", **work()}
    except Exception as error:
        return encode_error(error)


def encode_bytes(data: bytes | bytearray) -> str:
    """Return `data` in base64, which is how bytes travel inside JSON."""
    return binascii.b2a_base64(data, newline=False).decode()


def decode_bytes(text: str) -> bytes:
    return binascii.a2b_base64(text)
