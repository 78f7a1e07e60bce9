"""The worker's handles on the processes that run JavaScript (`engine/program.py`)."""

import select
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import json_chunks
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES
from hermes_tasks.offload.processes import ChildProcess, ForkServer

MAX_LINE_BYTES = 4 * MAX_ARGUMENT_BYTES
_MAIN = f"{__package__}.engine.program:main"


class Engine:
    """The process of one program. Leaving the `with` block kills it."""

    def __init__(self, process: ChildProcess) -> None:
        self._process = process
        self._sending = threading.Lock()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: dict[str, Any]) -> None:
        """Send a message as one line of JSON. Any thread may call this."""
        with self._sending, suppress(OSError):  # if the process has ended, `read_batches` finds that out
            buffer = b""
            for chunk in chain(json_chunks(message), [b"\n"]):
                if len(buffer) >= CHUNK_BYTES:
                    self._process.socket.sendall(buffer)
                    buffer = b""
                buffer += chunk
            self._process.socket.sendall(buffer)

    def read_batches(self, cancel_scope: CancelScope) -> Iterator[list[Payload]]:
        """Yield the process's lines in batches, as they arrive, until it ends or is cancelled."""
        poll, unfinished = select.poll(), Payload()
        poll.register(self._process.socket, select.POLLIN)
        with cancel_scope.on_cancel(lambda _: self._process.kill()), suppress(ConnectionError):
            while not cancel_scope.reason and unfinished.size < MAX_LINE_BYTES:
                if not poll.poll(min(cancel_scope.remaining() or 0, 60) * 1000):
                    continue
                if not (data := self._process.socket.recv(CHUNK_BYTES)):
                    return
                first, *others = data.split(b"\n")
                unfinished.append(first)
                if others:
                    *lines, unfinished = unfinished, *map(Payload, others)
                    yield lines

    def wait(self) -> tuple[int | None, int]:
        """Kill the process, and return its exit code and peak memory, or `(None, 0)` if unknown."""
        with suppress(OSError):
            return self._process.wait()
        return None, 0

    def measure_cpu_seconds(self) -> float:
        """Kill the process, and return the CPU time that it has used."""
        self.wait()  # after an earlier wait, this returns at once
        return self._process.cpu_seconds

    def close(self) -> None:
        self._process.kill()
        with self._sending:
            self._process.close()


class EngineFactory:
    """Creates engines, and keeps one pre-forked after the first program has run.

    It has its own fork server, so that a program's process contains nothing but the engine.
    """

    def __init__(self) -> None:
        self._server = ForkServer()
        self._warm: ChildProcess | None = None
        self._lock = threading.Lock()

    def take(self) -> Engine:
        with self._lock:
            warm, self._warm = self._warm, None
        if warm is not None and _has_ended(warm):
            warm.close()
            warm = None
        return Engine(warm or self._server.fork(_MAIN))

    def prefork(self) -> None:
        with self._lock, suppress(OSError):  # the next `take` tries again, and reports the error
            self._warm = self._warm or self._server.fork(_MAIN)


def _has_ended(warm: ChildProcess) -> bool:
    """Return whether a pre-forked process has died.

    It sends nothing, so a readable socket means that it has.
    """
    poll = select.poll()
    poll.register(warm.socket, select.POLLIN)
    return bool(poll.poll(0))
