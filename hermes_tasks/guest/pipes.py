"""Descriptors that the loop reads and writes without ever blocking."""

from __future__ import annotations

import os
import select
import time

from .loop import READ, WRITE, EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

CHUNK_BYTES = 256 * 1024


def discard(_: object) -> None:
    """A callback that ignores its argument."""


class Pipe:
    """Owns one descriptor. What arrives goes to `on_data`; what is written waits until it can be sent."""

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
        """Takes what is there already. The bound is for a writer that never pauses."""
        for _ in range(64):
            if self.closed or not self._read():
                return

    def write(self, data: bytes) -> None:
        if self.writable:
            self._unsent += data
            self._flush()

    def flush_blocking(self, deadline: float) -> None:
        """Sends what is waiting without the loop, and blocks for that until `deadline` at most."""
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
        except OSError:  # how a terminal or a reset socket says that it has ended
            data = b""
        self.received += len(data)
        if not data:
            self.close()
        elif self.on_data is not None:
            self.on_data(data)
        return bool(data)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self.fd, self._unsent[:CHUNK_BYTES])]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            # A descriptor that is also read is closed by its reader, after the last of its data.
            self._closing = self._closing or self.on_data is None
        self._loop.watch(self.fd, WRITE, self._flush if self._unsent else None)
        if self._closing and not self._unsent:
            self.close()


class ChildDescriptors:
    """The descriptors meant for a child, which this process closes once the child has them."""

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
        self._fds.append(fd)
        return fd

    def split(self, ours: int, theirs: int, on_data: Callable[[bytes], object] | None) -> tuple[Pipe, int]:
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
        """A nameless file that holds `data`. Unlike an argument, it can be of any length."""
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
