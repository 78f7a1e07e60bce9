"""The worker's side of `Session.exec`, which passes the gate as the `terminal` tool.

The command's input and output travel on byte channels, so its result has only the exit code.
"""

import json
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

from pydantic import Field

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.text import shorten
from hermes_tasks.config.secrets import find_secret_variables
from hermes_tasks.config.session_env import SessionEnv
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.execution.relay import peek_input, relay
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.model.arguments import MIB
from hermes_tasks.model.result import CallFailedError, ErrorCode, Message, Result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.terminal import TERMINAL

MAX_CHECKED_INPUT_BYTES = 2 * MIB
"""How much input the guard reads, if the command runs its input as code."""
# These extend the parameters of `terminal`, so a hook that was written for that tool finds what it expects.
_PARAMETERS = parameters(
    "command",
    "exec",
    **TERMINAL.parameters["properties"]
    | {
        "exec": parameter("string", "Whether `command` is a quoted list.", enum=["argv", "shell"]),
        "timeout": parameter("number", "Seconds before the command is killed.", minimum=0),
        "env": parameter("object", "Variables for this call only.", additionalProperties={"type": "string"}),
        "user": parameter("string", "The user to run as."),
        "stdin_bytes": parameter("integer", "The size of the input.", minimum=1),
    },
)


class _ExecReply(Message):
    """The reply to `exec`."""

    exit_code: int = Field(ge=-255, le=255)
    stopped_by: Literal["timeout", "output", "limit"] | None
    """`limit` is one on memory, processes or disk space, which the notices then describe."""
    refusal: str = Field(max_length=2000)
    """Why the command was not started, if it was not."""
    is_user_fixed: bool


def execute(call: RunningCall) -> Result:
    """Run the operation `exec`."""
    given = call.parse_arguments()
    arguments, max_output = given["command"], given["max_output"]
    config = _with_secrets(call.load_config(), arguments.get("env"))
    tool: Tool[ToolContext] = replace(
        TERMINAL, parameters=_PARAMETERS, run=partial(_run, call, max_output), validate=lambda *_: ()
    )
    with call.open_context(config, {tool.name: tool}) as context:
        if size := arguments.get("stdin_bytes"):
            context = replace(context, peek_input=cache(partial(_peek_input, call, context, size)))
        return context.gate(context, tool.name, json.dumps(arguments, ensure_ascii=False))


def _with_secrets(config: SessionConfig, variables: dict[str, str] | None) -> SessionConfig:
    """Have the secrets among one command's variables masked like those of the session's `env`."""
    secrets = find_secret_variables(config.settings.profile, variables or {}, variables or {})
    if not secrets:
        return config
    config.mask.add(secrets)
    env = config.env or SessionEnv({}, {}, ())
    return replace(config, env=replace(env, secrets=env.secrets | secrets))


def _peek_input(call: RunningCall, context: ToolContext, size: int) -> bytes | None:
    return peek_input(call, context, size) if size <= MAX_CHECKED_INPUT_BYTES else None


def _run(call: RunningCall, max_output: int, context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    terminal = context.profile.terminal
    request = {
        **{name: arguments.get(name) for name in ("command", "workdir", "user", "timeout")},
        "is_argv": arguments["exec"] == "argv",
        "env": arguments.get("env", {}),
        "may_switch_user": not terminal.is_sandboxed,
        "max_output": max_output,
    }
    reply = relay(call, context, "exec", request, _ExecReply, channels=2)
    if reply.refusal:
        advice = _explain_fixed_user(terminal) if reply.is_user_fixed else ""
        code: ErrorCode = "tool_unavailable" if reply.is_user_fixed else "tool_failed"
        raise CallFailedError(code, f"{shorten(reply.refusal, 500)} {advice}".strip(), started=False)
    match reply.stopped_by:
        case "timeout":
            message = f"The command timed out after {arguments.get('timeout', 0):g} s, and was killed."
            raise CallFailedError("timeout", message, reason="time_limit", started=True)
        case "output":
            message = (
                f"The command was stopped, because its output is over the limit of {max_output / MIB:g} MiB. "
                "Send the output to a file, and download that."
            )
            raise CallFailedError("limit_exceeded", message, limit="output", started=True)
        case "limit":
            message = " ".join(["The command went past a limit of its session.", *context.notices])
            raise CallFailedError("limit_exceeded", message, limit="resources", started=True)
    # As in a shell, so that a list and a string give the same code for the same signal.
    exit_code = 128 - reply.exit_code if reply.exit_code < 0 else reply.exit_code
    return {"output": "", "exit_code": exit_code, "error": None}


def _explain_fixed_user(terminal: Terminal) -> str:
    """Name the settings that keep a profile's commands to one user."""
    if terminal.is_sandboxed:
        return "Switching users needs another backend, or terminal.confine: false and a worker run by root."
    return {
        "docker": "See terminal.docker_user, docker_run_as_host_user and docker_extra_args, and the image.",
        "ssh": "Switching users needs terminal.ssh_user: root.",
        "local": "Switching users needs a worker that runs as root.",
    }.get(terminal.backend, "")
