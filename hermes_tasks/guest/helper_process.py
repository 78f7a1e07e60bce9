"""Runs the guest's own slow work in a process that is no job of the session.

Unlike a job, a helper is not subject to the session's rlimits, and neither counts as activity nor kills
leftover processes to make room. If no process can be started, the work takes turns with the event loop.
"""

from __future__ import annotations

import gc
import io
import json
import os
import select
import signal
import socket
from contextlib import suppress
from functools import partial

from ..protocol import process_tree
from .job_runner import JobRunner
from .loop import READ, WRITE, EventLoop
from .pipes import Pipe
from .requests import RequestError, encode_error, run_and_encode
from .subreaper import keep_only_control_socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any, Callable

    Work = Callable[[IO[bytes], IO[bytes]], dict[str, Any]]

BUFFER_BYTES = 256 * 1024
SHUTDOWN_TIMEOUT = 8.0
"""How long an exiting guest waits for a helper. The worker waits a little longer for the guest."""


class StreamClosedError(Exception):
    """The other end of a helper's stream has gone. Unlike an `OSError`, it says nothing about a file."""


class Helper:
    """Calls `work` with a reader and a writer, and then `on_end` with the final message for its result."""

    _stream: socket.socket

    def __init__(self, runner: JobRunner, work: Work, on_end: Callable[[dict[str, Any]], object]) -> None:
        self._runner = runner
        self._work = work
        self._on_end = on_end
        self._pid: int | None = None
        self._output = bytearray()

    def start(self, stream: socket.socket, niceness: int) -> None:
        """Start the work on a copy of `stream`."""
        self._stream = stream.dup()
        ours, theirs = os.pipe()
        try:
            self._pid = os.fork()
        except OSError:
            os.close(ours)
            self._runner.loop.call_later(0, self._run_on_loop)
        else:
            if self._pid == 0:
                self._run_in_child(theirs, niceness)
            self._stream.close()
            output = Pipe(self._runner.loop, ours, self._output.extend)
            output.on_close = partial(self._reap, self._pid)
            self._runner.helpers[self._pid] = partial(self._shut_down, self._pid, output)
        os.close(theirs)

    def read_cpu_ticks(self) -> list[bytes]:
        return process_tree.read_stat(self._pid)[11:13] if self._pid else []

    def kill(self) -> None:
        if self._pid is not None:
            process_tree.send_signal(self._pid, signal.SIGKILL)

    def _shut_down(self, pid: int, output: Pipe) -> None:
        """Have the process stop, and block while it finishes a commit or puts back what it has changed."""
        process_tree.send_signal(pid, signal.SIGTERM)
        ended = select.poll()
        ended.register(output.fd, select.POLLIN)
        ended.poll(SHUTDOWN_TIMEOUT * 1000)

    def _run_in_child(self, output: int, niceness: int) -> None:
        try:
            gc.freeze()  # garbage collection must not close descriptors whose numbers are reused
            os.dup2(output, 1)
            os.setsid()  # a signal for the guest's whole group must not interrupt a commit
            os.nice(niceness)
            message = self._run(_Stream(keep_only_control_socket(self._stream), None))
            with open(1, "w", closefd=False) as file:
                json.dump(message, file)
        finally:
            os._exit(0)

    def _run_on_loop(self) -> None:
        self._runner.helpers[os.getpid()] = lambda: None
        with self._stream:
            self._stream.setblocking(False)
            message = self._run(_Stream(self._stream, self._runner.loop))
        del self._runner.helpers[os.getpid()]
        self._on_end(message)

    def _run(self, stream: _Stream) -> dict[str, Any]:
        source, sink = io.BufferedReader(stream, BUFFER_BYTES), io.BufferedWriter(stream, BUFFER_BYTES)

        def work() -> dict[str, Any]:
            try:
                return self._work(source, sink)
            except (EOFError, StreamClosedError):
                return {"kind": "stopped"}

        try:
            return run_and_encode(work)
        finally:
            stream.close()  # or the writer would try to flush when it is collected

    def _reap(self, pid: int) -> None:
        self._pid = None
        del self._runner.helpers[pid]
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        try:
            message = json.loads(self._output)
        except ValueError:
            message = encode_error(
                RequestError("The work was killed partway. It may have run out of memory.")
            )
        self._on_end(message)


class _Stream(io.RawIOBase):
    """A socket as a file. With a `loop`, the socket does not block, and each use gives the loop a turn."""

    def __init__(self, stream: socket.socket, loop: EventLoop | None) -> None:
        self._stream = stream
        self._loop = loop

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._transfer(self._stream.recv_into, buffer, READ)

    def write(self, data: Any) -> int:
        return self._transfer(self._stream.send, data, WRITE)

    def _transfer(self, function: Callable[[Any], int], buffer: Any, event: int) -> int:
        while self._loop is None or self._take_turn(self._loop, event):
            try:
                return function(buffer)
            except BlockingIOError:
                continue
            except OSError:
                break
        raise StreamClosedError

    def _take_turn(self, loop: EventLoop, event: int) -> bool:
        """Run the loop once, which waits no longer than until the socket is ready."""
        loop.watch(self._stream.fileno(), event, lambda: None)
        try:
            loop.run_once()
        finally:
            loop.watch(self._stream.fileno(), event, None)
        return loop.running
