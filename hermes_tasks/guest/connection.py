"""The guest's end of the stream to a worker: the handshake, and the dispatch of requests to handlers."""

from __future__ import annotations

import select
import socket
import time
from contextlib import suppress

from ..protocol import frames
from .loop import READ, Timer
from .pipes import Pipe, discard
from .requests import Request, RequestError, encode_error
from .server import HELLO_TIMEOUT, GuestServer
from .services import ServiceChannels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLOSE_TIMEOUT = 5
MAX_HELLO_BYTES = 4096


def accept_connections(server: GuestServer, listener_fd: int) -> None:
    """Create a `WorkerConnection` for each worker that connects to the listening socket."""
    listener = socket.socket(fileno=listener_fd)
    listener.setblocking(False)

    def accept() -> None:
        with suppress(OSError):
            WorkerConnection(server, listener.accept()[0].detach())

    server.loop.watch(listener_fd, READ, accept)


class WorkerConnection:
    """One connection from a worker. It accepts only a hello until the handshake has succeeded.

    Each request has its own channel. When the connection closes, its open requests are cancelled.
    """

    def __init__(self, server: GuestServer, fd: int) -> None:
        self.requests: dict[int, Request] = {}
        self.services = ServiceChannels(server.loop, self.send, self.send_packets)
        self._server = server
        self._decoder = frames.MessageDecoder(MAX_HELLO_BYTES)
        self._last_received_at = time.monotonic()
        self._timer: Timer | None = server.loop.call_later(HELLO_TIMEOUT, self.close)
        self._pipe = Pipe(server.loop, fd, self._on_data)
        self._pipe.on_close = self._on_close

    def send(self, channel: int, message: dict[str, Any]) -> None:
        self._pipe.write(b"".join(frames.encode(channel, message)))

    def send_packets(self, channel: int, payload: bytes) -> None:
        self._pipe.write(frames.encode_packets(channel, payload))

    def close(self) -> None:
        self._pipe.close()

    def report_crash(self, text: str) -> bool:
        """Send a crash report, and return whether the worker acknowledged it by closing the stream."""
        if self._pipe.closed:
            return False
        self.send(frames.CONTROL_CHANNEL, {"kind": "event", "type": "guest_crash", "text": text})
        # Exiting would stop a container, and with it the stdio proxy that still has to forward the report.
        return self.wait_for_close()

    def wait_for_close(self) -> bool:
        """Block until the worker closes the stream, ignoring what it sends. Return False if it does not."""
        deadline = time.monotonic() + CLOSE_TIMEOUT
        self._pipe.on_close, self._pipe.on_data = None, discard
        self._pipe.flush_blocking(deadline)
        while not self._pipe.closed and (left := deadline - time.monotonic()) > 0:
            select.select([self._pipe.fd], [], [], left)
            self._pipe.drain()
        return self._pipe.closed

    def _on_data(self, data: bytes) -> None:
        self._last_received_at = time.monotonic()
        try:
            for channel, payload in self._decoder.feed(data):
                if self._pipe.closed:
                    return
                if self._server.attached is self:
                    self._handle_message(channel, payload)
                else:
                    self._handshake(frames.parse(payload))
        except frames.FrameError:
            self.close()

    def _handshake(self, hello: dict[str, Any]) -> None:
        refusal = self._server.check_hello(hello)
        secrets = self._server.secrets if refusal is None else {}
        reply = {"refusal": refusal, "secrets": secrets, "code_digest": self._server.settings["code_digest"]}
        self.send(frames.CONTROL_CHANNEL, {"kind": "hello", **reply})
        if refusal is not None:
            self.close()
            return
        self._stop_timer()
        self._decoder.limit = 8 * frames.MAX_MESSAGE_BYTES
        self._decoder.on_packets = self._handle_packets
        self._server.attach(self, hello["fencing_token"])

    def _handle_packets(self, channel: int, payload: bytes) -> None:
        request = self.requests.get(channel)
        if request is None:
            self.services.receive(channel, payload)
        elif request.channels is not None:
            request.channels.receive(payload)

    def _handle_message(self, channel: int, payload: bytes) -> None:
        """Dispatch one message. A malformed message gets an error, and affects no other request."""
        try:
            self._dispatch(channel, frames.parse(payload))
        except (frames.FrameError, RequestError) as error:
            self._server.report_error(f"It refused a message: {error}.")
            if channel != frames.CONTROL_CHANNEL and channel not in self.requests:
                refusal = RequestError(f"The environment refused the request: {error}.")
                self.send(channel, {**encode_error(refusal), "notices": []})

    def _dispatch(self, channel: int, message: dict[str, Any]) -> None:
        name = message.get("op")
        arguments = message.get("arguments")
        session_ref = message.get("session_ref")
        request = self.requests.get(channel)
        if name == "ping":
            self.send(frames.CONTROL_CHANNEL, {"kind": "pong"})
        elif name == "cancel":
            if request is not None:
                request.cancel()
        elif name == "close":
            self.services.end(channel)
        elif name == "reply":
            if request is not None:
                self._pass_reply(request, message)
        elif not isinstance(name, str) or name not in self._server.handlers:
            raise RequestError(f"it has no request {name!r:.100}")
        elif not (isinstance(arguments, dict) and isinstance(session_ref, str)):
            raise RequestError(f"{name} needs arguments and a session_ref")
        elif request is not None or channel == frames.CONTROL_CHANNEL:
            raise RequestError(f"the channel of {name} is in use")
        else:
            self._start_request(channel, name, arguments, session_ref)

    def _pass_reply(self, request: Request, message: dict[str, Any]) -> None:
        try:
            request.on_reply(message)
        except Exception as error:  # otherwise, whatever waits for this reply would wait forever
            request.finish(encode_error(error))
            request.cancel()

    def _start_request(self, channel: int, name: str, arguments: dict[str, Any], session_ref: str) -> None:
        """Create the `Request`, and call its handler from the table in `handlers.py`."""

        def send(message: dict[str, Any], is_last: bool) -> None:
            if "traceback" in message:
                self._server.report_error(message.pop("traceback"))
            self.send(channel, message)
            if is_last:
                del self.requests[channel]
                if name not in ("activity", "linger"):  # housekeeping must not reset the idle time
                    self._server.last_used_at = time.monotonic()

        request = Request(arguments, session_ref, send, lambda payload: self.send_packets(channel, payload))
        self.requests[channel] = request
        try:
            self._server.handlers[name](request)
        except Exception as error:
            request.finish(encode_error(error))
        if self._timer is None:
            self._check_heartbeat()

    def _check_heartbeat(self) -> None:
        """Close the connection if the worker stops pinging during a request.

        A frozen worker keeps its socket open, so silence is the only sign.
        """
        self._timer = None
        if self.requests:
            left = self._last_received_at + self._server.silence_timeout - time.monotonic()
            if left > 0:
                self._timer = self._server.loop.call_later(left, self._check_heartbeat)
            else:
                self._timer = self._server.loop.call_later(0.1, self._close_if_silent)

    def _close_if_silent(self) -> None:
        # The event loop has had a chance to read by now, in case it was the guest that was frozen.
        if time.monotonic() - self._last_received_at > self._server.silence_timeout:
            self.close()
        else:
            self._check_heartbeat()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_close(self) -> None:
        self._stop_timer()
        for request in list(self.requests.values()):
            request.cancel()
        self.services.close()
        self._server.detach(self)
