"""Non-blocking descriptors for the event loop, and the descriptors that a child process starts with."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress

from .loop import READ, WRITE, EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

CHUNK_BYTES = 256 * 1024


def discard(_: object) -> None:
    """Ignore the argument. This is a callback for output that nobody needs."""


class Pipe:
    """A non-blocking pipe, socket or terminal. It owns its descriptor.

    Incoming data goes to `on_data`. Outgoing data is buffered until the descriptor accepts it.
    """

    def __init__(self, loop: EventLoop, fd: int, on_data: Callable[[bytes], object] | None = None) -> None:
        self.fd = fd
        self.closed = False
        self.received = 0
        self.on_data = on_data
        self.on_close: Callable[[], object] | None = None
        self._loop = loop
        self._unsent = bytearray()
        self._closing = False
        os.set_blocking(fd, False)
        if on_data is not None:
            loop.watch(fd, READ, self._read)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    @property
    def writable(self) -> bool:
        return not (self.closed or self._closing)

    def drain(self) -> None:
        """Read the data that is available now. The loop is bounded in case the writer never pauses."""
        for _ in range(64):
            if self.closed or not self._read():
                return

    def write(self, data: bytes) -> None:
        if not self.writable:
            return
        sent = 0
        if not self._unsent and len(data) > CHUNK_BYTES:  # buffer only the part that does not fit
            with suppress(OSError):
                sent = os.write(self.fd, data)
        self._unsent += memoryview(data)[sent:]
        self._flush()

    def flush_blocking(self, deadline: float) -> None:
        """Send the buffered data without the event loop, blocking until `deadline` at the latest."""
        writable = select.poll()
        writable.register(self.fd, select.POLLOUT)
        while self._unsent and writable.poll(max(0.0, deadline - time.monotonic()) * 1000):
            self._flush()

    def close_when_sent(self) -> None:
        self._closing = True
        if not self._unsent:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._unsent.clear()
        self._loop.watch(self.fd, READ, None)
        self._loop.watch(self.fd, WRITE, None)
        os.close(self.fd)
        on_close, self.on_close, self.on_data = self.on_close, None, None
        if on_close is not None:
            on_close()

    def _read(self) -> bool:
        try:
            data = os.read(self.fd, CHUNK_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # a terminal or a reset socket signals its end with an error
            data = b""
        self.received += len(data)
        if not data:
            self.close()
        elif self.on_data is not None:
            self.on_data(data)
        return bool(data)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self.fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            # If the descriptor is also being read, `_read` closes it after the last data.
            self._closing = self._closing or self.on_data is None
        self._loop.watch(self.fd, WRITE, self._flush if self._unsent else None)
        if self._closing and not self._unsent:
            self.close()


class ChildDescriptors:
    """Creates the descriptors for a child process, and closes this process's copies on exit.

    Methods that create a pipe return the parent's `Pipe` and the child's descriptor. If the block raises, the
    parent's pipes are closed too.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._fds: list[int] = []
        self._parent_pipes: list[Pipe] = []

    def __enter__(self) -> ChildDescriptors:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for fd in self._fds:
            os.close(fd)
        if error_type is not None:
            for pipe in self._parent_pipes:
                pipe.close()

    def own(self, fd: int) -> int:
        """Close `fd` on exit, and return it."""
        self._fds.append(fd)
        return fd

    def split(self, ours: int, theirs: int, on_data: Callable[[bytes], object] | None) -> tuple[Pipe, int]:
        """Wrap `ours` in a `Pipe`, and close `theirs` on exit."""
        self._parent_pipes.append(Pipe(self._loop, ours, on_data))
        return self._parent_pipes[-1], self.own(theirs)

    def output(self, on_data: Callable[[bytes], object]) -> tuple[Pipe, int]:
        return self.split(*os.pipe(), on_data)

    def input(self) -> tuple[Pipe, int]:
        theirs, ours = os.pipe()
        return self.split(ours, theirs, None)

    def devnull(self) -> int:
        return self.own(os.open(os.devnull, os.O_RDWR))

    def memory_file(self, data: bytes) -> int:
        """Return an anonymous file that holds `data`. Unlike a command line, it has no size limit."""
        if hasattr(os, "memfd_create"):
            fd = self.own(os.memfd_create("hermes-tasks"))
        else:
            import tempfile

            with tempfile.TemporaryFile() as nameless:
                fd = self.own(os.dup(nameless.fileno()))
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
            file.seek(0)
        return fd
