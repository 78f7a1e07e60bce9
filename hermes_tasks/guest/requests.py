"""One request from the worker, and the ways to answer it."""

from __future__ import annotations

import binascii

from .crashes import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Handler = Callable[["Request"], None]


class RequestError(Exception):
    """The request cannot be done. The message is for the model; `code` is for the worker."""

    def __init__(self, message: str, code: str = "tool_failed", **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.details = details


class Request:
    def __init__(
        self, arguments: dict[str, Any], session_ref: str, send: Callable[[dict[str, Any], bool], None]
    ) -> None:
        self.session_ref = session_ref
        """Which of the sessions that share this environment it comes from."""
        self.arguments = arguments
        self.notices: list[str] = []
        self.finished = False
        self.on_cancel: Callable[[], object] = lambda: None
        self.on_reply: Callable[[dict[str, Any]], object] = lambda _: None
        self.on_finish: Callable[[], object] = lambda: None
        self._send = send

    def send(self, kind: str, **fields: object) -> None:
        if not self.finished:
            self._send({"kind": kind, **fields}, False)

    def done(self, **fields: object) -> None:
        self.finish({"kind": "done", **fields})

    def finish(self, message: dict[str, Any]) -> None:
        if not self.finished:
            self._send({**message, "notices": self.notices}, True)
            self.finished = True
            self.on_finish()


def encode_error(error: Exception) -> dict[str, Any]:
    if isinstance(error, RequestError):
        return {"kind": "failed", "code": error.code, "message": str(error), "details": error.details}
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, BlockingIOError):
        message += ". The environment may be at its limit of processes: kill some."
    failed = {"kind": "failed", "code": "tool_failed", "message": message, "details": {}}
    # The server takes the traceback out, and sends it to the worker's log.
    return failed if isinstance(error, OSError) else {**failed, "traceback": describe(error)}


def run_and_encode(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"kind": "done", **work()}
    except Exception as error:
        return encode_error(error)


def encode_bytes(data: bytes | bytearray) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def decode_bytes(text: str) -> bytes:
    return binascii.a2b_base64(text)
