"""The `terminal` tool."""

import re
from collections.abc import Iterator
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.payload import Payload
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.output import (
    CUT_NOTICE,
    format_output,
    stopped_exit_code,
    trim_blank_lines,
)
from hermes_tasks.environments.replies import JobResult
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import NO_NUL, path
from hermes_tasks.tools.process import ProcessReply

_BACKGROUND_ONLY = ("notify_on_complete", "watch_patterns")
_BYTES_PER_CHARACTER = 4
_END_BYTES = 16 * 1024
_WHERE = {"local": "on the worker's machine", "ssh": "on a remote host, over SSH"}
_SANDBOX_ADVICE = (
    "They can write only to the starting directory, to ~ and to $TMPDIR, so install packages there, as in a "
    "new virtual environment. "
)
# Programs for which exit code 1 is an answer and not a failure.
_EXIT_CODE_1_MEANINGS = {
    **dict.fromkeys(["grep", "egrep", "fgrep", "rg", "git grep", "pgrep"], "No match was found"),
    **dict.fromkeys(["diff", "cmp", "git diff"], "The inputs differ"),
    **dict.fromkeys(["test", "["], "The condition is false"),
}
_LAST_PROGRAM = re.compile(r"\s*(?:\w+=\S*\s+)*(?:\S*/)?(git\s+\S+|\S+)")
# Matches a command that prints files, whose output is data and must keep its exact form. After a pipe, the
# same programs only pass on another program's output, so they do not count.
_PRINTS_FILES = re.compile(
    r"(?:^|[;&(\n]|\|\||\b(?:do|then|else|xargs|sudo)\b|-exec)[ \t]*(?:/usr)?(?:/bin/)?"
    r"(?:cat|tac|nl|head|tail|sed|awk|cut|sort|[ef]?grep|rg|diff|iconv|zcat|jq"
    r"|git(?: +-[Cc] +\S+| +--\S+){0,8} +(?:diff|show|log|blame|grep|cat-file|format-patch|stash +show))"
    r"(?!\S| +(?:>|<<|-i\b))"
)


def _validate(context: ToolContext, arguments: Arguments) -> Iterator[str]:
    if context.nested and any(arguments.get(name) for name in ("background", "pty", *_BACKGROUND_ONLY)):
        yield "Inside a program it takes only 'command', 'timeout' and 'workdir'."
    if not arguments.get("command", "given").strip():
        yield "'command' must not be empty."
    maximum = context.profile.terminal.max_foreground_timeout
    if arguments.get("timeout", 0) > maximum and not arguments.get("background"):
        yield f"'timeout' must be at most {maximum:g}. Use 'background' for longer work."


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    command = {name: arguments.get(name) for name in ("command", "workdir", "pty")}
    if arguments["background"]:
        return _run_background(context, command, arguments)
    if any(arguments.get(name) for name in _BACKGROUND_ONLY):
        context.notices.append("'notify_on_complete' and 'watch_patterns' apply only with 'background'.")
    return _run_foreground(context, command, arguments.get("timeout") or context.profile.terminal.timeout)


def _describe_profile(profile: Profile) -> str:
    terminal = profile.terminal
    if terminal.is_sandboxed:
        where, has_network = "in a sandbox", terminal.sandbox_has_network
    else:
        where = _WHERE.get(terminal.backend, "in a container")
        has_network = terminal.backend in _WHERE or terminal.has_network
    advice = _SANDBOX_ADVICE if terminal.is_sandboxed and not terminal.confine else ""
    return (
        f"Commands run {where}{'' if has_network else ', with no network'}. {advice}"
        f"`timeout` is {terminal.timeout:g} by default and at most {terminal.max_foreground_timeout:g}."
    )


def _run_foreground(context: ToolContext, command: Arguments, timeout: float) -> dict[str, Any]:
    maximum = context.profile.tool_output.max_bytes
    request = {
        **command,
        "parent": context.id.partition(".")[0] if context.nested else None,
        "keep_bytes": maximum * _BYTES_PER_CHARACTER,
    }
    # Start the environment first, so that its startup does not count against the timeout.
    context.environment()
    with context.cancel_scope.child(timeout) as until, context.live_output(until) as live:
        request["live_bytes"] = live.budget
        ended = context.request(
            "command", request, JobResult, until=until, listener=live.on_message, offsets=live.offsets
        )
    live.finish()
    prints_files = bool(_PRINTS_FILES.search(_head_and_tail(command["command"])))
    stdout = ended.stdout
    if context.nested:  # a program may parse or save the output, so it gets the exact text
        stdout = stdout.as_written or stdout
    output = format_output(context, stdout, maximum, may_be_data=prints_files)
    if output.omitted_bytes:
        context.notices.append(CUT_NOTICE)
    text = trim_blank_lines(output.text, keep_start=context.nested or prints_files, keep_end=context.nested)
    value: dict[str, Any] = {"output": text, "exit_code": ended.exit_code, "error": None}
    if ended.stopped:
        is_own_timeout = until.reason == "time_limit" and not context.cancel_scope.reason
        raise _stopped_error(value, until.reason or "requested", timeout if is_own_timeout else None)
    if (
        ended.exit_code == 1
        and not output.text.startswith("bash: ")
        and (meaning := _explain_exit_code_1(command))
    ):
        value["exit_code_meaning"] = meaning
    return value


def _stopped_error(value: dict[str, Any], reason: str, own_timeout: float | None) -> CallFailedError:
    """Build the error for a command that was stopped. `own_timeout` is None if the whole call ended."""
    error = call_error(reason)
    mark = "Command timed out" if error.code == "timeout" else "Command interrupted"
    if error.code == "timeout" and own_timeout is not None:
        mark += f" after {own_timeout:g}s"
        error.message = f"{mark}. Raise 'timeout', or use 'background'."
    error.value = {
        **value,
        "output": f"{value['output']}\n[{mark}]".lstrip("\n"),
        "exit_code": stopped_exit_code(error),
        "status": "timeout" if error.code == "timeout" else "interrupted",
    }
    return error


def _head_and_tail(command: Payload) -> str:
    """Return the command, or only its two ends if it is long. The middle of a long command is data."""
    if command.size <= 2 * _END_BYTES:
        return command.text()
    return (command.read(0, _END_BYTES) + command.read(command.size - _END_BYTES)).decode(errors="replace")


def _explain_exit_code_1(command: Arguments) -> str | None:
    *earlier, last = re.split(r"(&&|\|\||[|;\n])", _head_and_tail(command["command"])[-1000:].strip())
    program = _LAST_PROGRAM.match(last)
    # After `&&`, the exit code may be that of an earlier command, which really failed.
    if program is None or "&&" in earlier:
        return None
    return _EXIT_CODE_1_MEANINGS.get(" ".join(program[1].split()))


def _run_background(context: ToolContext, command: Arguments, arguments: Arguments) -> dict[str, Any]:
    watching = {
        "notify_on_complete": arguments["notify_on_complete"],
        "watch_patterns": arguments.get("watch_patterns", []),
    }
    process = context.request("background", {**command, **watching, "call_id": context.id}, ProcessReply)
    follow_up = {name: value for name, value in watching.items() if value}
    if not follow_up:
        follow_up = {"hint": "Follow it with the process tool, by its session_id."}
    return {
        "output": "Background process started",
        "session_id": process.id,
        "pid": process.pid,
        "exit_code": 0,
        "error": None,
        **follow_up,
    }


TERMINAL = Tool(
    "terminal",
    "Run a bash command. The directory, exported variables, functions and aliases carry over to later calls. "
    "Standard output and error come back merged, and there is no input. Start servers and other long work "
    "with `background`, then use the `process` tool.",
    parameters(
        "command",
        command=parameter("string", "The command or script.", pattern=NO_NUL),
        background=parameter("boolean", "Return at once, with a session_id.", default=False),
        timeout=parameter("integer", "Seconds before a foreground command is killed.", minimum=0),
        workdir=path("The directory for this call only.", minLength=0),
        pty=parameter("boolean", "Give the command a terminal.", default=False),
        notify_on_complete=parameter(
            "boolean", "Send a notice when a background command ends.", default=False
        ),
        watch_patterns=parameter(
            "array",
            "Send a notice when a background command prints one of these exact texts.",
            items={"type": "string", "minLength": 1, "maxLength": 1000},
            maxItems=32,
        ),
    ),
    _run,
    describe_profile=_describe_profile,
    validate=_validate,
    payload_parameters=("command",),
    failure_value={"output": "", "exit_code": -1, "status": "error"},
    denial_value={"status": "blocked"},
    helper_signature="terminal(command, timeout=None, workdir=None) -> {output, exit_code}",
)
