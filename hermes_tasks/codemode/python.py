"""The `execute_code` tool, which runs a Python program in the session's environment."""

import time
from codecs import BOM_UTF8
from typing import Any

from hermes_tasks.catalog.schema import invalid_arguments_error
from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.codemode.nested import CALL_LIMIT, NestedCalls
from hermes_tasks.codemode.program_calls import ProgramCalls
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.guest_connection import Channel, GuestMessage
from hermes_tasks.environments.output import (
    CUT_NOTICE,
    format_output,
    stopped_exit_code,
)
from hermes_tasks.environments.replies import CapturedOutput, JobResult
from hermes_tasks.model.arguments import MAX_PROGRAM_BYTES, MIB
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.model.result_text import STDERR_HEADING
from hermes_tasks.tools.context import ToolContext

STDERR_BYTES = 10_000


class _ProgramEnded(JobResult):
    stderr: CapturedOutput


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    code, limits = _validate_code(arguments["code"]), context.profile.code_execution
    # Extra, because escape sequences get removed.
    keep_bytes = 2 * max(context.profile.tool_output.max_bytes, STDERR_BYTES)
    context.environment()  # start the environment first, so that its start does not count against the timeout
    started_at = time.monotonic()
    with (
        context.cancel_scope.child(limits.timeout) as program,
        NestedCalls(context, program, "python", limits.max_tool_calls) as nested,
        context.live_output(program) as live,
    ):
        calls = ProgramCalls(context, nested)
        if context.executions.is_inherited(context.id):
            live.offsets["checkpoints"] = 0  # this asks the guest for the program's history

        def on_message(message: GuestMessage, channel: Channel) -> None:
            kind = message.get("kind")
            if kind == "call":
                live.flush()
                calls.on_call(message, channel)
            elif kind == "history" and live.offsets.pop("checkpoints", None) == 0:
                calls.on_history(message)
            else:
                live.on_message(message, channel)
            if kind == "attached":
                calls.on_attached(channel)
                if message["has_ended"]:  # so that none of its unanswered calls starts now
                    program.cancel("program_ended")

        request = {"code": code, "call_id": context.id, "live_bytes": live.budget, "keep_bytes": keep_bytes}
        ended = context.request(
            "program", request, _ProgramEnded, until=program, listener=on_message, offsets=live.offsets
        )
        reason = program.reason if ended.stopped or program.reason == CALL_LIMIT else None
        live.finish()
    value = _build_value(context, ended) | {
        "tool_calls_made": nested.count,
        "duration_seconds": round(calls.inherited_seconds + time.monotonic() - started_at, 3),
    }
    if reason is None and ended.exit_code == 0:
        return value
    raise _exit_error(value) if reason is None else _stop_error(context, value, reason)


def _validate_code(given: Payload) -> Payload:
    """Return the program without a BOM. Raise an error if it is too large, is empty or contains a NUL."""
    code = Payload(it.removeprefix(BOM_UTF8) if n == 0 else it for n, it in enumerate(given.chunks()))
    if code.size > MAX_PROGRAM_BYTES:
        message = f"The program is over the limit of {MAX_PROGRAM_BYTES // MIB} MiB. Put its data in files."
        raise CallFailedError("limit_exceeded", message, limit="source")
    if not any(map(str.strip, code.text_chunks())):
        raise invalid_arguments_error("execute_code", "'code' must not be empty.")
    if any(b"\0" in it for it in code.chunks()):
        raise invalid_arguments_error(
            "execute_code", "'code' must not contain a NUL character. Is it in UTF-16?"
        )
    return code


def _build_value(context: ToolContext, ended: _ProgramEnded) -> dict[str, Any]:
    stdout = format_output(
        context, ended.stdout, context.profile.tool_output.max_bytes, may_be_data=True, in_bytes=True
    )
    value = {
        "status": "success",
        "output": stdout.text,
        "exit_code": ended.exit_code,
        "stdout_truncated": bool(stdout.omitted_bytes),
        "stdout_bytes_captured": stdout.total_bytes - stdout.omitted_bytes,
        "stdout_bytes_total": stdout.total_bytes,
        "stdout_bytes_omitted": stdout.omitted_bytes,
    }
    if stdout.omitted_bytes:
        value["warning"] = CUT_NOTICE
        context.notices.append(CUT_NOTICE)
    if ended.stderr.total:
        redrawn = ended.stderr.model_copy(update={"as_written": None})
        value["stderr"] = format_output(context, redrawn, STDERR_BYTES, may_be_data=False, in_bytes=True).text
    return value


def _exit_error(value: dict[str, Any]) -> CallFailedError:
    stderr, code = value.pop("stderr", ""), value["exit_code"]
    summary = f"The program exited with code {code}." if code > 0 else f"Signal {-code} killed the program."
    if stderr.strip():
        value |= {"output": value["output"] + STDERR_HEADING + stderr, "error": stderr}
        summary += " " + stderr.strip().rpartition("\n")[2][:500]
    return CallFailedError("tool_failed", summary, value={**value, "status": "error"})


def _stop_error(context: ToolContext, value: dict[str, Any], reason: str) -> CallFailedError:
    limits = context.profile.code_execution
    if reason == CALL_LIMIT:
        message = (
            f"The program was stopped for going past its limit of {limits.max_tool_calls} tool calls. "
            "Do more with each call, or split the work."
        )
        error, status = CallFailedError("limit_exceeded", message, limit="calls"), "error"
    else:
        error = call_error(reason)
        status = "timeout" if error.code == "timeout" else "interrupted"
        if reason == "time_limit":
            error.message = f"The program timed out after {limits.timeout:g}s and was killed."
    exit_code = 1 if reason == CALL_LIMIT else stopped_exit_code(error)
    output = f"{value['output']}\n[{error.message}]".lstrip("\n")
    error.value = {**value, "status": status, "output": output, "exit_code": exit_code}
    return error


EXECUTE_CODE = Tool(
    "execute_code",
    "Run a Python program in the session's directory, with its variables and its virtual environment. Only "
    "what it prints comes back, so use it to loop over, filter or combine many tool calls. Each run starts "
    "afresh, and is stopped if it goes past its limit of time or of calls. It also has json_parse(text), "
    "shell_quote(s) and retry(fn, max_attempts=3, delay=2).",
    parameters("code", code=parameter("string", "The program. Print its result.")),
    _run,
    payload_parameters=("code",),
    describe_profile=lambda profile: (
        f"The limits: {profile.code_execution.timeout:g} s, {profile.code_execution.max_tool_calls} calls."
    ),
    failure_value={
        "status": "error",
        "output": "",
        "exit_code": -1,
        "tool_calls_made": 0,
        "duration_seconds": 0,
    },
)
