"""The `process` tool, which manages a session's background commands.

The guest answers only for the calling session's processes, so a call cannot reach another session's.
"""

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
from hermes_tasks.environments.offloading import run_on_output
from hermes_tasks.environments.output import log_text
from hermes_tasks.environments.replies import Base64Bytes, ProcessState
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.tools.context import ToolContext

PREVIEW_CHARS = 1000
FINAL_CHARS = 2000
LOG_LINES = 200
Value = dict[str, Any]


class ProcessReply(ProcessState):
    """The guest's report on one process, with methods that format it for a result."""

    def identity_fields(self) -> Value:
        status = "running" if self.exit_code is None else "exited"
        return {"session_id": self.id, "command": self.command, "status": status}

    def completion_fields(self) -> Value:
        is_killed = self.ending in ("process.kill", "environment")
        return {
            "exit_code": self.exit_code,
            "completion_reason": "killed" if is_killed else self.ending,
            "termination_source": self.ending if is_killed else "",
        }

    def poll_result(self, context: ToolContext) -> Value:
        return {
            **self.identity_fields(),
            "pid": self.pid,
            "uptime_seconds": int(self.uptime),
            "output_preview": self.last_output(
                context, PREVIEW_CHARS if self.exit_code is None else FINAL_CHARS
            ),
            **({} if self.exit_code is None else self.completion_fields()),
        }

    def text(self, context: ToolContext) -> str:
        work = partial(log_text, self.output, self.exit_code is not None)
        return run_on_output(context, work, len(self.output))

    def last_output(self, context: ToolContext, maximum: int = FINAL_CHARS) -> str:
        text = self.text(context)
        return text if len(text) <= maximum else f"... [the log has more]\n{text[-maximum:]}"


class _ListReply(Message):
    processes: list[ProcessReply] = Field(max_length=1000)


class _InputReply(Message):
    body: InstanceOf[Payload]
    """The process's command."""
    cwd: str = Field(max_length=10_000)
    typed: Base64Bytes


def get_process_input(context: ToolContext, process_id: str) -> tuple[Payload, str, str]:
    """Return a process's full command, its starting directory and its most recent input.

    The guard needs these to check what is about to be typed into the process.
    """
    request = {"action": "input", "id": process_id}
    try:
        found = context.request("process", request, _InputReply, is_repeatable=True)
    except CallFailedError as error:
        _find_ended_or_raise(context, request, error)
        raise
    return found.body, found.cwd, found.typed.decode(errors="replace")


def _validate(_: ToolContext, arguments: Arguments) -> Iterator[str]:
    if arguments.get("action", "list") != "list" and not arguments.get("session_id"):
        yield f"'session_id' is required to {arguments['action']}."


def _run(context: ToolContext, arguments: Arguments) -> Value:
    action = arguments["action"]
    if action == "list":
        return _list(context)
    request = {"action": action, "id": arguments["session_id"].strip()}
    if action == "wait":
        return _wait(context, request, arguments.get("timeout"))
    if action == "kill":
        return _kill(context, request)
    newline = [b"\n"] if action == "submit" else []
    data = Payload(chain(arguments["data"].chunks(), newline))
    process = _request_process(context, {**request, "data": data})
    if action == "poll":
        return process.poll_result(context)
    if action == "log":
        return _log(context, process, arguments["offset"], arguments["limit"] or LOG_LINES)
    if action == "close":
        return {"status": "ok", "message": "Its standard input is closed."}
    return {"status": "ok", "bytes_written": data.size}


def _request_process(
    context: ToolContext, request: Arguments, until: CancelScope | None = None
) -> ProcessReply:
    try:
        return context.request("process", request, ProcessReply, until=until)
    except CallFailedError as error:
        return _find_ended_or_raise(context, request, error)


def _find_ended_or_raise(context: ToolContext, request: Arguments, error: CallFailedError) -> ProcessReply:
    """Return the stored record of a process that ran in an earlier environment, or else raise `error`."""
    is_unknown = error.value.get("status") == "not_found"
    earlier = _get_ended_processes(context, lambda it: it == request["id"]) if is_unknown else []
    if not earlier:
        raise error
    if request["action"] not in ("poll", "log", "wait", "kill"):
        value = {"status": "already_exited"}
        raise CallFailedError("tool_failed", "The process has already exited.", value=value) from None
    return earlier[0]


def _get_ended_processes(
    context: ToolContext, is_wanted: Callable[[str], bool], last_chars: int = 0
) -> list[ProcessReply]:
    """Return the stored records of ended processes. With `last_chars`, keep only the end of each log."""
    # Skip validation: the records were validated on arrival, and masking may since have made them longer than
    # a reply may be.
    stored = context.ended_processes(is_wanted)
    return [
        ProcessReply.model_construct(**it | {"output": it["output"][-last_chars:].encode()}) for it in stored
    ]


def _list(context: ToolContext) -> Value:
    present = context.request("process", {"action": "list"}, _ListReply).processes
    ids = {process.id for process in present}
    return {
        "processes": [
            {
                **process.poll_result(context),
                "cwd": process.cwd,
                "started_at": datetime.fromtimestamp(process.started_at, UTC).isoformat(timespec="seconds"),
                "output_preview": process.last_output(context, 200),
            }
            for process in [*_get_ended_processes(context, lambda it: it not in ids, FINAL_CHARS), *present]
        ]
    }


def _wait(context: ToolContext, request: Arguments, requested: float | None) -> Value:
    maximum = context.profile.terminal.timeout
    seconds = min(requested or maximum, maximum)
    context.environment()
    with context.cancel_scope.child(seconds) as until:
        process = _request_process(context, request, until)
    value = {**process.identity_fields(), "output": process.last_output(context)}
    if process.exit_code is not None:
        return {**value, **process.completion_fields()}
    if reason := context.cancel_scope.reason:
        raise call_error(reason, value={**value, "status": "interrupted"})
    return {**value, "status": "timeout", "timeout_note": f"It is still running after {seconds:g} s."}


def _kill(context: ToolContext, request: Arguments) -> Value:
    grace = context.profile.terminal.daemon_term_grace_seconds
    was_running = _request_process(context, {**request, "action": "poll"}).exit_code is None
    # Send the kill even if the process has exited, because it may have left children.
    process = _request_process(context, {**request, "grace": grace}, context.cancel_scope)
    return {
        **process.identity_fields(),
        **process.completion_fields(),
        "status": "killed" if was_running and process.ending == "process.kill" else "already_exited",
        "output": process.last_output(context),
    }


def _log(context: ToolContext, process: ProcessReply, offset: int, limit: int) -> Value:
    text = process.text(context)
    lines = text.removesuffix("\n").split("\n") if text else []
    start = max(0, offset - process.dropped_lines if offset else len(lines) - limit)
    if process.dropped_lines and start == 0:
        context.notices.append(f"The first {process.dropped_lines:,} lines are no longer kept.")
    shown = lines[start : start + limit]
    return {
        **process.identity_fields(),
        "output": cut_middle("\n".join(shown), context.profile.tool_output.max_bytes),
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
    validate=_validate,
    payload_parameters=("data",),
    failure_value={"status": "error"},
)
