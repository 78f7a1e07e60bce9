"""Reaches a guest through a backend that can only run a command, as Docker and SSH can.

The command is the stdio proxy (`guest/stdio_proxy.py`). It performs one action, such as starting the guest or
listing a folder, and answers with a line of JSON. If the action connects to a guest, the proxy then copies
bytes between its own standard streams and the guest's socket.
"""

import logging
import math
import select
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from hermes_tasks.backends import bundle
from hermes_tasks.backends.base import NEEDS_PYTHON, BackendError
from hermes_tasks.backends.crashes import log_guest_error
from hermes_tasks.protocol import proxy_chunks

ANSWER_TIMEOUT = 30
WALK_TIMEOUT = 300
"""How long the proxy may take to walk a whole workspace."""
FLUSH_TIMEOUT: float = 2
"""How long a closed stream may take to deliver what was written to it."""
_MARKER = b"@hermes-tasks-proxy@\n"
# This is one line, so that any login shell can pass it on. It prints the marker first, which lets the worker
# skip whatever the shell's start-up files have printed. The alarm ends it if the connection stalls.
_FIRST_STAGE = (
    f"import json,os,signal,sys;signal.alarm({10 * ANSWER_TIMEOUT});"
    'os.write(1,b"@hermes-tasks-"+b"proxy@"+bytes([10]));'
    'bundle=json.loads(next(filter(bytes.strip,sys.stdin.buffer)));exec(bundle["sources"]["guest.loader"])'
)
_BLANK_LINES = b"\n" * 8  # sent first, in case a start-up file reads from standard input
_PROXY_MODULES = (
    "guest.loader",
    "guest.stdio_proxy",
    "protocol.crash_report",
    "protocol.folders",
    "protocol.process_tree",
    "protocol.proxy_chunks",
)
logger = logging.getLogger(__name__)


class Duplex(Protocol):
    """The standard streams of a running command, as `ContainerBackend.execute` returns them.

    Any object with these four methods will do. One thread calls `read` while another calls `write` and
    `close`. If a `write` is stuck, a third thread calls `close`. The data is binary, and must pass through
    unchanged. An exception from `read` or `write` ends the stream.
    """

    def read(self) -> bytes:
        """Wait until the command writes to its standard output.

        Returns:
            The bytes that are available, or `b""` once the output has ended.
        """

    def write(self, data: bytes) -> None:
        """Write to the command's standard input, without leaving anything in a buffer.

        Args:
            data: The bytes to write. All of them must be written.
        """

    def close(self) -> None:
        """Close the command's standard input, end a waiting `read` or `write`, and free the connection."""

    def errors(self) -> str:
        """Report the command's standard error, to explain why it failed. This must not block.

        Returns:
            What the command has written there so far, or the end of that. It may be empty.
        """


class ProxyError(BackendError):
    """The service could be reached, but the stdio proxy did not run there, or did not answer."""


class ProxyExitedError(ProxyError):
    """The stdio proxy could not be started, or its stream ended before it answered."""


class _ProxyDuplex:
    """A `Duplex` whose output is only what the stdio proxy wrote: the marker, and then its chunks' data."""

    def __init__(self, command: Duplex) -> None:
        self.write, self.close = command.write, command.close
        self._command = command
        self._received = bytearray()
        self._has_started = False

    def read(self) -> bytes:
        while (data := self._take()) is None:
            if not (received := self._command.read()):
                return b""
            self._received += received
        return data

    def errors(self) -> str:
        startup_output = "" if self._has_started else bytes(self._received).decode(errors="replace")
        return (self._command.errors().strip() or startup_output.strip())[-500:]

    def _take(self) -> bytes | None:
        if not self._has_started:
            _, marker, rest = self._received.partition(_MARKER)
            self._received, self._has_started = rest if marker else self._received[-2000:], bool(marker)
            return _MARKER if marker else None
        try:
            return proxy_chunks.take(self._received)
        except proxy_chunks.ForeignOutputError:
            logger.warning("Another program wrote to the stream from an environment, so it was closed.")
            raise


def call_proxy(
    execute: Callable[[list[str]], Duplex], python: str, timeout: float = ANSWER_TIMEOUT, **request: Any
) -> tuple[dict[str, Any], socket.socket]:
    """Start the stdio proxy and send it `request`. Return its answer and the stream, which is still open."""
    duplex = _ProxyDuplex(execute(bundle.python_command(python, _FIRST_STAGE)))
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(as_socket(duplex))
        try:
            stream.sendall(_BLANK_LINES)
            bundle.read_line(stream, ANSWER_TIMEOUT)  # the marker
            stream.settimeout(timeout)
            modules = None if "settings" in request else _PROXY_MODULES  # starting a guest takes them all
            stream.sendall(bundle.encode("guest.stdio_proxy", modules, **request))
            answer = bundle.parse_answer(bundle.read_line(stream, timeout))
        except TimeoutError:
            raise ProxyError("It did not answer in time. Does a start-up file wait for input?") from None
        except (EOFError, OSError):
            said = f". It said: {output}" if (output := duplex.errors()) else ""
            raise ProxyExitedError(f"The stream ended before it answered. {NEEDS_PYTHON}{said}") from None
        except BackendError as error:
            raise ProxyError(*error.args) from None
        on_failure.pop_all()
        return answer, stream


def attach_via_proxy(
    execute: Callable[[list[str]], Duplex], python: str, environment: str, home: str
) -> socket.socket | None:
    """Return a stream to the guest whose folder is `home`. If it is gone, log its crash and return None."""
    answer, stream = call_proxy(execute, python, action="attach", path=home)
    if not answer.get("absent"):
        return stream
    stream.close()
    log_guest_error(environment, answer.get("crash"), is_fatal=True)
    return None


def get_last_modified(execute: Callable[[list[str]], Duplex], python: str, folder: str) -> float | None:
    """Return when anything in a remote folder last changed, or None if the answer is not a time."""
    answer, stream = call_proxy(execute, python, WALK_TIMEOUT, action="modified", path=folder)
    stream.close()
    modified = answer.get("modified")
    return modified if isinstance(modified, float) and math.isfinite(modified) else None


def as_socket(duplex: Duplex) -> socket.socket:
    """Return a socket that threads connect to `duplex`, so that the worker deals only in sockets.

    Closing the socket closes `duplex`, even if its connection has stalled in the middle of a write.
    """
    ours, theirs = socket.socketpair()
    _Bridge(duplex, theirs).start()
    return ours


class _Bridge:
    """Copies between a `Duplex` and a socket, with a thread for each direction and one that cleans up."""

    def __init__(self, duplex: Duplex, end: socket.socket) -> None:
        self._duplex = duplex
        self._socket = end
        self._closing = threading.Lock()
        self._reader = threading.Thread(target=self._copy_from_command, name="stream-in", daemon=True)
        self._writer = threading.Thread(target=self._copy_to_command, name="stream-out", daemon=True)

    def start(self) -> None:
        self._reader.start()
        self._writer.start()
        threading.Thread(target=self._clean_up, name="stream-end", daemon=True).start()

    def _copy_from_command(self) -> None:
        _copy(self._duplex.read, self._socket.sendall)
        self._shut_down()

    def _copy_to_command(self) -> None:
        _copy(lambda: self._socket.recv(256 * 1024), self._duplex.write)
        if not self._wait_for_hang_up(0):
            self._reader.join(FLUSH_TIMEOUT)  # a write failed, and the command may have said why it exited
        self._shut_down()
        self._close_duplex()

    def _clean_up(self) -> None:
        with self._socket:
            self._wait_for_hang_up(None)
            self._writer.join(FLUSH_TIMEOUT)
            self._close_duplex()
            self._writer.join(ANSWER_TIMEOUT)
            self._reader.join(ANSWER_TIMEOUT)

    def _wait_for_hang_up(self, milliseconds: int | None) -> bool:
        """Return whether either end of the socket was shut down or closed within that time."""
        if self._socket.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(milliseconds))

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _close_duplex(self) -> None:
        if self._closing.acquire(blocking=False):  # never released, so that only the first caller closes it
            with suppress(Exception):
                self._duplex.close()


def _copy(read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
    try:
        while data := read():
            write(data)
    except Exception as error:  # each library has its own way to say that the connection is gone
        logger.debug("A stream broke: %r", error)
