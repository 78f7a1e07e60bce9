"""Handles the `exec` request: a command whose input and output travel unchanged on byte channels.

Channel 0 carries standard input and output, and channel 1 standard error. The command starts from the
session's directory and exported variables, and changes neither.
"""

from __future__ import annotations

import os
from contextlib import ExitStack

from ..protocol.argv import join_argv
from ..protocol.channels import WINDOW_BYTES
from .channels import open_channels
from .exec_launcher import FIXED_USER, REFUSAL_FD
from .foreground import LAST_OUTPUT_INTERVAL, MAX_LAST_OUTPUT_POLLS
from .job import Job
from .job_runner import JobRunner
from .loop import Timer
from .pipes import ChildDescriptors, Pipe, discard
from .requests import Request
from .shell_state import BACKGROUND_SCRIPT, COMMAND_FD, ShellState

MAX_LATE_BYTES = 4 * 1024 * 1024
"""How much output is awaited from other processes after the first one has exited."""


class ExactCommand:
    """One running `exec`. Creating the object starts the command."""

    def __init__(self, runner: JobRunner, shell: ShellState, request: Request) -> None:
        self._runner = runner
        self._request = request
        self._stop_reason: str | None = None
        self._has_ended = False
        self._written_at_exit: int | None = None
        self._timer: Timer | None = None
        self._refusal = bytearray()
        self._job, stdin, self._outputs = self._start(shell)
        self._open_outputs = len(self._outputs)
        self._job.tags = (shell,)
        self._job.on_change = self._check
        self._channels = open_channels(runner.loop, request, 2)
        self._channels[0].write_to(stdin)
        for channel, fd in zip(self._channels, self._outputs):
            channel.read_from(os.dup(fd), self._on_output_end)
            channel.on_change = self._check_size
        request.on_cancel = lambda: self._stop("cancel")
        if request.arguments["timeout"] is not None:
            self._timer = runner.loop.call_later(request.arguments["timeout"], lambda: self._stop("timeout"))

    def _start(self, shell: ShellState) -> tuple[Job, int, list[int]]:
        """Start the job. Return it with the guest's ends of its input and of its two outputs."""
        arguments = self._request.arguments
        cwd = shell.workdir(arguments["workdir"], self._request.notices, peek=True)
        description = {
            "launcher": "exec_launcher.launch",
            "line": arguments["command"],
            "cwd": cwd,
            "session_variables": {**shell.variables, "PWD": cwd},
            "own_variables": arguments["env"],
            "user": arguments["user"],
            "may_switch_user": arguments["may_switch_user"],
        }
        with ChildDescriptors(self._runner.loop) as child_fds, ExitStack() as on_failure:
            fds, ours = {}, []
            for number in (0, 1, 2):
                reader, writer = os.pipe()
                fds[number] = child_fds.own(writer if number else reader)
                ours.append(reader if number else writer)
                on_failure.callback(os.close, ours[-1])
            self._refusal_pipe, fds[REFUSAL_FD] = child_fds.output(self._refusal.extend)
            if not arguments["is_argv"]:
                bash = [shell.bash(), "--norc", "-c", BACKGROUND_SCRIPT, "bash"]
                description["line"] = join_argv(map(os.fsencode, bash))
                fds[COMMAND_FD] = child_fds.memory_file(arguments["command"].encode() + b"\0")
            job = self._runner.run(description, fds)
            on_failure.pop_all()
        return job, ours[0], ours[1:]

    @property
    def _written(self) -> int:
        return sum(it.written for it in self._channels)

    def _stop(self, reason: str) -> None:
        if not (self._has_ended or self._stop_reason):
            self._stop_reason = reason
            self._job.kill()

    def _check_size(self) -> None:
        if self._written > self._request.arguments["max_output"]:
            self._stop("output")
        elif self._written_at_exit is not None and self._written > self._written_at_exit + MAX_LATE_BYTES:
            self._end()

    def _on_output_end(self) -> None:
        self._open_outputs -= 1
        self._check()

    def _check(self) -> None:
        if self._job.exit_code is None or self._has_ended:
            return
        if self._job.is_tree_gone or not (self._open_outputs or self._stop_reason):
            self._end()
        elif self._written_at_exit is None and not self._stop_reason:
            self._cancel_timer()
            self._written_at_exit = self._written
            self._wait_for_silence(-1, MAX_LAST_OUTPUT_POLLS)

    def _wait_for_silence(self, written_before: int, polls_left: int) -> None:
        """End when no output has arrived since the previous poll, or when the polls run out.

        A child such as `tee` may still be forwarding output. While a window is full, it cannot be heard.
        """
        written = self._written
        if any(it.unacknowledged >= WINDOW_BYTES for it in self._channels):
            written = -1
        elif written == written_before or not polls_left:
            self._end()
            return
        else:
            polls_left -= 1
        self._timer = self._runner.loop.call_later(
            LAST_OUTPUT_INTERVAL, lambda: self._wait_for_silence(written, polls_left)
        )

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _end(self) -> None:
        if self._has_ended or (self._stop_reason and not self._job.is_tree_gone):
            return
        self._has_ended = True
        self._cancel_timer()
        self._refusal_pipe.drain()
        self._refusal_pipe.close()
        for channel, fd in zip(self._channels, self._outputs):
            channel.drain()
            channel.close()
            # Keep reading, or a child that is still running would get SIGPIPE at its next write.
            Pipe(self._runner.loop, fd, discard)
        notices = self._runner.explain(self._job, b"")
        self._request.notices += notices
        if notices and self._job.was_killed:
            self._stop_reason = self._stop_reason or "limit"
        if self._runner.quota is None or self._stop_reason:
            self._reply()
        else:
            self._request.on_cancel = self._reply
            self._runner.quota.after_job(self._request.notices, self._reply)

    def _reply(self) -> None:
        if self._stop_reason == "cancel":
            self._request.finish({"kind": "stopped"})
            return
        is_too_long = self._written > self._request.arguments["max_output"]
        self._request.done(
            exit_code=self._job.exit_code,
            stopped_by=self._stop_reason or ("output" if is_too_long else None),
            refusal=self._refusal.decode(errors="replace"),
            is_user_fixed=self._job.exit_code == FIXED_USER,
        )
