"""Background processes. They belong to the guest and not to a request, so they outlive a worker."""

from __future__ import annotations

import os
import re
import time

from .commands import END_OF_INPUT, ShellCommand
from .job_runner import JobRunner
from .requests import Request, RequestError, encode_bytes
from .screen import Screen
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    EventCallback = Callable[[dict[str, Any]], None]

MAX_PROCESSES = 64
FINISHED_PROCESS_TTL = 30 * 60
LOG_BYTES = 200_000
PREVIEW_BYTES = 8000
MAX_COMMAND_CHARS = 1000
MAX_UNREAD_INPUT = 32 * 1024 * 1024
WATCH_INTERVAL = 15.0
MAX_TERMINAL_LINE = 4095
KEPT_LINE_BYTES = 64 * 1024
KEPT_HISTORY_BYTES = 16 * 1024
_FRAME_END = re.compile(rb"[\r\n]")


class BackgroundProcess:
    """A command that runs in the background, with its log, its input and the requests that wait for it.

    It emits an event when it starts, when its output matches a watch pattern, and when it exits.
    """

    def __init__(
        self, runner: JobRunner, shell: ShellState, request: Request, emit_event: EventCallback
    ) -> None:
        arguments = request.arguments
        self.id = f"proc_{os.urandom(6).hex()}"
        self.ended_at: float | None = None
        self._runner = runner
        self._emit_event = emit_event
        self._command_text: str = arguments["command"]
        self._call_id: str = arguments["call_id"]
        self._notify_on_complete: bool = arguments["notify_on_complete"]
        self._quiet_until = {pattern.encode(): 0.0 for pattern in arguments["watch_patterns"]}
        self._started_at = time.time()
        self._log = Screen()
        self._recent = bytearray()
        self._dropped_lines = 0
        self._end_reason = "exited"
        self._has_emitted_start = False
        self._earlier_lines = self._open_line = b""
        self._waiters: dict[Request, Callable[[], object]] = {request: self._has_started}
        self._command = ShellCommand(runner, shell, request, self._on_output)
        self.job = self._command.job
        self.job.on_change = self._on_change

    def describe(self, output_bytes: int = PREVIEW_BYTES) -> dict[str, Any]:
        return {
            "id": self.id,
            "command": self._command_text[:MAX_COMMAND_CHARS],
            "cwd": self._command.cwd,
            "pid": self.job.pid,
            "started_at": self._started_at,
            "uptime": (self.ended_at or time.time()) - self._started_at,
            "exit_code": self.job.exit_code,
            "ending": self._end_reason,
            "output": encode_bytes(self._log.contents()[-output_bytes:]),
            "dropped_lines": self._dropped_lines,
        }

    def wait(self, request: Request) -> None:
        """Reply when the process exits. If the request is cancelled, reply with the current state."""
        request.on_cancel = lambda: self._reply(request)
        self._waiters[request] = lambda: self.ended_at
        self._reply_to_waiters()

    def kill(self, request: Request) -> None:
        """Send SIGTERM, and SIGKILL after the grace period. Reply when every process is gone."""
        if self.ended_at is None:
            self._end_reason = "process.kill"
        self.job.terminate()
        self._runner.loop.call_later(request.arguments["grace"], self.job.kill)
        self._waiters[request] = lambda: self.job.is_tree_gone
        self._reply_to_waiters()

    def write(self, data: bytes) -> None:
        """Write to the process's input, and keep the recent input for `describe_input`."""
        stdin = self._command.input
        if stdin is None or not stdin.writable:
            raise RequestError("The process's standard input is closed.")
        if stdin.backlog + len(data) > MAX_UNREAD_INPUT:
            raise RequestError("The process is not reading its input.", "limit_exceeded")
        if (
            self._command.pty
            and _is_canonical_mode(stdin.fd)
            and max(map(len, data.split(b"\n"))) > MAX_TERMINAL_LINE
        ):
            message = f"A terminal takes lines of at most {MAX_TERMINAL_LINE} bytes. Do without 'pty'."
            raise RequestError(message, "limit_exceeded")
        stdin.write(data)
        typed = self._open_line + data
        end = max(typed.rfind(b"\n"), typed.rfind(b"\r")) + 1
        self._open_line = typed[end:][-KEPT_LINE_BYTES:]
        lines = self._earlier_lines + typed[:end]
        if len(lines) > KEPT_HISTORY_BYTES:
            lines = b"".join(lines[-KEPT_HISTORY_BYTES:].splitlines(keepends=True)[1:])
        self._earlier_lines = lines

    def describe_input(self) -> dict[str, Any]:
        """Return the command and its recent input, which the policy needs to judge further input."""
        typed = encode_bytes(self._earlier_lines + self._open_line)
        return {"body": self._command_text.encode(errors="replace"), "cwd": self._command.cwd, "typed": typed}

    def close_input(self) -> None:
        if self._command.pty:
            # In the middle of a line, the first end-of-file only submits that line.
            self._command.output.write(END_OF_INPUT * 2 if self._open_line else END_OF_INPUT)
            self._open_line = b""
        elif self._command.input is not None:
            self._command.input.close_when_sent()

    def _has_started(self) -> bool:
        return self.job.pid is not None or self.ended_at is not None

    def _on_change(self) -> None:
        if not self._has_emitted_start:
            self._has_emitted_start = True
            self._emit("process_started", b"")
        if self.job.exit_code is not None:
            self._command.output.drain()
        if self.job.exit_code is not None and self.ended_at is None:
            self.ended_at = time.time()
            if self._command.input is not None and not self._command.pty:
                self._command.input.close()
            if self._runner.is_closed and self._end_reason == "exited":
                self._end_reason = "environment"
            if self._end_reason == "exited":
                last = bytes(self._log.contents()[-PREVIEW_BYTES:])
                for notice in self._runner.explain(self.job, last, is_background=True):
                    self._log.feed(f"\n[{notice}]\n".encode())
            self._emit("process_exited", self._log.contents()[-LOG_BYTES:])
        self._reply_to_waiters()

    def _reply_to_waiters(self) -> None:
        for request, is_ready in list(self._waiters.items()):
            if is_ready():
                self._reply(request)

    def _reply(self, request: Request) -> None:
        self._waiters.pop(request, None)
        request.done(**self.describe())

    def _on_output(self, data: bytes) -> None:
        self._log.feed(data)
        self._dropped_lines += self._log.scroll(LOG_BYTES).count(b"\n")
        if self._quiet_until:
            self._watch(data)

    def _watch(self, data: bytes) -> None:
        """Search new output for the watch patterns.

        This uses the raw output, because a redraw may erase a matching line from the log at once.
        """
        recent, seen = self._recent + data, len(self._recent)
        self._recent = recent[-PREVIEW_BYTES:]
        now = time.monotonic()
        for pattern, quiet_until in self._quiet_until.items():
            found = recent.find(pattern, max(0, seen - len(pattern) + 1)) if now >= quiet_until else -1
            if found >= 0:
                self._quiet_until[pattern] = now + WATCH_INTERVAL
                earliest = max(0, found - PREVIEW_BYTES // 8)
                start = max(earliest, *(recent.rfind(it, earliest, found) + 1 for it in (b"\n", b"\r")))
                line = recent[start : start + PREVIEW_BYTES]
                end = _FRAME_END.search(line, found - start + len(pattern) - 1)
                self._emit("process_matched", line[: end.start()] if end else line, pattern=pattern.decode())

    def _emit(self, event: str, output: bytes | bytearray, **fields: object) -> None:
        process = {**self.describe(), "output": encode_bytes(output)}
        payload = {"call_id": self._call_id, "notify": self._notify_on_complete, "process": process}
        self._emit_event({"type": event, **payload, **fields})


class ProcessTable:
    """One session's background processes. It handles the `background` and `process` requests."""

    def __init__(self, runner: JobRunner, shell: ShellState, emit_event: EventCallback) -> None:
        self._runner = runner
        self._shell = shell
        self._emit_event = emit_event
        self._by_id: dict[str, BackgroundProcess] = {}

    def start(self, request: Request) -> None:
        """Start a process, and reply once it has a pid.

        If the table is full, drop a finished process first.
        """
        finished = [process for process in self._list_unexpired() if process.ended_at is not None]
        if len(self._by_id) >= MAX_PROCESSES:
            if not finished:
                message = f"{MAX_PROCESSES} background processes are running already. Kill one first."
                raise RequestError(message, "limit_exceeded")
            del self._by_id[min(finished, key=lambda process: not process.job.is_tree_gone).id]
        process = BackgroundProcess(self._runner, self._shell, request, self._emit_event)
        self._by_id[process.id] = process

    def handle_action(self, request: Request) -> None:
        action = request.arguments["action"]
        if action == "list":
            request.done(processes=[process.describe() for process in self._list_unexpired()])
            return
        process = self._by_id.get(request.arguments["id"])
        if process is None:
            raise RequestError("This session has no process with that id.", status="not_found")
        if action == "wait":
            process.wait(request)
        elif action == "kill":
            process.kill(request)
        elif action == "input":
            request.done(**process.describe_input())
        elif action in ("poll", "log"):
            request.done(**process.describe(LOG_BYTES if action == "log" else PREVIEW_BYTES))
        elif process.ended_at is not None:
            raise RequestError("The process has already exited.", status="already_exited")
        else:
            if action == "close":
                process.close_input()
            else:
                process.write(request.arguments["data"].encode())
            request.done(**process.describe())

    def _list_unexpired(self) -> list[BackgroundProcess]:
        oldest = time.time() - FINISHED_PROCESS_TTL
        for process in list(self._by_id.values()):
            if process.job.is_tree_gone and (process.ended_at or oldest) < oldest:
                del self._by_id[process.id]
        return list(self._by_id.values())


def _is_canonical_mode(terminal: int) -> bool:
    """Return whether a terminal reads line by line, which limits the length of a line."""
    import termios

    return bool(termios.tcgetattr(terminal)[3] & termios.ICANON)
