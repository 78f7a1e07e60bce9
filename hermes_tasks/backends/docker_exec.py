"""The standard streams of a `docker exec`."""

import select
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1
_RECEIVE_BYTES = 256 * 1024
_POLL_MILLISECONDS = 5000
"""A wait ends this often, in case `close` has freed its descriptor for another file."""
T = TypeVar("T")


class DockerExec:
    """A `Duplex` for `docker exec`. Input is raw, and each piece of output has a header naming its stream.

    OpenSSL does not let two threads use one connection at once. The socket is therefore non-blocking, and the
    reader and the writer take a lock to use it.
    """

    def __init__(self, connection: Any) -> None:
        # The SDK returns a `socket.SocketIO` around the socket, or with TLS the socket itself.
        self._socket = getattr(connection, "_sock", connection)
        self._response_file = connection._response.raw._fp.fp  # kept, because collecting it closes the socket
        self._socket.setblocking(False)
        self._lock = threading.Lock()
        self._errors = b""
        self._received = bytearray()
        with suppress(OSError):  # output that arrived with the HTTP headers is in the response's buffer
            self._received += self._response_file.read1() or b""

    def read(self) -> bytes:
        while len(header := self._take(_HEADER.size)) == _HEADER.size:
            stream, length = _HEADER.unpack(header)
            data = self._take(length)
            if stream == _STDOUT and data:
                return data
            self._errors = (self._errors + data)[-1000:]
        return b""

    def write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._when_ready(partial(self._socket.send, unsent), select.POLLOUT) :]

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # closing alone sends no end of input
            self._response_file.close()
            self._socket.close()

    def errors(self) -> str:
        return self._errors.decode(errors="replace")

    def _take(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer if the stream ends first."""
        receive = partial(self._socket.recv, _RECEIVE_BYTES)
        while len(self._received) < count and (data := self._when_ready(receive, select.POLLIN)):
            self._received += data
        taken = bytes(memoryview(self._received)[:count])
        del self._received[:count]
        return taken

    def _when_ready(self, operation: Callable[[], T], event: int) -> T:
        """Run an operation of the socket, and wait for `event` for as long as it would block."""
        while True:
            poller = select.poll()
            with self._lock:
                try:
                    return operation()
                except BlockingIOError:
                    poller.register(self._socket, event)
                except ssl.SSLWantReadError:
                    poller.register(self._socket, select.POLLIN)
                except ssl.SSLWantWriteError:
                    poller.register(self._socket, select.POLLOUT)
            poller.poll(_POLL_MILLISECONDS)
