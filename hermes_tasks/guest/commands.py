"""Shell commands: how any one is started, and how one is run in the foreground."""

from __future__ import annotations

import os
import re

from .capture import Capture, LiveOutput
from .foreground import Foreground, answer
from .jobs import KeeperPool
from .pipes import ChildEnds, Pipe
from .requests import Request
from .shell_state import BACKGROUND_SCRIPT, COMMAND_FD, STATE_FD, Shell, foreground_script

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


class Command:
    """A started command. One in the foreground has no input, and saves its shell's state when it ends."""

    def __init__(
        self,
        pool: KeeperPool,
        shell: Shell,
        request: Request,
        on_output: Callable[[bytes], object],
        *,
        foreground: bool = False,
    ) -> None:
        self.pty: bool = request.arguments["pty"]
        self.cwd = shell.workdir(request.arguments["workdir"], request.notices)
        self.before = shell.snapshot(pty=self.pty)
        self.input: Pipe | None = None
        self._state: Pipe | None = None
        self._saved = bytearray()
        script = foreground_script(request.arguments["command"]) if foreground else BACKGROUND_SCRIPT
        argv = [shell.bash(), "--norc", "-c", shell.terminal_prelude * self.pty + script, "bash"]
        with ChildEnds(pool.loop) as ends:
            if self.pty:
                self.output, stdout = ends.split(*_open_terminal(), on_output)
                self.input, stdin = self.output, stdout
            else:
                self.output, stdout = ends.output(on_output)
                self.input, stdin = (None, ends.nothing()) if foreground else ends.input()
            text = self.before.script_input(request.arguments["command"].encode())
            fds = {0: stdin, 1: stdout, 2: stdout, COMMAND_FD: ends.holding(text)}
            if foreground:
                self._state, fds[STATE_FD] = ends.output(self._save)
            env = {**self.before.variables, "PWD": self.cwd}
            self.job = pool.run({"argv": argv, "env": env, "cwd": self.cwd, "pty": self.pty}, fds)
            self.job.owners = (shell, request.arguments.get("parent"))
        request.notices += shell.startup_notices
        shell.startup_notices = []

    def take_state(self) -> bytes:
        if self._state is not None:
            self._state.drain()
            self._state.close()
        return bytes(self._saved)

    def _save(self, data: bytes) -> None:
        if len(self._saved) <= MAX_SAVED_STATE:
            self._saved += data


def run(pool: KeeperPool, shell: Shell, request: Request) -> None:
    live = LiveOutput(pool.loop, request)
    output = Capture(live, "stdout", request.arguments["keep_bytes"])
    command = Command(pool, shell, request, output.add, foreground=True)

    def on_end() -> None:
        saved = command.take_state()
        if not foreground.stopped:
            cwd = None if request.arguments["workdir"] else command.cwd
            was_saved = shell.absorb(saved, command.before, request.notices, cwd=cwd)
            if not was_saved and re.search(r"\b(cd|export|source)\s", request.arguments["command"]):
                request.notices.append(
                    "The shell ended abruptly, so its directory and variables were not kept."
                )
        if not command.output.closed and not command.job.alone:
            request.notices.append(LEFT_RUNNING_NOTICE)
        live.flush()
        answer(pool, request, command.job, stopped=foreground.stopped, stdout=output.summary())

    def end_input() -> None:
        # Nobody types at a foreground terminal, and each end of input answers one read only.
        if command.input is not None and not request.finished:
            command.input.write(END_OF_INPUT)
            pool.loop.later(END_OF_INPUT_INTERVAL, end_input)

    foreground = Foreground(pool.loop, command.job, command.output, on_end, leave_children=True)
    request.on_cancel = foreground.stop
    end_input()


def _open_terminal() -> tuple[int, int]:
    import fcntl
    import struct
    import termios

    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.ONLCR  # lines end as they do without a terminal
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    return ours, theirs
