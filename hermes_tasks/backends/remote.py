"""Reaches a guest through a backend that can only run a command, as Docker and SSH can.

The command is the stdio proxy (`guest/stdio_proxy.py`). It performs one action, such as starting the guest or
listing a folder, and answers with a line of JSON. If the action connects to a guest, the proxy then copies
bytes between its own standard streams and the guest's socket.
"""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from hermes_tasks.backends import bundle
from hermes_tasks.backends.base import NEEDS_PYTHON, BackendError
from hermes_tasks.backends.crashes import log_guest_error

ANSWER_TIMEOUT = 30
WALK_TIMEOUT = 300
"""How long the proxy may take to walk a whole workspace."""
_MARKER = b"@hermes-tasks-proxy@\n"
# This is one line, so that any login shell can pass it on. It prints the marker first, which lets the worker
# skip whatever the shell's start-up files have printed.
_FIRST_STAGE = (
    'import json,os,sys;os.write(1,b"@hermes-tasks-"+b"proxy@"+bytes([10]));'
    'bundle=json.loads(next(filter(bytes.strip,sys.stdin.buffer)));exec(bundle["sources"]["guest.loader"])'
)
_BLANK_LINES = b"\n" * 8  # sent first, in case a start-up file reads from standard input
_PROXY_MODULES = (
    "guest.loader",
    "guest.stdio_proxy",
    "protocol.crash_report",
    "protocol.folders",
    "protocol.process_tree",
)
logger = logging.getLogger(__name__)


class Duplex(Protocol):
    """The standard streams of a running command, as `ContainerBackend.execute` returns them.

    Any object with these four methods will do. One thread calls `read` while another calls `write` and
    `close`. The data is binary, and must pass through unchanged. An exception from `read` or `write` ends the
    stream.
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
        """Close the command's standard input, make a waiting `read` return, and free the connection."""

    def errors(self) -> str:
        """Report the command's standard error, to explain why it failed. This must not block.

        Returns:
            What the command has written there so far, or the end of that. It may be empty.
        """


class ProxyExitedError(BackendError):
    """The stdio proxy could not be started, or exited before it answered."""


def call_proxy(
    execute: Callable[[list[str]], Duplex], python: str, timeout: float = ANSWER_TIMEOUT, **request: Any
) -> tuple[dict[str, Any], socket.socket]:
    """Start the stdio proxy and send it `request`. Return its answer and the stream, which is still open."""
    duplex = execute(bundle.python_command(python, _FIRST_STAGE))
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(as_socket(duplex))
        startup_output = b""
        try:
            stream.sendall(_BLANK_LINES)
            deadline = time.monotonic() + ANSWER_TIMEOUT
            while not (line := bundle.read_line(stream, deadline - time.monotonic())).endswith(_MARKER):
                startup_output = (startup_output + line)[-500:]
            stream.settimeout(timeout)
            modules = None if "settings" in request else _PROXY_MODULES  # starting a guest takes them all
            stream.sendall(bundle.encode("guest.stdio_proxy", modules, **request))
            answer = bundle.parse_answer(bundle.read_line(stream, timeout))
        except TimeoutError:
            raise BackendError("It did not answer in time. Does a start-up file wait for input?") from None
        except (EOFError, OSError):
            output = (duplex.errors().strip() or startup_output.decode(errors="replace").strip())[-500:]
            raise ProxyExitedError(NEEDS_PYTHON + (f". It said: {output}" if output else "")) from None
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
    """Return a socket that two threads connect to `duplex`, so that the worker deals only in sockets."""
    ours, theirs = socket.socketpair()

    def copy(read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
        try:
            while data := read():
                write(data)
        except Exception as error:  # each library has its own way to say that the connection is gone
            logger.debug("A stream broke: %r", error)

    def copy_from_command() -> None:
        copy(duplex.read, theirs.sendall)
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    def copy_to_command() -> None:
        with theirs:
            copy(lambda: theirs.recv(256 * 1024), duplex.write)
            with suppress(OSError):
                theirs.shutdown(socket.SHUT_RD)
            with suppress(Exception):
                duplex.close()
            reader.join(ANSWER_TIMEOUT)

    reader = threading.Thread(target=copy_from_command, name="stream-in", daemon=True)
    reader.start()
    threading.Thread(target=copy_to_command, name="stream-out", daemon=True).start()
    return ours
