"""The guest's main program: it serves one worker at a time, and waits between them."""

from __future__ import annotations

import hmac
import os
import signal
import socket
import time
from collections import deque
from contextlib import suppress

from . import frames, tree
from .jobs import KeeperPool
from .loop import READ, Loop, Timer
from .operations import Operations
from .pipes import Pipe
from .requests import Request, failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HELLO_PATIENCE = 30.0
MAX_HELLO_BYTES = 4096
MAX_UNDELIVERED_EVENTS = 256


class Connection:
    """One stream. Until its hello is accepted it can do nothing else."""

    def __init__(self, server: Server, fd: int) -> None:
        self.requests: dict[int, Request] = {}
        self._server = server
        self._decoder = frames.Decoder(MAX_HELLO_BYTES)
        self._heard_at = time.monotonic()
        self._timer: Timer | None = server.loop.later(HELLO_PATIENCE, self.close)
        self._pipe = Pipe(server.loop, fd, self._on_data)
        self._pipe.on_close = self._on_close

    def send(self, channel: int, message: dict[str, Any]) -> None:
        self._pipe.write(b"".join(frames.encode(channel, message)))

    def close(self) -> None:
        self._pipe.close()

    def _on_data(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        try:
            for channel, payload in self._decoder.feed(data):
                if self._pipe.closed:
                    return
                if self._server.attached is self:
                    self._dispatch(channel, frames.parse(payload))
                else:
                    self._greet(frames.parse(payload))
        except frames.FrameError:
            self.close()

    def _greet(self, hello: dict[str, Any]) -> None:
        refusal = self._server.refusal(hello)
        self.send(frames.CONTROL_CHANNEL, {"kind": "hello", "refusal": refusal})
        if refusal is not None:
            self.close()
            return
        self._stop_timer()
        self._decoder.limit = 8 * frames.MAX_MESSAGE
        self._server.attach(self, hello["fence"])

    def _dispatch(self, channel: int, message: dict[str, Any]) -> None:
        operation = message["op"]
        request = self.requests.get(channel)
        if operation == "ping":
            self.send(frames.CONTROL_CHANNEL, {"kind": "pong"})
        elif operation == "exit":
            self._server.stop()
        elif operation not in ("cancel", "reply"):
            self._start(channel, operation, message["arguments"])
        elif request is not None and operation == "cancel":
            request.on_cancel()
        elif request is not None:
            request.on_reply(message)

    def _start(self, channel: int, operation: str, arguments: dict[str, Any]) -> None:
        def send(message: dict[str, Any], last: bool) -> None:
            self.send(channel, message)
            if last:
                del self.requests[channel]

        request = self.requests[channel] = Request(arguments, send)
        try:
            self._server.operations.by_name[operation](request)
        except Exception as error:
            request.finish(failure(error))
        if self._timer is None:
            self._check_heartbeat()

    def _check_heartbeat(self) -> None:
        """A frozen worker closes no stream, so silence during a request counts as a drop."""
        self._timer = None
        if self.requests:
            left = self._heard_at + self._server.silence_seconds - time.monotonic()
            if left > 0:
                self._timer = self._server.loop.later(left, self._check_heartbeat)
            else:
                self._timer = self._server.loop.later(0.1, self._close_if_silent)

    def _close_if_silent(self) -> None:
        # A turn of the loop has passed, in case it was this process that stood still.
        if time.monotonic() - self._heard_at > self._server.silence_seconds:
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
            request.on_cancel()
        self._server.detach(self)


class Server:
    def __init__(self, bundle: dict[str, Any]) -> None:
        self._settings = settings = bundle["settings"]
        self.loop = Loop()
        self.pool = KeeperPool(self.loop)
        self.operations = Operations(self.pool, bundle, self._announce)
        self.attached: Connection | None = None
        self.silence_seconds: float = settings["silence_seconds"]
        self._fence = 0
        self._undelivered: deque[dict[str, Any]] = deque(maxlen=MAX_UNDELIVERED_EVENTS)
        self._lifetime = self.loop.later(HELLO_PATIENCE, self.stop)
        self._listener = socket.socket(fileno=settings["listener"])
        self._listener.setblocking(False)
        self.loop.watch(self._listener.fileno(), READ, self._accept)

    def refusal(self, hello: dict[str, Any]) -> str | None:
        if not hmac.compare_digest(ascii(hello.get("secret")), ascii(self._settings["secret"])):
            return "secret"
        if hello.get("protocol") != frames.PROTOCOL:
            return "protocol"
        if not isinstance(hello.get("fence"), int) or hello["fence"] < self._fence:
            return "fence"
        return None

    def attach(self, connection: Connection, fence: int) -> None:
        evicted, self.attached = self.attached, connection
        if evicted is not None:
            evicted.close()
        self._fence = fence
        self._lifetime.cancel()
        while self._undelivered:
            self._announce(self._undelivered.popleft())

    def detach(self, connection: Connection) -> None:
        if self.attached is connection:
            self.attached = None
            self._lifetime = self.loop.later(self._settings["linger_seconds"], self.stop)
        elif not self._fence:  # its worker ended before the first hello, so there is nothing to keep
            self.stop()

    def stop(self) -> None:
        self.loop.running = False

    def _accept(self) -> None:
        with suppress(OSError):
            Connection(self, self._listener.accept()[0].detach())

    def _announce(self, event: dict[str, Any]) -> None:
        if self.attached is None:
            self._undelivered.append(event)
        else:
            self.attached.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})


def main(bundle: dict[str, Any]) -> None:
    home = bundle["settings"]["home"]
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 2)
    tree.adopt_orphans()
    tree.prctl(tree.PR_SET_DUMPABLE, 0)  # or a command could reopen the worker's stream through /proc
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    server = Server(bundle)
    try:
        server.loop.run()
    finally:
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, signal.SIG_IGN)
        # The worker hears nothing more: a command that is killed from here on did not end by itself.
        if server.attached is not None:
            for request in server.attached.requests.values():
                request.finished = True
        server.pool.close()
        with suppress(OSError):
            for name in os.listdir(home):
                os.unlink(os.path.join(home, name))
            os.rmdir(home)
        os._exit(0)
