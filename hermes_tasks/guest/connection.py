"""The guest's end of the stream to a worker: the handshake, and the dispatch of requests to handlers."""

from __future__ import annotations

import select
import socket
import time
from contextlib import suppress

from ..protocol import frames
from .executions import Execution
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
MAX_LISTED_CALLS = 1000
_HOUSEKEEPING = ("activity", "linger", "export_shells", "scan_tree")
"""The requests that do not reset the idle time."""


def accept_connections(server: GuestServer, listener_fd: int) -> None:
    """Create a `WorkerConnection` for each worker that connects to the listening socket."""
    listener = socket.socket(fileno=listener_fd)
    listener.setblocking(False)

    def accept() -> None:
        with suppress(OSError):
            WorkerConnection(server, listener.accept()[0].detach())

    server.loop.watch(listener_fd, READ, accept)


def _enlarge_send_buffer(fd: int) -> None:
    """Make room for a whole frame of packets, which can then be sent with one write."""
    with suppress(OSError), socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as stream:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.MAX_PACKETS_FRAME_BYTES)


class RequestOutlet:
    """Sends one request's messages on its channel, until the last one or until it is closed."""

    def __init__(self, server: GuestServer, connection: WorkerConnection, channel: int, name: str) -> None:
        self.connection = connection
        self._server = server
        self._channel = channel
        self._name = name

    def send(self, message: dict[str, Any], is_last: bool) -> None:
        if "traceback" in message:
            self._server.report_error(message.pop("traceback"))
        if is_last and self._channel in self.connection.executions:
            message = {**message, "cpu_ms": self._server.runner.cpu_meter.take_report()}
        self.connection.send(self._channel, message)
        if is_last:
            self.close()
            if self._name not in _HOUSEKEEPING:
                self._server.last_used_at = time.monotonic()

    def send_packets(self, payload: bytes) -> None:
        self.connection.send_packets(self._channel, payload)

    def close(self) -> None:
        self.connection.requests.pop(self._channel, None)
        self.connection.executions.pop(self._channel, None)


class WorkerConnection:
    """One connection from a worker. It accepts only a hello until the handshake has succeeded.

    Each request has its own channel. When the connection closes, its executions wait for another worker, and
    its other open requests are cancelled.
    """

    def __init__(self, server: GuestServer, fd: int) -> None:
        self.requests: dict[int, Request] = {}
        self.executions: dict[int, Execution] = {}
        """Those of the open requests that are executions, by channel."""
        self.services = ServiceChannels(server.loop, self.send, self.send_packets)
        self._server = server
        self._decoder = frames.MessageDecoder(MAX_HELLO_BYTES)
        self._last_received_at = time.monotonic()
        self._timer: Timer | None = server.loop.call_later(HELLO_TIMEOUT, self.close)
        _enlarge_send_buffer(fd)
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
        reply = {"refusal": refusal, "code_digest": self._server.settings["code_digest"]}
        if refusal is None:
            reply.update(
                secrets=self._server.secrets, calls=self._server.executions.call_ids[:MAX_LISTED_CALLS]
            )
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
        except (frames.FrameError, RequestError, KeyError, TypeError) as error:
            self._server.report_error(f"It refused a message: {error}.")
            if channel != frames.CONTROL_CHANNEL and channel not in self.requests:
                refusal = RequestError(f"The environment refused the request: {error}.")
                self.send(channel, {**encode_error(refusal), "notices": []})

    def _dispatch(self, channel: int, message: dict[str, Any]) -> None:
        name = message.get("op")
        request, execution = self.requests.get(channel), self.executions.get(channel)
        for call_id in message.get("forget", ()):
            self._server.executions.forget(call_id)
        if name == "ping":
            self.send(frames.CONTROL_CHANNEL, {"kind": "pong"})
        elif name == "cancel":
            if execution is not None:
                execution.stop(message.get("reason", "requested"))
            elif request is not None:
                request.cancel()
        elif name == "deadline":
            if execution is not None:
                execution.set_deadline(message["deadline"])
        elif name == "close":
            self.services.end(channel)
        elif name == "reply":
            if request is not None:
                self._pass_reply(request, message)
        else:
            self._open_channel(channel, name, message)

    def _open_channel(self, channel: int, name: object, message: dict[str, Any]) -> None:
        arguments, session_ref = message.get("arguments"), message.get("session_ref")
        if not isinstance(name, str) or (name != "attach" and name not in self._server.handlers):
            raise RequestError(f"it has no request {name!r:.100}")
        if name != "attach" and not (isinstance(arguments, dict) and isinstance(session_ref, str)):
            raise RequestError(f"{name} needs arguments and a session_ref")
        if channel in self.requests or channel == frames.CONTROL_CHANNEL:
            raise RequestError(f"the channel of {name} is in use")
        outlet = RequestOutlet(self._server, self, channel, name)
        if name == "attach":
            self._attach(channel, outlet, message["id"], message["offsets"])
        else:
            self._start_request(channel, outlet, name, message)
        if self._timer is None:
            self._check_heartbeat()

    def _pass_reply(self, request: Request, message: dict[str, Any]) -> None:
        try:
            request.on_reply(message)
        except Exception as error:  # otherwise, whatever waits for this reply would wait forever
            request.finish(encode_error(error))
            request.cancel()

    def _start_request(self, channel: int, outlet: RequestOutlet, name: str, message: dict[str, Any]) -> None:
        """Create the `Request`, and call its handler from the table in `handlers.py`."""
        execution = (
            self._server.executions.add(message["execution"], outlet) if "execution" in message else None
        )
        sender = execution or outlet
        request = Request(message["arguments"], message["session_ref"], sender.send, sender.send_packets)
        self.requests[channel] = request
        if execution is not None:
            execution.request, self.executions[channel] = request, execution
        try:
            self._server.handlers[name](request)
        except Exception as error:
            request.finish(encode_error(error))

    def _attach(
        self, channel: int, outlet: RequestOutlet, execution_id: str, offsets: dict[str, int]
    ) -> None:
        """Continue an execution on a channel. This never starts anything."""
        table = self._server.executions
        execution = table.take_call(execution_id, self).get(execution_id)
        if execution is None:
            outlet.send({"kind": "abandoned" if table.was_dropped(execution_id) else "unknown"}, True)
            return
        self.requests[channel], self.executions[channel] = execution.request, execution
        try:
            execution.attach(outlet, offsets)
        except ValueError as error:  # a message is too large
            execution.detach()
            outlet.send({**encode_error(error), "notices": []}, True)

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
        self._server.executions.on_disconnect(self)
        for request in list(self.requests.values()):
            request.cancel()
        self.services.close()
        self._server.detach(self)
