"""Foreground jobs: those that a request waits for, and that are killed when the request is cancelled."""

from __future__ import annotations

import json

from .job import Job
from .job_runner import JobRunner
from .loop import EventLoop, Timer
from .pipes import ChildDescriptors, Pipe, discard
from .requests import Request, RequestError, decode_bytes, encode_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# When the job's first process has exited, a child such as `tee` may still be forwarding output.
LAST_OUTPUT_INTERVAL = 0.1
MAX_LAST_OUTPUT_POLLS = 15
OUTPUT_TAIL_BYTES = 4096
KILLED_NOTICE = "A process was killed with SIGKILL. If nothing of yours sent that, it ran out of memory."


class ForegroundJob:
    """Waits for a job, and calls `on_end` once, when the job has ended and its output has been read.

    With `leave_children`, processes that outlive the job's first process keep running. Otherwise they are
    killed. `stopped` is true if `stop` killed the job.
    """

    def __init__(
        self, loop: EventLoop, job: Job, output: Pipe, on_end: Callable[[], object], *, leave_children: bool
    ) -> None:
        self.stopped = False
        self._loop = loop
        self._job = job
        self._output = output
        self._on_end: Callable[[], object] | None = on_end
        self._leave_children = leave_children
        self._silence_timer: Timer | None = None
        job.on_change = output.on_close = self._check

    def stop(self) -> None:
        if self._on_end is not None:
            self.stopped = True
            self._job.kill()

    def _check(self) -> None:
        if self._job.exit_code is None or self._on_end is None:
            return
        if self._job.is_tree_gone:
            self._end()
        elif self.stopped or not self._leave_children:
            self._job.kill()
        elif self._output.closed:
            self._end()
        elif self._silence_timer is None:
            self._wait_for_silence(-1, MAX_LAST_OUTPUT_POLLS)

    def _wait_for_silence(self, bytes_before: int, polls_left: int) -> None:
        """End when no output has arrived since the previous poll, or when the polls run out."""
        received = self._output.received
        if received == bytes_before or not polls_left:
            self._end()
        else:
            self._silence_timer = self._loop.call_later(
                LAST_OUTPUT_INTERVAL, lambda: self._wait_for_silence(received, polls_left - 1)
            )

    def _end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if self._silence_timer is not None:
            self._silence_timer.cancel()
        self._output.drain()
        # Keep reading, or a child that is still running would get SIGPIPE at its next write.
        self._output.on_data = discard
        if on_end is not None:
            on_end()


def send_result(
    runner: JobRunner, request: Request, job: Job, *, stopped: bool, **streams: dict[str, Any]
) -> None:
    """Reply to a `command` or `program` request, with notices about any limits that the job hit."""
    texts = (decode_bytes(it["head"]) + decode_bytes(it["tail"]) for it in streams.values() if job.exit_code)
    notices = runner.explain(job, b"".join(text[-OUTPUT_TAIL_BYTES:] for text in texts))
    request.notices += notices
    if not notices and job.was_killed and not stopped:
        request.notices.append(KILLED_NOTICE)

    def finish() -> None:
        request.done(exit_code=job.exit_code, stopped=stopped, **streams)

    if runner.quota is None or stopped:
        finish()
    else:
        request.on_cancel = finish
        runner.quota.after_job(request.notices, finish)


def call_in_child(
    runner: JobRunner, request: Request, function: str, cwd: str, stdin: int | None = None, **arguments: Any
) -> Job:
    """Run a function of the guest in a child process, and reply to `request` with its result.

    `function` names it as in "paging.read_page". Its arguments and the dict that it returns must be JSON. The
    child does not block other requests, and is killed if the request is cancelled.
    """
    result = bytearray()
    with ChildDescriptors(runner.loop) as child_fds:
        output, stdout = child_fds.output(result.extend)
        fds = {0: child_fds.devnull() if stdin is None else stdin, 1: stdout, 2: child_fds.devnull()}
        job = runner.run({"function": function, "arguments": arguments, "cwd": cwd}, fds)

    def on_end() -> None:
        if job.exit_code == 0:
            request.notices += job.notices
            request.finish(json.loads(result))
        elif run.stopped:
            request.finish({"kind": "stopped"})
        else:
            causes = runner.explain(job, b"")
            if not causes and job.was_killed:
                causes = ["It may have run out of memory."]
            message = " ".join([f"The work ended abruptly, with exit code {job.exit_code}.", *causes])
            request.finish(encode_error(RequestError(message)))

    run = ForegroundJob(runner.loop, job, output, on_end, leave_children=False)
    request.on_cancel = run.stop
    return job
