"""Jobs that a request waits for, and that die when it is cancelled."""

from __future__ import annotations

import json

from .jobs import Job, KeeperPool
from .loop import Loop, Timer
from .pipes import ChildEnds, Pipe
from .requests import Request, RequestError, failure, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# For output still on its way through a child such as `tee` when the first process has exited.
LAST_OUTPUT_PATIENCE = 0.1
LAST_OUTPUT_ROUNDS = 15
EXPLAINED_BYTES = 4096
KILLED_NOTICE = "A process was killed with SIGKILL. If nothing of yours sent that, it ran out of memory."


class Foreground:
    """Calls `on_end` once, when the job is over and its output has been read."""

    def __init__(
        self, loop: Loop, job: Job, output: Pipe, on_end: Callable[[], object], *, leave_children: bool
    ) -> None:
        self.stopped = False
        self._loop = loop
        self._job = job
        self._output = output
        self._on_end: Callable[[], object] | None = on_end
        self._leave_children = leave_children
        self._patience: Timer | None = None
        job.on_change = output.on_close = self._check

    def stop(self) -> None:
        if self._on_end is not None:
            self.stopped = True
            self._job.kill()

    def _check(self) -> None:
        if self._job.exit_code is None or self._on_end is None:
            return
        if self._job.alone:
            self._end()
        elif self.stopped or not self._leave_children:
            self._job.kill()
        elif self._output.closed:
            self._end()
        elif self._patience is None:
            self._await_silence(-1, LAST_OUTPUT_ROUNDS)

    def _await_silence(self, bytes_before: int, rounds: int) -> None:
        received = self._output.received
        if received == bytes_before or not rounds:
            self._end()
        else:
            self._patience = self._loop.later(
                LAST_OUTPUT_PATIENCE, lambda: self._await_silence(received, rounds - 1)
            )

    def _end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if self._patience is not None:
            self._patience.cancel()
        self._output.drain()
        # A child that lives on keeps a reader, or its next write would kill it.
        self._output.on_data = len
        if on_end is not None:
            on_end()


def answer(pool: KeeperPool, request: Request, job: Job, *, stopped: bool, **streams: dict[str, Any]) -> None:
    """Answers for a command or a program that has ended, and tells of the limits that it hit."""
    texts = (unpack(it["head"]) + unpack(it["tail"]) for it in streams.values() if job.exit_code)
    notices = pool.explain(job, b"".join(text[-EXPLAINED_BYTES:] for text in texts))
    request.notices += notices or [KILLED_NOTICE] * (job.was_killed and not stopped)

    def finish() -> None:
        request.done(exit_code=job.exit_code, stopped=stopped, **streams)

    if pool.quota is None or stopped:
        finish()
    else:
        request.on_cancel = finish
        pool.quota.after_job(request.notices, finish)


def call_in_child(
    pool: KeeperPool, request: Request, function: str, cwd: str, stdin: int | None = None, **arguments: Any
) -> Job:
    """Answers with the result of `module.function`, run where it can take long and be killed."""
    result = bytearray()
    with ChildEnds(pool.loop) as ends:
        output, stdout = ends.output(result.extend)
        fds = {0: ends.nothing() if stdin is None else stdin, 1: stdout, 2: ends.nothing()}
        job = pool.run({"function": function, "arguments": arguments, "cwd": cwd}, fds)

    def on_end() -> None:
        if job.exit_code == 0:
            request.notices += job.notices
            request.finish(json.loads(result))
        elif run.stopped:
            request.finish({"kind": "stopped"})
        else:
            causes = pool.explain(job, b"") or ["It may have run out of memory."] * job.was_killed
            message = " ".join([f"The work ended abruptly, with exit code {job.exit_code}.", *causes])
            request.finish(failure(RequestError(message)))

    run = Foreground(pool.loop, job, output, on_end, leave_children=False)
    request.on_cancel = run.stop
    return job
