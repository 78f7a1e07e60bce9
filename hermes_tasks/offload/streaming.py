"""Runs a function that reads and writes a socket, in a child process or on a thread.

Unlike the work of `run_in_child`, it may take long and have effects, and it sees the worker's variables.
"""

import dataclasses
import gc
import os
import pickle
import select
import socket
import threading
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from hermes_tasks.common import heap
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.offload.child import capture_outcome
from hermes_tasks.offload.jobs import ChildFailedError, fork_server, rebuild_exception
from hermes_tasks.offload.processes import ChildProcess

T = TypeVar("T")
BUFFER_BYTES = 1024 * 1024
_POLL_MILLISECONDS = 100
_GC_THRESHOLD = 50_000
"""A job keeps batches of thousands of small objects, which frequent collections would only look through."""


class StreamingJob(Generic[T]):
    """Calls `work` with a socket, whose other end is `stream`. It is closed when the outcome is known.

    `what` starts the message of a `ChildFailedError`. With a `niceness`, the work runs in a child process.
    """

    def __init__(self, work: "partial[T]", what: str, niceness: int | None) -> None:
        self._what = what
        self._process: ChildProcess | None = None
        self._outcome: tuple[Any, ...] | None = None
        self._has_ended = threading.Event()
        self.stream, theirs = socket.socketpair()
        try:
            for end in (self.stream, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            if niceness is None:
                threading.Thread(
                    target=self._run_here, args=(work, theirs), name="stream", daemon=True
                ).start()
            else:
                with theirs:
                    self._start_child(work, theirs, niceness)
        except (OSError, RuntimeError):
            theirs.close()
            self.close()
            raise ChildFailedError(what, "start") from None

    def result(self, cancel_scope: CancelScope) -> T:
        """Wait for the work to end, and return its result or raise its exception."""
        while not self._wait():
            cancel_scope.raise_if_cancelled()
        if self._outcome is None:
            raise ChildFailedError(self._what, "memory")
        if len(self._outcome) == 1:
            return cast(T, self._outcome[0])
        raise rebuild_exception(*self._outcome)

    def close(self) -> None:
        """Kill the child. A thread ends when it next uses its socket."""
        if self._process is not None:
            self._process.close()
        self.stream.close()

    def _run_here(self, work: "partial[T]", stream: socket.socket) -> None:
        with stream:
            self._outcome = _run(work, stream)
            self._has_ended.set()

    def _start_child(self, work: "partial[T]", stream: socket.socket, niceness: int) -> None:
        self._process = fork_server.fork(work.func.__module__, f"{__name__}:main")
        socket.send_fds(self._process.socket, [b"\0"], [stream.fileno()])
        self._process.socket.sendall(
            pickle.dumps((work, niceness, dict(os.environ), dataclasses.asdict(TIMINGS)))
        )

    def _wait(self) -> bool:
        if self._process is None or self._has_ended.is_set():
            return self._has_ended.wait(_POLL_MILLISECONDS / 1000)
        poll = select.poll()
        poll.register(self._process.socket, select.POLLIN)
        if poll.poll(_POLL_MILLISECONDS):
            with (
                suppress(OSError, EOFError, pickle.UnpicklingError),
                self._process.socket.makefile("rb") as file,
            ):
                self._outcome = pickle.load(file)
            self._has_ended.set()
        return self._has_ended.is_set()


def _run(work: "partial[Any]", stream: socket.socket) -> tuple[Any, ...]:
    try:
        return capture_outcome(partial(work, stream))
    except Exception:
        return RuntimeError, (traceback.format_exc(limit=-20)[-10_000:],), {}


def main() -> None:
    control = socket.socket(fileno=0)
    (fd,) = socket.recv_fds(control, 1, 1)[1]
    work, niceness, variables, timings = pickle.load(control.makefile("rb"))
    os.nice(niceness)
    heap.use_single_heap(2 * BUFFER_BYTES, 8 * BUFFER_BYTES)
    gc.set_threshold(_GC_THRESHOLD)
    os.environ.update(variables)
    for name, value in timings.items():
        setattr(TIMINGS, name, value)
    stream = socket.socket(fileno=fd)
    outcome = pickle.dumps(_run(work, stream))
    with suppress(OSError):  # the worker starts to read the outcome when the stream ends
        stream.shutdown(socket.SHUT_RDWR)
    control.sendall(outcome)
