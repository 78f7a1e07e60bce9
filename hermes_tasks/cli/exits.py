"""How a command ends. The exit codes follow the shell's and those of `timeout`."""

import signal
from typing import TYPE_CHECKING

from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError, StoreError

if TYPE_CHECKING:
    from hermes_tasks.model.result import Result

USAGE_ERROR = 2
TIMED_OUT = 124
FAILED = 125
"""The fleet failed, as opposed to the command or the tool."""
INTERRUPTED = 130
_FLEET_FAILURES = ("no_worker", "overloaded", "backend_unavailable", "workspace_unreachable")


def exit_code(result: "Result", *, of_process: bool) -> int:
    """With `of_process`, the exit code in the result is that of the command or program that was run."""
    from hermes_tasks.model.result import is_output_dropped

    if result.status == "lost" or (result.error and result.error.code in _FLEET_FAILURES):
        return FAILED
    if result.status in ("timeout", "cancelled"):
        return TIMED_OUT if result.status == "timeout" else INTERRUPTED
    own = result.value.get("exit_code") if of_process and isinstance(result.value, dict) else None
    # -1 marks a call that was refused. Any other code below zero is a signal.
    if isinstance(own, int) and own != 0 and not (own == -1 and result.error):
        return own if own > 0 else 128 - own
    if result.status not in ("ok", "proposed"):
        return 1
    return FAILED if is_output_dropped(result) else 0  # or a pipeline would take no output for the answer


def exit_code_for_error(error: HermesTasksError) -> int:
    return FAILED if isinstance(error, BrokerUnavailableError | StoreError) else USAGE_ERROR


def interrupt_on_signals() -> None:
    """Each acts as Ctrl-C does, so that the command can clear up."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for signum in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
        signal.signal(signum, signal.default_int_handler)
