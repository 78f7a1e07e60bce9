"""The `process` tool. A session's guest knows only that session's processes, so it can reach no others."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any

from pydantic import Field, InstanceOf

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import cut_middle
from hermes_tasks.environments.invocation import ToolContext
from hermes_tasks.environments.offloading import run_on_output
from hermes_tasks.environments.output import log_text
from hermes_tasks.environments.replies import Packed, ProcessState
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message

PREVIEW_CHARS = 1000
FINAL_CHARS = 2000
LOG_LINES = 200
Value = dict[str, Any]


class Process(ProcessState):
    def identity(self) -> Value:
        status = "running" if self.exit_code is None else "exited"
        return {"session_id": self.id, "command": self.command, "status": status}

    def completion(self) -> Value:
        is_killed = self.ending in ("process.kill", "environment")
        return {
            "exit_code": self.exit_code,
            "completion_reason": "killed" if is_killed else self.ending,
            "termination_source": self.ending if is_killed else "",
        }

    def glance(self, call: ToolContext) -> Value:
        return {
            **self.identity(),
            "pid": self.pid,
            "uptime_seconds": int(self.uptime),
            "output_preview": self.last_output(
                call, PREVIEW_CHARS if self.exit_code is None else FINAL_CHARS
            ),
            **({} if self.exit_code is None else self.completion()),
        }

    def text(self, call: ToolContext) -> str:
        work = partial(log_text, self.output, self.exit_code is not None)
        return run_on_output(call, work, len(self.output))

    def last_output(self, call: ToolContext, most: int = FINAL_CHARS) -> str:
        text = self.text(call)
        return text if len(text) <= most else f"... [the log has more]\n{text[-most:]}"


class _Listing(Message):
    processes: list[Process] = Field(max_length=1000)


class _Input(Message):
    body: InstanceOf[Payload]
    """The command."""
    cwd: str = Field(max_length=10_000)
    typed: Packed


def input_of(call: ToolContext, process_id: str) -> tuple[Payload, str, str]:
    """Its whole command, the directory that it started in, and the last of what has been typed into it."""
    request = {"action": "input", "id": process_id}
    try:
        found = call.request("process", request, _Input)
    except CallFailedError as error:
        _from_earlier_environment(call, request, error)
        raise
    return found.body, found.cwd, found.typed.decode(errors="replace")


def _rules(_: ToolContext, arguments: Arguments) -> Iterator[str]:
    if arguments.get("action", "list") != "list" and not arguments.get("session_id"):
        yield f"'session_id' is required to {arguments['action']}."


def _run(call: ToolContext, arguments: Arguments) -> Value:
    action = arguments["action"]
    if action == "list":
        return _list(call)
    request = {"action": action, "id": arguments["session_id"].strip()}
    if action == "wait":
        return _wait(call, request, arguments.get("timeout"))
    if action == "kill":
        return _kill(call, request)
    data = Payload(chain(arguments["data"].chunks(), [b"\n"] * (action == "submit")))
    process = _ask(call, {**request, "data": data})
    if action == "poll":
        return process.glance(call)
    if action == "log":
        return _log(call, process, arguments["offset"], arguments["limit"] or LOG_LINES)
    if action == "close":
        return {"status": "ok", "message": "Its standard input is closed."}
    return {"status": "ok", "bytes_written": data.size}


def _ask(call: ToolContext, request: Arguments, until: CancelScope | None = None) -> Process:
    try:
        return call.request("process", request, Process, until=until)
    except CallFailedError as error:
        return _from_earlier_environment(call, request, error)


def _from_earlier_environment(call: ToolContext, request: Arguments, error: CallFailedError) -> Process:
    """The guest knows only its own processes. Raises its error unless the process is an earlier one."""
    is_unknown = error.value.get("status") == "not_found"
    if not (earlier := is_unknown and _ended(call, lambda it: it == request["id"])):
        raise error
    if request["action"] not in ("poll", "log", "wait", "kill"):
        value = {"status": "already_exited"}
        raise CallFailedError("tool_failed", "The process has already exited.", value=value) from None
    return earlier[0]


def _ended(call: ToolContext, is_wanted: Callable[[str], bool], last_chars: int = 0) -> list[Process]:
    """With `last_chars`, each has only the end of its log."""
    # What is stored was checked as it came, and its masks may have made it longer than a guest's.
    stored = call.ended_processes(is_wanted)
    return [Process.model_construct(**it | {"output": it["output"][-last_chars:].encode()}) for it in stored]


def _list(call: ToolContext) -> Value:
    present = call.request("process", {"action": "list"}, _Listing).processes
    ids = {process.id for process in present}
    return {
        "processes": [
            {
                **process.glance(call),
                "cwd": process.cwd,
                "started_at": datetime.fromtimestamp(process.started_at, UTC).isoformat(timespec="seconds"),
                "output_preview": process.last_output(call, 200),
            }
            for process in [*_ended(call, lambda it: it not in ids, FINAL_CHARS), *present]
        ]
    }


def _wait(call: ToolContext, request: Arguments, asked: float | None) -> Value:
    most = call.profile.terminal.timeout
    seconds = min(asked or most, most)
    call.environment()
    with call.cancellation.child(seconds) as until:
        process = _ask(call, request, until)
    value = {**process.identity(), "output": process.last_output(call)}
    if process.exit_code is not None:
        return {**value, **process.completion()}
    if reason := call.cancellation.reason:
        raise call_error(reason, value={**value, "status": "interrupted"})
    return {**value, "status": "timeout", "timeout_note": f"It is still running after {seconds:g} s."}


def _kill(call: ToolContext, request: Arguments) -> Value:
    grace = call.profile.terminal.daemon_term_grace_seconds
    was_running = _ask(call, {**request, "action": "poll"}).exit_code is None
    # Sent even so, for the children that it may have left.
    process = _ask(call, {**request, "grace": grace}, call.cancellation)
    return {
        **process.identity(),
        **process.completion(),
        "status": "killed" if was_running and process.ending == "process.kill" else "already_exited",
        "output": process.last_output(call),
    }


def _log(call: ToolContext, process: Process, offset: int, limit: int) -> Value:
    text = process.text(call)
    lines = text.removesuffix("\n").split("\n") if text else []
    start = max(0, offset - process.dropped_lines if offset else len(lines) - limit)
    if process.dropped_lines and start == 0:
        call.notices.append(f"The first {process.dropped_lines:,} lines are no longer kept.")
    shown = lines[start : start + limit]
    return {
        **process.identity(),
        "output": cut_middle("\n".join(shown), call.profile.tool_output.max_bytes),
        "total_lines": process.dropped_lines + len(lines),
        "showing": f"{len(shown)} lines",
    }


PROCESS = Tool(
    "process",
    "Manage the commands started with terminal's `background`: list them, poll one, read its log, wait for "
    "it, kill it, write to its input, submit a line (a write with a newline), or close its input.",
    parameters(
        "action",
        action=parameter(
            "string", "What to do.", enum=["list", "poll", "log", "wait", "kill", "write", "submit", "close"]
        ),
        session_id=parameter("string", "The id that terminal gave. All but list need it.", maxLength=100),
        data=parameter("string", "The text to write or submit.", default=""),
        timeout=parameter("integer", "The most seconds to wait.", minimum=0),
        offset=parameter("integer", "Log lines to skip. 0 gives the last lines.", minimum=0, default=0),
        limit=parameter("integer", "The most log lines to give.", minimum=0, default=LOG_LINES),
    ),
    _run,
    rules=_rules,
    payloads=("data",),
    failure={"status": "error"},
)
