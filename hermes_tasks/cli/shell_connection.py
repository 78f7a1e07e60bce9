"""Connects this process's standard streams to a shell in a session."""

import os
import re
import select
import signal
import threading

import click

from hermes_tasks import Client
from hermes_tasks.cli import local_terminal
from hermes_tasks.cli.approval_prompt import ApprovalPrompt
from hermes_tasks.cli.local_terminal import STDERR, STDIN, STDOUT, LocalTerminal
from hermes_tasks.client import internal
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.arguments import MIB
from hermes_tasks.model.result import Result
from hermes_tasks.protocol.channels import PACKET_BYTES
from hermes_tasks.protocol.terminal import TERMINAL_SIZE

MAX_SCRIPT_BYTES = 2 * MIB
_TERMINAL_STEP_BYTES = 4096
"""Keys are sent between two steps, so a slow terminal must not make a step long."""
_SCRIPT_HINT_AFTER = 1
_KILLED = 128 + signal.SIGKILL


class ShellConnection:
    """Runs one shell: an interactive one, or else the script on standard input."""

    def __init__(self, client: Client, profile: str, session_id: str, *, is_interactive: bool) -> None:
        self._is_interactive = is_interactive
        self._prompt = ApprovalPrompt(client)
        self._is_submitted = threading.Event()
        self._call = internal.prepare_shell(
            client, profile, session_id, self._on_approval, is_interactive=is_interactive
        )
        self._main, self._second = self._call.channels

    def run(self) -> Result:
        if self._is_interactive:
            return self._run_interactive()
        return self._call.run({"script": _read_script()}, lambda: self._print_output(PACKET_BYTES))

    def _run_interactive(self) -> Result:
        def send_size(rows: int, columns: int) -> None:
            self._second.write(TERMINAL_SIZE.pack(rows, columns))

        def step() -> bool:
            # Until the shell has started, Ctrl-C must cancel it, and an approval prompt needs the keyboard.
            if self._main.is_open and not terminal.is_started:
                terminal.start()
            return self._print_output(_TERMINAL_STEP_BYTES)

        rows, columns = local_terminal.get_size()
        term = os.environ.get("TERM", "")
        given = {
            "term": term if re.fullmatch(r"[\w.+-]{1,64}", term, re.ASCII) else "",
            "rows": rows,
            "columns": columns,
        }
        with LocalTerminal(self._main.write, send_size, lambda: self._main.room > 0) as terminal:
            result = self._call.run({"terminal": given}, step)
            terminal.has_ended_cleanly = result.status == "ok" and result.value["exit_code"] != _KILLED
        return result

    def _print_output(self, max_bytes: int) -> bool:
        self._is_submitted.set()
        output, errors = self._main.read(max_bytes), self._second.read(max_bytes)
        try:
            local_terminal.write_all(STDOUT, output)
            local_terminal.write_all(STDERR, errors)
        except BrokenPipeError:  # click then exits quietly
            raise
        except OSError as error:
            raise click.ClickException(f"The output cannot be written: {error.strerror}.") from None
        return bool(output or errors)

    def _on_approval(self, request: ApprovalRequest) -> str | None:
        """Ask about this shell's own request only. The agent's are for whoever answers them otherwise."""
        self._is_submitted.wait()
        return self._prompt(request) if request.id == self._call.id else None


def _read_script() -> str:
    """Read standard input to its end, because the guard has to judge a script before any of it runs."""
    try:
        if not select.select([STDIN], [], [], _SCRIPT_HINT_AFTER)[0]:
            click.secho("Standard input is not a terminal. Reading a script from it.", dim=True, err=True)
        with open(STDIN, "rb", closefd=False) as stdin:
            data = stdin.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise click.UsageError(f"Standard input cannot be read: {error.strerror}.") from None
    if not data.strip():
        raise click.UsageError("Standard input is not a terminal, and has no script.")
    if len(data) > MAX_SCRIPT_BYTES:
        raise click.UsageError(f"A script can be at most {MAX_SCRIPT_BYTES // MIB} MiB.")
    script = data.decode(errors="replace")
    if "\0" in script or script.encode() != data:
        raise click.UsageError("A script must be UTF-8 text with no NUL in it.")
    return script
