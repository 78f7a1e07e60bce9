"""The guest's server: it accepts workers' connections, and serves one worker at a time."""

from __future__ import annotations

import hmac
import socket
import time
from collections import deque
from contextlib import suppress

from ..protocol import frames
from . import crashes
from .connection import HELLO_TIMEOUT, WorkerConnection
from .jobs import JobRunner
from .loop import READ, Timer
from .processes import FINISHED_PROCESS_TTL, MAX_PROCESSES
from .requests import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .requests import Handler

MAX_UNDELIVERED_EVENTS = 256


class GuestServer:
    """Decides which worker is attached, delivers events to that worker, and stops when no worker comes.

    The server outlives each connection. While no worker is attached, background processes keep running,
    events are buffered, and a timer ends the guest after `settings["linger_seconds"]`.
    """

    _listener: socket.socket
    _exit_timer: Timer

    def __init__(self, runner: JobRunner, settings: dict[str, Any]) -> None:
        self.runner = runner
        self.loop = runner.loop
        self.settings = settings
        self.handlers: dict[str, Handler] = {}
        self.attached: WorkerConnection | None = None
        self.fencing_token = 0
        """The token of the latest worker to attach. A worker with a lower token is refused."""
        self.secrets: dict[str, str] = {}
        """The name of each secret, by value. A later worker masks these even if it no longer has them."""
        self.last_used_at = time.monotonic()
        self.silence_timeout: float = settings["silence_seconds"]
        self._undelivered: deque[dict[str, Any]] = deque(maxlen=MAX_UNDELIVERED_EVENTS)
        self._sent_exits: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_PROCESSES)

    def listen(self, handlers: dict[str, Handler]) -> None:
        """Start accepting connections, whose requests go to `handlers`."""
        self.handlers = handlers
        self._exit_timer = self.loop.call_later(HELLO_TIMEOUT, self.stop)
        self._listener = socket.socket(fileno=self.settings["listener"])
        self._listener.setblocking(False)
        self.loop.watch(self._listener.fileno(), READ, self._accept)

    def check_hello(self, hello: dict[str, Any]) -> str | None:
        """Return the name of the first field that is not acceptable, or None if the worker may attach."""
        if not hmac.compare_digest(ascii(hello.get("secret")), ascii(self.settings["secret"])):
            return "secret"
        if hello.get("protocol") != frames.PROTOCOL:
            return "protocol"
        if not isinstance(hello.get("fencing_token"), int) or hello["fencing_token"] < self.fencing_token:
            return "fencing_token"
        return None

    def attach(self, connection: WorkerConnection, fencing_token: int) -> None:
        """Make `connection` the attached one, close the previous one, and send the pending events."""
        evicted, self.attached = self.attached, connection
        if evicted is not None:
            evicted.close()
        self.fencing_token = fencing_token
        self._exit_timer.cancel()
        # The previous worker may have died before it stored these events. Redis ignores duplicates.
        for sent_at, event in self._sent_exits:
            if time.monotonic() - sent_at < FINISHED_PROCESS_TTL:
                connection.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
        while self._undelivered:
            self.emit_event(self._undelivered.popleft())

    def detach(self, connection: WorkerConnection) -> None:
        """Handle the end of a connection, whether or not it was ever attached."""
        if self.attached is connection:
            self.attached = None
            self._exit_timer = self.loop.call_later(self.settings["linger_seconds"], self.stop)
        elif not self.fencing_token:  # no worker has ever attached, so there is no state worth keeping
            self.stop()

    def stop(self) -> None:
        self.loop.running = False

    def kill_all_jobs(self, keep_open: Request | None = None) -> None:
        """Kill every job. No open request is answered afterwards, except `keep_open`."""
        # A reply would report a killed command as though it had ended by itself.
        if self.attached is not None:
            for request in self.attached.requests.values():
                request.finished = request is not keep_open
        self.runner.close()

    def emit_event(self, event: dict[str, Any]) -> None:
        """Send an event to the attached worker, or buffer it for the next worker."""
        if self.attached is None:
            self._undelivered.append(event)
        else:
            self.attached.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
            if event["type"] == "process_exited":
                self._sent_exits.append((time.monotonic(), event))

    def report_error(self, text: str) -> None:
        """Have a worker write `text` to its log."""
        self.emit_event({"type": "guest_error", "text": self.redact_secrets(text)})

    def redact_secrets(self, text: str) -> str:
        return crashes.redact_secrets(text, [self.settings["secret"], *self.secrets])

    def _accept(self) -> None:
        with suppress(OSError):
            WorkerConnection(self, self._listener.accept()[0].detach())
