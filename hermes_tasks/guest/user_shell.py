"""Handles the `shell` request: a bash for a person, which starts from the session's state and saves nothing.

Channel 0 carries the keys and the terminal's output, and channel 1 the terminal's new sizes. With a `script`
there is no terminal and no input: channel 0 then carries standard output, and channel 1 standard error.
"""

from __future__ import annotations

import fcntl
import os
import struct
import termios
from contextlib import ExitStack

from ..protocol.channels import WINDOW_BYTES
from ..protocol.terminal import TERMINAL_SIZE, TERMINAL_WINDOW_BYTES
from .channels import open_channels
from .job import Job
from .job_runner import JobRunner
from .loop import Timer
from .pipes import ChildDescriptors
from .requests import Request
from .shell_state import BACKGROUND_SCRIPT, COMMAND_FD, DEFAULT_TERM, ShellState

TERMINATE_AFTER, KILL_AFTER = 0.25, 2.0
"""When the shell has exited or been hung up on, its processes get this long, as an editor needs to save."""
LEFT_RUNNING_NOTICE = "The processes that the shell left running have been ended."
_TERMINFO_FOLDERS = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
# bash runs this at its first prompt. `--rcfile` would also read the system's bashrc, which commands do not.
# Without HISTFILE, nothing that is typed is saved. The prompt refers to the name, so it is never expanded.
_PREPARE = (
    "builtin unset PROMPT_COMMAND HISTFILE TMOUT PS1; builtin export -n __hermes_name; "
    r"""PS1='[$__hermes_name] \W\$ '"""
)


class UserShell:
    """One running `shell`. Creating the object starts bash."""

    def __init__(self, runner: JobRunner, shell: ShellState, request: Request) -> None:
        self._runner = runner
        self._request = request
        self._timers: list[Timer] = []
        self._terminal: int | None = None
        with ExitStack() as on_failure:
            self._job, ends = self._start(shell, on_failure)
            on_failure.pop_all()
        self._job.tags = (shell,)
        self._job.on_change = self._check
        window = TERMINAL_WINDOW_BYTES if request.arguments["terminal"] else WINDOW_BYTES
        self._main, self._second = open_channels(runner.loop, request, 2, window)
        self._main.read_from(ends[0])
        if request.arguments["terminal"]:
            self._main.write_to(ends[1])
            self._terminal = ends[2]
            self._second.on_change = self._resize
        else:
            self._second.read_from(ends[1])
        request.on_cancel = self._hang_up

    def _start(self, shell: ShellState, on_failure: ExitStack) -> tuple[Job, list[int]]:
        """Start bash. Return its job, and the guest's ends of its two outputs or three of its terminal."""
        terminal, script = self._request.arguments["terminal"], self._request.arguments["script"]
        cwd, start_state = shell.cwd([], peek=True), shell.start_state(pty=False)
        argv, env = [shell.bash(), "--norc"], {**start_state.variables, "PWD": cwd}
        ends: list[int] = []

        def keep(fd: int) -> None:
            on_failure.callback(os.close, fd)
            ends.append(fd)

        with ChildDescriptors(self._runner.loop) as child_fds:
            if terminal:
                ours, theirs = map(child_fds.own, os.openpty())
                for _ in range(3):
                    keep(os.dup(ours))
                _set_size(ours, terminal["rows"], terminal["columns"])
                _erase_whole_characters(theirs)
                fds = dict.fromkeys((0, 1, 2), theirs)
                argv.append("-i")
                env.update(
                    TERM=_choose_term(terminal["term"], env),
                    PROMPT_COMMAND=BACKGROUND_SCRIPT,
                    HISTFILE="",
                    __hermes_name=terminal["name"],
                )
            else:
                fds = {0: child_fds.devnull()}
                for number in (1, 2):
                    reader, writer = os.pipe()
                    keep(reader)
                    fds[number] = child_fds.own(writer)
                argv += ["-c", BACKGROUND_SCRIPT, "bash"]
            code = _PREPARE if terminal else script
            fds[COMMAND_FD] = child_fds.memory_file(start_state.build_script_input(code.encode()))
            return self._runner.run({"argv": argv, "env": env, "cwd": cwd, "pty": bool(terminal)}, fds), ends

    def _resize(self) -> None:
        sizes = self._second.read(self._second.readable // TERMINAL_SIZE.size * TERMINAL_SIZE.size)
        if sizes and self._terminal is not None:
            _set_size(self._terminal, *TERMINAL_SIZE.unpack(sizes[-TERMINAL_SIZE.size :]))

    def _hang_up(self) -> None:
        """Close the terminal, which sends SIGHUP to the shell and its jobs."""
        self._main.close()
        self._close_terminal()
        self._end_processes_soon()

    def _close_terminal(self) -> None:
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def _end_processes_soon(self) -> None:
        if not (self._timers or self._job.is_tree_gone):
            call_later = self._runner.loop.call_later
            self._timers = [
                call_later(TERMINATE_AFTER, self._terminate),
                call_later(KILL_AFTER, self._job.kill),
            ]

    def _terminate(self) -> None:
        self._request.notices.append(LEFT_RUNNING_NOTICE)
        self._job.terminate()

    def _check(self) -> None:
        if not self._job.is_tree_gone:
            if self._job.exit_code is not None:
                self._end_processes_soon()
            return
        for timer in self._timers:
            timer.cancel()
        self._request.notices += self._runner.explain(self._job, b"")
        if self._request.is_cancelled:
            self._request.finish({"kind": "stopped"})
        else:
            self._request.done(exit_code=self._job.exit_code)
        self._close_terminal()


def _set_size(terminal: int, rows: int, columns: int) -> None:
    """Set a terminal's size. The kernel sends SIGWINCH to its foreground job."""
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _erase_whole_characters(terminal: int) -> None:
    """Have backspace erase all the bytes of a UTF-8 character, for programs that do no line editing."""
    settings = termios.tcgetattr(terminal)
    settings[0] |= 0o40000  # IUTF8, which `termios` lacks before Python 3.13
    termios.tcsetattr(terminal, termios.TCSANOW, settings)


def _choose_term(wanted: str, env: dict[str, str]) -> str:
    """Return the person's terminal type if the environment has a description of it, or else a common one."""
    folders = [env.get("TERMINFO"), *env.get("TERMINFO_DIRS", "").split(":"), *_TERMINFO_FOLDERS]
    folders.append(os.path.join(env.get("HOME", "/"), ".terminfo"))
    is_known = wanted and any(
        os.path.isfile(os.path.join(folder, initial, wanted))
        for folder in filter(None, folders)
        for initial in (wanted[0], f"{ord(wanted[0]):x}")  # macOS names the folders in hexadecimal
    )
    return wanted if is_known or wanted == "dumb" else DEFAULT_TERM
