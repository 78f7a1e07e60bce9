"""The guest's server: it serves one worker at a time, and waits for the next when that worker goes."""

from __future__ import annotations

import hmac
import time
from collections import deque

from ..protocol import frames
from . import crashes
from .executions import ExecutionTable
from .job_runner import JobRunner
from .loop import Timer
from .processes import FINISHED_PROCESS_TTL, MAX_PROCESSES
from .requests import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    from .requests import Handler
    from .services import ServiceChannels

    class _Connection(Protocol):
        """The part of `connection.WorkerConnection` that is used through the server."""

        requests: dict[int, Request]
        services: ServiceChannels

        def send(self, channel: int, message: dict[str, Any]) -> None: ...
        def report_crash(self, text: str) -> bool: ...
        def wait_for_close(self) -> bool: ...
        def close(self) -> None: ...


HELLO_TIMEOUT = 30.0
MAX_UNDELIVERED_EVENTS = 256


class GuestServer:
    """Decides which worker is attached, delivers events to that worker, and stops when no worker comes.

    The server outlives each connection. While no worker is attached, background processes keep running,
    events are buffered, and a timer ends the guest after `settings["linger_seconds"]`, once it has no
    execution left.
    """

    _exit_timer: Timer

    def __init__(self, runner: JobRunner, settings: dict[str, Any]) -> None:
        self.runner = runner
        self.loop = runner.loop
        self.settings = settings
        self.handlers: dict[str, Handler] = {}
        self.executions = ExecutionTable(self.loop)
        self.attached: _Connection | None = None
        self.service_listeners: dict[int, str] = {}
        """The service behind each socket that a `listen` request has opened, by descriptor."""
        self.fencing_token = 0
        """The token of the latest worker to attach. A worker with a lower token is refused."""
        self.secrets: dict[str, str] = {}
        """Maps each secret's value to its name, so that a later worker can mask it too."""
        self.last_used_at = time.monotonic()
        self.silence_timeout: float = settings["silence_seconds"]
        self._undelivered: deque[dict[str, Any]] = deque(maxlen=MAX_UNDELIVERED_EVENTS)
        self._sent_exits: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_PROCESSES)

    @property
    def is_busy(self) -> bool:
        """Whether a job runs, or a call has an execution."""
        return self.runner.busy or bool(self.executions.call_ids)

    def start(self, handlers: dict[str, Handler]) -> None:
        """Install the request handlers, and start waiting for the first worker's hello."""
        self.handlers = handlers
        self.runner.cpu_meter.send_event = self._send_cpu_time
        linger = self.settings["linger_seconds"] if self.fencing_token else 0  # it has replaced another guest
        self._exit_timer = self.loop.call_later(max(HELLO_TIMEOUT, linger), self.stop)

    def check_hello(self, hello: dict[str, Any]) -> str | None:
        """Return the name of the first field that is not acceptable, or None if the worker may attach."""
        if not hmac.compare_digest(ascii(hello.get("secret")), ascii(self.settings["secret"])):
            return "secret"
        if hello.get("protocol") != frames.PROTOCOL:
            return "protocol"
        if not isinstance(hello.get("fencing_token"), int) or hello["fencing_token"] < self.fencing_token:
            return "fencing_token"
        return None

    def attach(self, connection: _Connection, fencing_token: int) -> None:
        """Make `connection` the attached one, close the previous one, and send the pending events."""
        evicted, self.attached = self.attached, connection
        if evicted is not None:
            evicted.close()
        self.fencing_token = fencing_token
        self._exit_timer.cancel()
        self.executions.on_empty = lambda: None
        # The previous worker may have died before it stored these events. Redis ignores duplicates.
        for sent_at, event in self._sent_exits:
            if time.monotonic() - sent_at < FINISHED_PROCESS_TTL:
                connection.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
        while self._undelivered:
            self.emit_event(self._undelivered.popleft())

    def detach(self, connection: _Connection) -> None:
        """Handle the end of a connection, whether or not it was ever attached."""
        if self.attached is connection:
            self.attached = None
            self._exit_timer = self.loop.call_later(self.settings["linger_seconds"], self._stop_when_idle)
        elif not self.fencing_token:  # no worker has ever attached, so there is no state worth keeping
            self.stop()

    def stop(self) -> None:
        self.loop.running = False

    def _stop_when_idle(self) -> None:
        if self.executions.call_ids:
            self.executions.on_empty = self.stop
        else:
            self.stop()

    def kill_all_jobs(self, keep_open: Request | None = None) -> None:
        """Kill every job. No open request is answered afterwards, except `keep_open`."""
        # A reply would report a killed command as though it had ended by itself.
        if self.attached is not None:
            for request in self.attached.requests.values():
                request.finished = request is not keep_open
        self.executions.discard_all()
        self.runner.close()

    def emit_event(self, event: dict[str, Any]) -> None:
        """Send an event to the attached worker, or buffer it for the next worker."""
        if self.attached is None:
            self._undelivered.append(event)
        else:
            self.attached.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
            if event["type"] == "process_exited":
                self._sent_exits.append((time.monotonic(), event))

    def _send_cpu_time(self, total_ms: int) -> bool:
        """Return whether a worker was sent the total. It is not buffered, since a later one replaces it."""
        if self.attached is not None:
            self.emit_event({"type": "cpu_time", "cpu_ms": total_ms})
        return self.attached is not None

    def report_error(self, text: str) -> None:
        """Have a worker write `text` to its log."""
        self.emit_event({"type": "guest_error", "text": self.redact_secrets(text)})

    def redact_secrets(self, text: str) -> str:
        return crashes.redact_secrets(text, [self.settings["secret"], *self.secrets])
