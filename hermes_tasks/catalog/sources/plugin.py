"""The worker's connection to a plugin host. `host.py` is the other end, and describes the protocol."""

import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import SimpleQueue
from typing import IO, Any

from hermes_tasks.catalog.sources import process_handle
from hermes_tasks.catalog.sources.connection import CallInfo, ConnectionCallbacks, SourceConnection
from hermes_tasks.catalog.sources.plugin_code import PluginCode
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded, json_chunks, parse_if_small, result_chunks
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.config.sources import Plugin
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES
from hermes_tasks.model.listing import Listing
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.plugin.function_tool import decode_outcome

CANCEL_TIMEOUT = 2
"""Seconds that a cancelled call has to stop before its host is replaced."""
MAX_LINE_BYTES = 6 * MAX_ARGUMENT_BYTES
_START_HOST = (
    f"import sys; sys.path[:1] = sys.argv[2:]; from {__package__}.host import main; main(sys.argv[1])"
)
Ticket = Callable[[str, Payload, Callable[[Result], None]], None]
"""Lets a plugin call a built-in tool. It takes the tool's name, JSON arguments and a result callback."""
IssueTicket = Callable[[Any, CancelScope], AbstractContextManager[Ticket | None]]
"""Takes a call's context and cancel scope, and provides the call's ticket, if any, while the call runs."""


class PluginConnector:
    """Starts host processes for one plugin."""

    is_process = True

    def __init__(self, name: str, settings: Plugin, issue_ticket: IssueTicket) -> None:
        self._code = PluginCode(name, settings.path)
        self._settings = settings
        self._issue_ticket = issue_ticket

    def revision(self) -> str:
        return self._code.content_hash()

    def open(self, label: str, callbacks: ConnectionCallbacks) -> SourceConnection:
        return _PluginConnection(self._code.target, self._settings, self._issue_ticket, label, callbacks)


class _PluginConnection:
    """One plugin host process, with a thread that reads from it and another that writes to it."""

    def __init__(
        self,
        target: str,
        settings: Plugin,
        issue_ticket: IssueTicket,
        label: str,
        callbacks: ConnectionCallbacks,
    ) -> None:
        self._settings = settings
        self._issue_ticket = issue_ticket
        self._callbacks = callbacks
        self._calls: dict[str, Future[Payload]] = {}
        self._tickets: dict[str, Ticket] = {}
        self._outbox: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._is_closed = False
        self._lock = threading.Lock()
        self._process_handle = process_handle.ProcessHandle(label, callbacks.on_failed)
        with self._process_handle.stderr as stderr:
            self._process = subprocess.Popen(
                process_handle.under_subreaper(
                    sys.executable, "-u", "-c", _START_HOST, target, *map(os.path.abspath, sys.path)
                ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr.fileno(),
                env=process_handle.build_environment(settings.env),
                start_new_session=True,
            )
        for work in (self._read, self._write):
            threading.Thread(target=work, name="plugin", daemon=True).start()

    def call(self, name: str, context: CallInfo, arguments: Payload, timeout_scope: CancelScope) -> Any:
        future: Future[Payload] = Future()
        with self._lock:
            if self._is_closed:
                raise ConnectionError
            self._calls[context.id] = future
        with self._issue_ticket(context, timeout_scope) as ticket:
            token = secrets.token_hex(16) if ticket else ""
            if ticket:
                self._tickets[token] = ticket
            identity = {"id": context.id, "profile": context.profile_name, "session": context.session_name}
            self._send(op="call", tool=name, arguments=Encoded(arguments), ticket=token, **identity)
            is_done = timeout_scope.wait(future)
            self._tickets.pop(token, None)
        if is_done:
            return parse_if_small(future.result(), decode_outcome)
        self._cancel_call(context, future, name)
        raise InterruptedError

    def close(self, *, force: bool) -> None:
        with self._lock:
            self._is_closed, calls, self._calls = True, self._calls, {}
        self._process_handle.kill()
        self._outbox.put(None)
        for future in calls.values():
            future.set_exception(ConnectionError())

    def _cancel_call(self, context: CallInfo, future: "Future[Payload]", name: str) -> None:
        """Ask the host to cancel a call. Threads cannot be killed, so replace the host if it goes on."""
        self._send(op="cancel", id=context.id)
        with CancelScope().child(CANCEL_TIMEOUT) as grace:
            if grace.wait(future):
                return
        # The caller cancelled. That is not the plugin's failure, so its other calls may finish.
        if context.cancel_scope.reason:
            self._callbacks.on_stale()
        else:
            self._callbacks.on_failed(f"Its tool {name} hung past its {self._settings.timeout:g} s.")

    def _send(self, **message: Any) -> None:
        self._outbox.put(message)

    def _write(self) -> None:
        """Write queued messages. This needs its own thread, because a hung host stops reading."""
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            while message := self._outbox.get():
                pipe.writelines(json_chunks(message))
                pipe.write(b"\n")
                # Release any temporary file of the message before waiting for the next one.
                del message
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            try:
                while (line := pipe.readline(MAX_LINE_BYTES)).endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                    message = json.loads(line)
                    self._on_message(message, _read_body(pipe, message["body_bytes"]))
            except EOFError:  # the subreaper reports why the host exited
                pass
            except Exception as error:
                self._callbacks.on_failed(f"Its host broke the protocol: {error!r}")
        self._process.wait()

    def _on_message(self, message: dict[str, Any], body: Payload) -> None:
        match message["op"]:
            case "listed":
                self._callbacks.on_listed(
                    list(map(Listing.model_validate, message["tools"])), message["refused"]
                )
            case "done":
                with self._lock:
                    future = self._calls.pop(message["id"], None)
                if future is not None:
                    future.set_result(body)
            case "use":
                reply = partial(self._send_ticket_result, message["number"])
                if ticket := self._tickets.get(message["ticket"]):
                    ticket(str(message["tool"]), body, reply)
                else:
                    reply(CallFailedError("blocked", "The ticket's call has ended.", started=False).result())

    def _send_ticket_result(self, number: int, result: Result) -> None:
        self._send(op="used", number=number, result=Encoded(Payload(result_chunks(result))))


def _read_body(pipe: IO[bytes], size: int) -> Payload:
    if size > MAX_LINE_BYTES:
        raise ValueError(f"a body of {size:,} bytes")
    body = Payload()
    while body.size < size:
        if not (chunk := pipe.read(min(CHUNK_BYTES, size - body.size))):
            raise EOFError
        body.append(chunk)
    return body
