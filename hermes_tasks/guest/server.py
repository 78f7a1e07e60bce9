"""The guest's main program: it serves one worker at a time, and waits between them."""

from __future__ import annotations

import hmac
import json
import os
import select
import signal
import socket
import time
from collections import deque
from contextlib import suppress

from ..protocol import frames, process_tree
from ..protocol.folders import make_folders, remove_tree
from . import crashes
from .handlers import RequestHandlers
from .jobs import JobRunner
from .loop import READ, EventLoop, Timer
from .pipes import Pipe
from .processes import FINISHED_PROCESS_TTL, MAX_PROCESSES
from .requests import Request, RequestError, encode_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

START_ERROR_TIMEOUT = 5
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
HELLO_TIMEOUT = 30.0
CRASH_REPORT_TIMEOUT = 5
MAX_HELLO_BYTES = 4096
MAX_UNDELIVERED_EVENTS = 256


class WorkerConnection:
    """One stream. Until its hello is accepted it can do nothing else."""

    def __init__(self, server: GuestServer, fd: int) -> None:
        self.requests: dict[int, Request] = {}
        self._server = server
        self._decoder = frames.MessageDecoder(MAX_HELLO_BYTES)
        self._last_received_at = time.monotonic()
        self._timer: Timer | None = server.loop.call_later(HELLO_TIMEOUT, self.close)
        self._pipe = Pipe(server.loop, fd, self._on_data)
        self._pipe.on_close = self._on_close

    def send(self, channel: int, message: dict[str, Any]) -> None:
        self._pipe.write(b"".join(frames.encode(channel, message)))

    def close(self) -> None:
        self._pipe.close()

    def report_crash(self, text: str) -> bool:
        """Says whether the worker has heard it, which it shows by closing the stream."""
        if self._pipe.closed:
            return False
        deadline = time.monotonic() + CRASH_REPORT_TIMEOUT
        self._pipe.on_close, self._pipe.on_data = None, len
        self.send(frames.CONTROL_CHANNEL, {"kind": "event", "type": "guest_crash", "text": text})
        self._pipe.flush_blocking(deadline)
        # A container ends with this process, and with it the bridge that has yet to pass the report on.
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
                    self._receive(channel, payload)
                else:
                    self._handshake(frames.parse(payload))
        except frames.FrameError:
            self.close()

    def _handshake(self, hello: dict[str, Any]) -> None:
        refusal = self._server.refusal(hello)
        secrets = self._server.secrets if refusal is None else {}
        self.send(frames.CONTROL_CHANNEL, {"kind": "hello", "refusal": refusal, "secrets": secrets})
        if refusal is not None:
            self.close()
            return
        self._stop_timer()
        self._decoder.limit = 8 * frames.MAX_MESSAGE_BYTES
        self._server.attach(self, hello["fencing_token"])

    def _receive(self, channel: int, payload: bytes) -> None:
        """A message that makes no sense gets an error, and disturbs nothing that is running."""
        try:
            self._dispatch(channel, frames.parse(payload))
        except (frames.FrameError, RequestError) as error:
            self._server.report_error(f"It refused a message: {error}.")
            if channel != frames.CONTROL_CHANNEL and channel not in self.requests:
                refusal = RequestError(f"The environment refused the request: {error}.")
                self.send(channel, {**encode_error(refusal), "notices": []})

    def _dispatch(self, channel: int, message: dict[str, Any]) -> None:
        operation, arguments, session_ref = (message.get(it) for it in ("op", "arguments", "session_ref"))
        request = self.requests.get(channel)
        if operation == "ping":
            self.send(frames.CONTROL_CHANNEL, {"kind": "pong"})
        elif operation == "cancel":
            if request is not None:
                request.on_cancel()
        elif operation == "reply":
            if request is not None:
                self._pass_reply(request, message)
        elif not isinstance(operation, str) or operation not in self._server.operations:
            raise RequestError(f"it has no operation {operation!r:.100}")
        elif not (isinstance(arguments, dict) and isinstance(session_ref, str)):
            raise RequestError(f"{operation} needs arguments and a session_ref")
        elif request is not None or channel == frames.CONTROL_CHANNEL:
            raise RequestError(f"the channel of {operation} is in use")
        else:
            self._start(channel, operation, arguments, session_ref)

    def _pass_reply(self, request: Request, message: dict[str, Any]) -> None:
        try:
            request.on_reply(message)
        except Exception as error:  # what waits for the reply would wait for ever
            request.finish(encode_error(error))
            request.on_cancel()

    def _start(self, channel: int, operation: str, arguments: dict[str, Any], session_ref: str) -> None:
        def send(message: dict[str, Any], last: bool) -> None:
            if "traceback" in message:
                self._server.report_error(message.pop("traceback"))
            self.send(channel, message)
            if last:
                del self.requests[channel]
                if operation not in ("activity", "linger"):
                    self._server.used_at = time.monotonic()

        request = self.requests[channel] = Request(arguments, session_ref, send)
        try:
            self._server.operations[operation](request)
        except Exception as error:
            request.finish(encode_error(error))
        if self._timer is None:
            self._check_heartbeat()

    def _check_heartbeat(self) -> None:
        """A frozen worker closes no stream, so silence during a request counts as a drop."""
        self._timer = None
        if self.requests:
            left = self._last_received_at + self._server.silence_seconds - time.monotonic()
            if left > 0:
                self._timer = self._server.loop.call_later(left, self._check_heartbeat)
            else:
                self._timer = self._server.loop.call_later(0.1, self._close_if_silent)

    def _close_if_silent(self) -> None:
        # A turn of the loop has passed, in case it was this process that stood still.
        if time.monotonic() - self._last_received_at > self._server.silence_seconds:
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


class GuestServer:
    def __init__(self, bundle: dict[str, Any]) -> None:
        self._settings = settings = bundle["settings"]
        self.loop = EventLoop()
        self.runner = JobRunner(self.loop, self._settings["warm_seconds"])
        self.used_at = time.monotonic()
        operations = RequestHandlers(self.runner, bundle, self._emit_event)
        self._files = operations.files
        self._initial_variables = operations._initial.variables
        self.operations: dict[str, Callable[[Request], None]] = {
            **operations.handlers,
            "activity": self._activity,
            "adopt": self._adopt,
            "exit": self._exit,
            "linger": self._set_linger,
            "secrets": self._keep_secrets,
            "workspace": lambda request: request.done(workspace_is_empty=self._is_empty()),
        }
        self.secrets: dict[str, str] = {}
        """Those that it was given, for a later worker whose configuration no longer has them."""
        self.attached: WorkerConnection | None = None
        self.silence_seconds: float = settings["silence_seconds"]
        self._fencing_token = 0
        self._undelivered: deque[dict[str, Any]] = deque(maxlen=MAX_UNDELIVERED_EVENTS)
        self._sent_exits: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_PROCESSES)
        self._exit_timer = self.loop.call_later(HELLO_TIMEOUT, self.stop)
        self._listener = socket.socket(fileno=settings["listener"])
        self._listener.setblocking(False)
        self.loop.watch(self._listener.fileno(), READ, self._accept)

    def refusal(self, hello: dict[str, Any]) -> str | None:
        if not hmac.compare_digest(ascii(hello.get("secret")), ascii(self._settings["secret"])):
            return "secret"
        if hello.get("protocol") != frames.PROTOCOL:
            return "protocol"
        if not isinstance(hello.get("fencing_token"), int) or hello["fencing_token"] < self._fencing_token:
            return "fencing_token"
        return None

    def attach(self, connection: WorkerConnection, fencing_token: int) -> None:
        evicted, self.attached = self.attached, connection
        if evicted is not None:
            evicted.close()
        self._fencing_token = fencing_token
        self._exit_timer.cancel()
        # The last worker may have died before it stored them. Redis drops what it has heard already.
        for sent_at, event in self._sent_exits:
            if time.monotonic() - sent_at < FINISHED_PROCESS_TTL:
                connection.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
        while self._undelivered:
            self._emit_event(self._undelivered.popleft())

    def detach(self, connection: WorkerConnection) -> None:
        if self.attached is connection:
            self.attached = None
            self._exit_timer = self.loop.call_later(self._settings["linger_seconds"], self.stop)
        elif not self._fencing_token:  # its worker ended before the first hello, so there is nothing to keep
            self.stop()

    def stop(self) -> None:
        self.loop.running = False

    def kill_everything(self, but: Request | None = None) -> None:
        # The worker hears nothing more of them: a command that is killed from here on did not end by itself.
        for request in self.attached.requests.values() if self.attached else ():
            request.finished = request is not but
        self.runner.close()

    def report_error(self, text: str) -> None:
        """Sends a text to the log of this worker, or of the next."""
        self._emit_event({"type": "guest_error", "text": self.redact_secrets(text)})

    def redact_secrets(self, text: str) -> str:
        return crashes.redact_secrets(text, [self._settings["secret"], *self.secrets])

    def _activity(self, request: Request) -> None:
        idle = time.monotonic() - max(self.used_at, self.runner.last_job_ended)
        request.done(idle_seconds=0 if self.runner.busy else idle)

    def _adopt(self, request: Request) -> None:
        """It was started for a warm pool, and is now one session's."""
        arguments, settings = request.arguments, self._settings
        folder, name = os.path.split(settings["own_workspace"] or "")
        if name == arguments["warm_id"]:
            with suppress(OSError):
                os.rmdir(settings["own_workspace"])
            settings["own_workspace"] = os.path.join(folder, arguments["workspace"])
            _prepare_folders(settings)
        folder, name = os.path.split(settings.get("own_home") or "")
        if name == arguments["warm_id"]:
            old, settings["own_home"] = settings["own_home"], os.path.join(folder, arguments["workspace"])
            for variables in (os.environ, self._initial_variables):
                for name, value in list(variables.items()):
                    variables[name] = value.replace(old, settings["own_home"])
        settings.update(secret=arguments["secret"], linger_seconds=arguments["linger_seconds"])
        self._fencing_token = arguments["fencing_token"]
        request.done()

    def _set_linger(self, request: Request) -> None:
        self._settings["linger_seconds"] = float(request.arguments["seconds"])
        request.done()

    def _keep_secrets(self, request: Request) -> None:
        self.secrets.update(request.arguments)
        request.done()

    def _exit(self, request: Request) -> None:
        """It ends once the worker has closed the stream: in a container, its end would cut the answer off."""
        self._settings["linger_seconds"] = 0
        self.kill_everything(but=request)
        own = self._settings["own_workspace"]
        request.done(workspace_is_empty=self._is_empty(), seen_files=self._files.export_seen_files(own))

    def _is_empty(self) -> bool:
        own, home = self._settings["own_workspace"], self._settings.get("own_home")
        return own is not None and not any(os.path.isdir(it) and os.listdir(it) for it in (own, home or own))

    def _accept(self) -> None:
        with suppress(OSError):
            WorkerConnection(self, self._listener.accept()[0].detach())

    def _emit_event(self, event: dict[str, Any]) -> None:
        if self.attached is None:
            self._undelivered.append(event)
        else:
            self.attached.send(frames.CONTROL_CHANNEL, {"kind": "event", **event})
            if event["type"] == "process_exited":
                self._sent_exits.append((time.monotonic(), event))


def main(bundle: dict[str, Any]) -> None:
    """The settings have two descriptors: `listener`, and `stream`, on which the bundle came."""
    has_left_report = False
    try:
        log = crashes.CrashLog()
        server = None
        try:
            process_tree.adopt_orphans()
            process_tree.prctl(
                process_tree.PR_SET_DUMPABLE, 0
            )  # or a command could reopen the worker's stream through /proc
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for signum in STOP_SIGNALS:
                signal.signal(signum, crashes.raise_stop_signal)
            server = _start(bundle)
            if server is not None:
                _serve(server)
        except BaseException as error:
            text = crashes.describe(error)
            text = text if server is None else server.redact_secrets(text)
            if not (server and server.attached and server.attached.report_crash(text)):
                log.write(text)
                has_left_report = True
                settings = bundle["settings"]
                if settings.get("in_container") and not isinstance(error, crashes.StopSignalError):
                    crashes.wait_with_report(text, settings["home"], settings["linger_seconds"])
    finally:
        if not has_left_report:  # otherwise the worker that reads it removes the folder
            with suppress(OSError):
                remove_tree(bundle["settings"]["home"])
        os._exit(0)


def _start(bundle: dict[str, Any]) -> GuestServer | None:
    """Answers the bundle with one line of JSON. From there on the stream carries frames."""
    settings = bundle["settings"]
    try:
        _prepare_folders(settings)
        server = GuestServer(bundle)
    except (OSError, RequestError) as error:
        os.write(settings["stream"], json.dumps({"error": encode_error(error)["message"]}).encode() + b"\n")
        # A container ends with this process, and with it the bridge that has yet to pass the answer on.
        select.select([settings["stream"]], [], [], START_ERROR_TIMEOUT)
        return None
    os.write(settings["stream"], b"{}\n")
    WorkerConnection(server, settings["stream"])
    return server


def _prepare_folders(settings: dict[str, Any]) -> None:
    """Works out the folders, which only the environment can: `~` is its home, and not the worker's."""
    os.makedirs(settings["home"], mode=0o700, exist_ok=True)
    own = settings["own_workspace"] = settings["own_workspace"] and os.path.expanduser(
        settings["own_workspace"]
    )
    if own:
        os.makedirs(own, exist_ok=True)
    cwd = os.path.join(own or os.path.expanduser("~"), os.path.expanduser(settings["cwd"] or "."))
    settings["workspace"] = cwd = os.path.normpath(cwd)
    if own and cwd.startswith(own + "/"):
        make_folders(cwd)
    if not os.path.isdir(cwd):
        raise RequestError(f"The directory {cwd} does not exist there")
    os.chdir("/")


def _serve(server: GuestServer) -> None:
    devnull = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(devnull, fd)
    try:
        server.loop.run()
    finally:
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        server.kill_everything()
