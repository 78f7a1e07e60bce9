"""Runs shell commands. `run` handles the `command` request, which is what the `terminal` tool sends.

Each command is a new bash process under a subreaper (`job_runner.py`). The process restores the session's
shell state, runs the command, and prints the new state for the guest to keep (`shell_state.py`).
"""

from __future__ import annotations

import os
import re

from .capture import LiveOutputSender, OutputCapture
from .foreground import ForegroundJob, send_result
from .job_runner import JobRunner
from .pipes import ChildDescriptors, Pipe
from .requests import Request
from .shell_state import BACKGROUND_SCRIPT, COMMAND_FD, STATE_FD, ShellState, build_foreground_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

END_OF_INPUT = b"\x04"
END_OF_INPUT_INTERVAL = 0.2
MAX_SAVED_STATE = 64 * 1024 * 1024
LEFT_RUNNING_NOTICE = (
    "It left a process running, whose later output is dropped. Use 'background' to keep that."
)
ROWS, COLUMNS = 40, 160


class ShellCommand:
    """A bash process that runs one command. Creating the object starts the process.

    A foreground command has no input, and saves the shell's state when it ends. A background command has an
    input pipe, and saves nothing.
    """

    def __init__(
        self,
        runner: JobRunner,
        shell: ShellState,
        request: Request,
        on_output: Callable[[bytes], object],
        *,
        foreground: bool = False,
    ) -> None:
        self.pty: bool = request.arguments["pty"]
        self.cwd = shell.workdir(request.arguments["workdir"], request.notices)
        self.start_state = shell.start_state(pty=self.pty)
        self.input: Pipe | None = None
        self._state: Pipe | None = None
        self._saved = bytearray()
        self._risky_variables = shell.list_risky_variables() if foreground else []
        script = build_foreground_script(request.arguments["command"]) if foreground else BACKGROUND_SCRIPT
        if self.pty:
            script = shell.pty_prelude + script
        argv = [shell.bash(), "--norc", "-c", script, "bash"]
        with ChildDescriptors(runner.loop) as child_fds:
            if self.pty:
                self.output, stdout = child_fds.split(*_open_terminal(), on_output)
                self.input, stdin = self.output, stdout
            else:
                self.output, stdout = child_fds.output(on_output)
                self.input, stdin = (None, child_fds.devnull()) if foreground else child_fds.input()
            text = self.start_state.build_script_input(request.arguments["command"].encode())
            fds = {0: stdin, 1: stdout, 2: stdout, COMMAND_FD: child_fds.memory_file(text)}
            if foreground:
                self._state, fds[STATE_FD] = child_fds.output(self._save)
            env = {**self.start_state.variables, "PWD": self.cwd}
            self.job = runner.run({"argv": argv, "env": env, "cwd": self.cwd, "pty": self.pty}, fds)
            self.job.tags = (shell, request.arguments.get("parent"))
            if self._risky_variables:
                self._script_input = open(os.dup(fds[COMMAND_FD]), "rb", 0)  # noqa: SIM115
        request.notices += shell.startup_notices
        shell.startup_notices = []

    def read_saved_state(self) -> bytes:
        """Return the state that bash printed as it ended, for `ShellState.apply_saved_state`."""
        if self._state is not None:
            self._state.drain()
            self._state.close()
        return bytes(self._saved)

    def find_fatal_variables(self) -> list[str]:
        """Return the variables to blame if bash has ended before it read the command. Call it once."""
        if not self._risky_variables:
            return []
        with self._script_input:
            return [] if self._script_input.tell() else self._risky_variables

    def _save(self, data: bytes) -> None:
        if len(self._saved) <= MAX_SAVED_STATE:
            self._saved += data


def run(runner: JobRunner, shell: ShellState, request: Request) -> None:
    """Start a command in the foreground, and reply with its exit code and output when it ends."""
    live = LiveOutputSender(runner.loop, request)
    output = OutputCapture(live, "stdout", request.arguments["keep_bytes"])
    command = ShellCommand(runner, shell, request, output.add, foreground=True)

    def on_end() -> None:
        saved, fatal = command.read_saved_state(), command.find_fatal_variables()
        if fatal and not foreground.stopped:
            shell.reset_variables(fatal)
            request.notices.append(
                f"The command did not run: bash cannot start with the exported {' and '.join(fatal)}. "
                "That export has been undone."
            )
        elif not foreground.stopped:
            cwd = None if request.arguments["workdir"] else command.cwd
            was_saved = shell.apply_saved_state(saved, command.start_state, request.notices, cwd=cwd)
            if not was_saved and re.search(r"\b(cd|export|source)\s", request.arguments["command"]):
                request.notices.append(
                    "The shell ended abruptly, so its directory and variables were not kept."
                )
        if not command.output.closed and not command.job.is_tree_gone:
            request.notices.append(LEFT_RUNNING_NOTICE)
        live.flush()
        send_result(runner, request, command.job, stopped=foreground.stopped, stdout=output.summary())

    def end_input() -> None:
        # Nobody types at a foreground terminal, so send end-of-file repeatedly. Each one ends only a single
        # read.
        if command.input is not None and not request.finished:
            command.input.write(END_OF_INPUT)
            runner.loop.call_later(END_OF_INPUT_INTERVAL, end_input)

    foreground = ForegroundJob(runner.loop, command.job, command.output, on_end, leave_children=True)
    request.on_cancel = foreground.stop
    end_input()


def _open_terminal() -> tuple[int, int]:
    import fcntl
    import struct
    import termios

    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.ONLCR  # keep "\n" as it is, as a pipe would
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    return ours, theirs
