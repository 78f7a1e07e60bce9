"""The worker's side of `hermes-tasks shell`, which passes the gate as the `terminal` tool.

The gate sees a script as the command. For an interactive shell it sees `INTERACTIVE_COMMAND`, and no keys.
"""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from hermes_tasks.catalog.tool import Arguments
from hermes_tasks.common.text import shorten
from hermes_tasks.execution.relay import relay
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.model.result import Message, Result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.terminal import TERMINAL

INTERACTIVE_COMMAND = "bash -i"
_MAX_PROMPT_NAME_CHARS = 24


class _Terminal(Message):
    """The person's terminal, as it was when the shell was opened."""

    term: str = Field(pattern=r"^[\w.+-]{0,64}$")
    rows: int = Field(ge=1, le=0xFFFF)
    columns: int = Field(ge=1, le=0xFFFF)


class _ShellReply(Message):
    """The reply to `shell`."""

    exit_code: int = Field(ge=-255, le=255)


def open_shell(call: RunningCall) -> Result:
    """Run the operation `shell`, whose arguments are `person` and either `terminal` or `script`."""
    given = call.parse_arguments()
    terminal = _Terminal.model_validate(given["terminal"]) if "terminal" in given else None
    command = INTERACTIVE_COMMAND if terminal else given["script"]
    tool = replace(TERMINAL, run=partial(_run, call, terminal))
    with call.open_context(call.load_config(), {tool.name: tool}) as context:
        context = replace(context, person=shorten(context.mask(given["person"]), 100))
        return context.gate(context, tool.name, json.dumps({"command": command}, ensure_ascii=False))


def _run(
    call: RunningCall, terminal: _Terminal | None, context: ToolContext, arguments: Arguments
) -> dict[str, Any]:
    name = shorten(context.session_name, _MAX_PROMPT_NAME_CHARS)
    request = {
        "terminal": terminal and {**terminal.model_dump(), "name": name},
        "script": None if terminal else arguments["command"],
    }
    reply = relay(call, context, "shell", request, _ShellReply, channels=2)
    # bash reports a signal in this way too. It keeps -1 for a call that was refused.
    exit_code = 128 - reply.exit_code if reply.exit_code < 0 else reply.exit_code
    return {"output": "", "exit_code": exit_code, "error": None}
