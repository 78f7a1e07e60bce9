"""What backends share that can only run a command far away: the bridge, and the way to talk to it."""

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
_MARKER = b"@hermes-tasks-bridge@\n"
# One line, for any login shell. It speaks first, so that whatever a start-up file printed can be skipped.
_FIRST_STAGE = (
    'import json,os,sys;os.write(1,b"@hermes-tasks-"+b"bridge@"+bytes([10]));'
    'bundle=json.loads(next(filter(bytes.strip,sys.stdin.buffer)));exec(bundle["sources"]["guest.loader"])'
)
_BLANK_LINES = b"\n" * 8  # a start-up file may read a line or two
_PROXY_MODULES = (
    "guest.loader",
    "guest.stdio_proxy",
    "protocol.crash_report",
    "protocol.folders",
    "protocol.process_tree",
)
logger = logging.getLogger(__name__)


class Duplex(Protocol):
    """A running command. One thread reads while another writes."""

    def read(self) -> bytes:
        """Waits for some of its standard output. Gives no bytes at the end."""

    def write(self, data: bytes) -> None:
        """Sends all of it to its standard input."""

    def close(self) -> None:
        """Ends its standard input, makes a waiting `read` return, and frees the connection."""

    def errors(self) -> str:
        """What it has written to standard error, without waiting for more."""


class ProxyExitedError(BackendError):
    """The command ended before it could answer."""


def call_proxy(
    execute: Callable[[list[str]], Duplex], python: str, timeout: float = ANSWER_TIMEOUT, **request: Any
) -> tuple[dict[str, Any], socket.socket]:
    """Its answer, and the stream after that."""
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
            stream.sendall(
                bundle.encode(
                    "guest.stdio_proxy", None if "settings" in request else _PROXY_MODULES, **request
                )
            )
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
    answer, stream = call_proxy(execute, python, action="attach", path=home)
    if not answer.get("absent"):
        return stream
    stream.close()
    log_guest_error(environment, answer.get("crash"), is_fatal=True)
    return None


def get_last_modified(execute: Callable[[list[str]], Duplex], python: str, folder: str) -> float | None:
    """When anything in a remote folder last changed, or None if the answer is not a time."""
    answer, stream = call_proxy(execute, python, WALK_TIMEOUT, action="modified", path=folder)
    stream.close()
    modified = answer.get("modified")
    return modified if isinstance(modified, float) and math.isfinite(modified) else None


def as_socket(duplex: Duplex) -> socket.socket:
    """A real socket, so that the link needs to know of no other kind of stream."""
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
