"""The registry of operations: everything that a call's record can ask a worker to do.

To add an operation, write a function that takes a `RunningCall` and returns a `Result`, and enter it in
`OPERATIONS`. Then add the client method that submits a `NewCall` with the operation's name. Queueing, limits,
cancellation, deadlines and storing the result are the same for every operation.

- An operation that a model can ask for must pass the gate, as `_call_tool` does.
- One that only the gateway's own code can ask for goes through `_run_audited`, as `_transfer` does.
- One that should leave no audit entry, like `_get_info`, is submitted with `is_audited=False`.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hermes_tasks.common.text import shorten
from hermes_tasks.environments.replies import InfoReply
from hermes_tasks.execution import exact_commands, transfers
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.sanitize import sanitize_result
from hermes_tasks.execution.snapshots import forking, reading, restoring, results
from hermes_tasks.execution.user_shell import open_shell
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.names import ENVIRONMENT_TOOLS

_PLAN_MODE_MESSAGE = "The session is in plan mode, in which nothing is written to its environment."


@dataclass(frozen=True)
class Operation:
    """How a worker runs one kind of call."""

    run: Callable[[RunningCall], Result]
    """It may raise `CallFailedError` instead of returning a failed result."""
    shows_notices: bool = False
    """Whether the caller sees the result's notices. If not, those about the environment are kept."""
    is_recoverable: bool = False
    """Whether another worker can take a call over, by running the operation again from its start.

    It must then have no effect except through `ToolContext.request`, or none that matters if it is repeated.
    Given the same replies, it must send the same requests.
    """


def _call_tool(call: RunningCall) -> Result:
    """Run a tool through the gate. Applying a proposal is a tool call whose record names the proposal."""
    with call.open_context(call.load_config()) as context:
        return context.gate(context, call.claimed.tool, call.fetch_arguments)  # this is `Gate.run`


def _get_info(call: RunningCall) -> Result:
    """Describe the session's environment, starting it if necessary."""
    with call.open_context(call.load_config()) as context:
        info = context.request("info", {}, InfoReply, is_repeatable=True).model_dump()
        value = {"backend": context.profile.terminal.backend, **info}
        return sanitize_result(Result(status="ok", value=value), context)


def _transfer(request: str, call: RunningCall, *, writes: bool) -> Result:
    paths = transfers.decode_paths(call.parse_arguments())
    work = partial(transfers.transfer, call, request, paths, writes=writes)
    return _run_audited(call, work, summary=str(paths), writes=writes)


def _use_snapshots(work: Callable[..., Any], call: RunningCall, *, writes: bool = False) -> Result:
    arguments = call.parse_arguments()
    run = partial(results.run_exactly, work, call, arguments)
    return _run_audited(call, run, summary=results.summarize(arguments), writes=writes, is_exact=True)


def _close(call: RunningCall) -> Result:
    """Stop a closed root session's tool sources and its environment."""
    dependencies = call.dependencies
    dependencies.services.source_manager.end_session(call.claimed.session.token)
    dependencies.retry_until_halted(partial(dependencies.environments.close, call.claimed))
    return Result(status="ok")


def _close_children(call: RunningCall) -> Result:
    """Tell the guest, if there is one, that delegated sessions have closed. Their root session stays open."""
    dependencies = call.dependencies
    # A guest that has had no worker for its lifetime exits, and its jobs end with it.
    give_up_at = time.monotonic() + call.load_config().settings.profile.terminal.lifetime_seconds
    close = dependencies.environments.close_children
    dependencies.retry_until_halted(
        partial(close, call.claimed, call.parse_arguments(), call.cancel_scope, give_up_at)
    )
    return Result(status="ok")


# The names are stored in call records.
OPERATIONS: dict[str, Operation] = {
    "tool": Operation(_call_tool, shows_notices=True),
    "info": Operation(_get_info, is_recoverable=True),
    "exec": Operation(exact_commands.execute, is_recoverable=True),
    "upload": Operation(partial(_transfer, "upload", writes=True), is_recoverable=True),
    "download": Operation(partial(_transfer, "download", writes=False), is_recoverable=True),
    "write_bytes": Operation(partial(_transfer, "write_bytes", writes=True), is_recoverable=True),
    "read_bytes": Operation(partial(_transfer, "read_bytes", writes=False), is_recoverable=True),
    "snapshot": Operation(partial(_use_snapshots, reading.take_snapshot), is_recoverable=True),
    "snapshots": Operation(partial(_use_snapshots, reading.list_snapshots), is_recoverable=True),
    "changes": Operation(partial(_use_snapshots, reading.list_changes), is_recoverable=True),
    "restore": Operation(partial(_use_snapshots, restoring.restore, writes=True), is_recoverable=True),
    "fork": Operation(partial(_use_snapshots, forking.fork), is_recoverable=True),
    "shell": Operation(open_shell, is_recoverable=True),
    "close": Operation(_close, is_recoverable=True),
    "close_children": Operation(_close_children, is_recoverable=True),
}


def operations_with_notices() -> list[str]:
    return [name for name, operation in OPERATIONS.items() if operation.shows_notices]


def list_recoverable() -> list[str]:
    """Return the names of the recoverable operations, and those of such tools as `tool:<name>`."""
    tools = [f"tool:{name}" for name in sorted((*ENVIRONMENT_TOOLS, "execute_code"))]
    return [*tools, *(name for name, operation in OPERATIONS.items() if operation.is_recoverable)]


def get_operation(name: str) -> Operation:
    if name not in OPERATIONS:
        message = f"This worker does not have the operation '{shorten(name)}'. Upgrade the workers."
        raise CallFailedError("tool_unavailable", message, started=False)
    return OPERATIONS[name]


def _run_audited(
    call: RunningCall,
    work: Callable[[ToolContext], Any],
    *,
    summary: str,
    writes: bool,
    is_exact: bool = False,
) -> Result:
    """Run `work` on behalf of the gateway, and return a result with the value that it returns.

    It does not pass the gate, so it needs no toolset and no approval. It is audited with `summary`, its
    result is sanitized, and plan mode refuses it if it `writes`. A value that `is_exact` is neither masked
    nor truncated.
    """
    config = call.load_config()
    is_refused = writes and config.scope.plan_mode and not call.history.environment
    with call.open_context(config) as context:
        audit_entry = {
            "id": context.id,
            "tool": call.claimed.tool,
            "summary": shorten(context.mask(summary), 300),
            "backend": context.profile.terminal.backend,
            "decision": "deny" if is_refused else "allow",
        }
        call.recorder.final_audit_entry = audit_entry
        call.recorder.record(audit_entry, at_once=True)
        try:
            if is_refused:
                raise CallFailedError("blocked", _PLAN_MODE_MESSAGE, started=False)
            result = Result(status="ok", value=work(context))
        except CallFailedError as error:
            result = error.result()
        if result.status == "denied":  # the guest may have refused a path
            audit_entry["decision"] = "deny"
        if is_exact and result.error is None:
            return sanitize_result(Result(status="ok"), context).model_copy(update={"value": result.value})
        return sanitize_result(result, context)
