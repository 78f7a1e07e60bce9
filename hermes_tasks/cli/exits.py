"""The commands' exit codes, which follow the conventions of the shell and of `timeout`."""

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


def exit_code(result: "Result", *, is_process: bool) -> int:
    """Return the exit code for a result. If the call ran a command or program, pass its code through."""
    from hermes_tasks.model.result import is_output_dropped

    if result.status == "lost" or (result.error and result.error.code in _FLEET_FAILURES):
        return FAILED
    if result.status == "timeout":
        return TIMED_OUT
    if result.status == "cancelled":
        return INTERRUPTED
    code = result.value.get("exit_code") if is_process and isinstance(result.value, dict) else None
    # A refused call has the exit code -1. Any other negative code is the number of a signal.
    if isinstance(code, int) and code != 0 and not (code == -1 and result.error):
        return code if code > 0 else 128 - code
    if result.status not in ("ok", "proposed"):
        return 1
    # If the output was dropped, a success code would make a pipeline take the empty output for the answer.
    return FAILED if is_output_dropped(result) else 0


def exit_code_for_error(error: HermesTasksError) -> int:
    return FAILED if isinstance(error, BrokerUnavailableError | StoreError) else USAGE_ERROR


def interrupt_on_signals() -> None:
    """Make the stop signals raise `KeyboardInterrupt`, so that the command can clean up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` has it ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)
