"""What backends share that can only run a command far away: the bridge, and the way to talk to it."""

import logging
import random
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol, TypeVar

from hermes_tasks.backends import bundle
from hermes_tasks.backends.base import NEEDS_PYTHON, BackendError, ImageBackend, Spec
from hermes_tasks.model.result import CallFailedError

ANSWER_SECONDS = 30
CONNECTION_ATTEMPTS = 4
QUIET_SECONDS: float = 3
LABEL = "hermes-tasks"
_MARKER = b"@hermes-tasks-bridge@\n"
# One line, for any login shell. It speaks first, so that whatever a start-up file printed can be skipped.
_FIRST_STAGE = (
    'import json,os,sys;os.write(1,b"@hermes-tasks-"+b"bridge@"+bytes([10]));'
    'bundle=json.loads(next(filter(bytes.strip,sys.stdin.buffer)));exec(bundle["sources"]["loader"])'
)
_FOR_PROMPTS = b"\n" * 8  # a start-up file may read a line or two
_BRIDGE_MODULES = ("loader", "bridge", "tree")
T = TypeVar("T")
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


class NoBridgeError(BackendError):
    """The command ended before it could answer."""


def with_retries(
    connect: Callable[[], T], passing: tuple[type[Exception], ...], attempts: int = CONNECTION_ATTEMPTS
) -> T:
    """Only for making a connection. Nothing that runs a command is ever tried again."""
    for attempt in range(attempts - 1):
        try:
            return connect()
        except passing:
            time.sleep(random.uniform(0.5, 1.5) * 0.2 * 2**attempt)
    return connect()


@contextmanager
def told_if_slow(spec: Spec, message: str) -> Iterator[None]:
    def tell() -> None:
        with suppress(CallFailedError):  # it is no longer wanted, and is destroyed once it has started
            spec.progress(message)

    timer = threading.Timer(QUIET_SECONDS, tell)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def ask_bridge(
    execute: Callable[[list[str]], Duplex], python: str, seconds: float = ANSWER_SECONDS, **request: Any
) -> tuple[dict[str, Any], socket.socket]:
    """Its answer, and the stream after that."""
    duplex = execute(bundle.python_running(python, _FIRST_STAGE))
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(_as_socket(duplex))
        said = b""
        try:
            stream.sendall(_FOR_PROMPTS)
            deadline = time.monotonic() + ANSWER_SECONDS
            while not (line := bundle.read_line(stream, deadline - time.monotonic())).endswith(_MARKER):
                said = (said + line)[-500:]
            stream.settimeout(seconds)
            stream.sendall(
                bundle.line("bridge", None if "settings" in request else _BRIDGE_MODULES, **request)
            )
            answer = bundle.answer_in(bundle.read_line(stream, seconds))
        except TimeoutError:
            raise BackendError("It did not answer in time. Does a start-up file wait for input?") from None
        except (EOFError, OSError):
            words = (duplex.errors().strip() or said.decode(errors="replace").strip())[-500:]
            raise NoBridgeError(NEEDS_PYTHON + (f". It said: {words}" if words else "")) from None
        on_failure.pop_all()
        return answer, stream


def attach_through(execute: Callable[[list[str]], Duplex], python: str, home: str) -> socket.socket | None:
    answer, stream = ask_bridge(execute, python, action="attach", path=home)
    if not answer.get("absent"):
        return stream
    stream.close()
    return None


def _as_socket(duplex: Duplex) -> socket.socket:
    """A real socket, so that the link needs to know of no other kind of stream."""
    ours, theirs = socket.socketpair()

    def copy(read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
        try:
            while data := read():
                write(data)
        except Exception as error:  # each library has its own way to say that the connection is gone
            logger.debug("A stream broke: %r", error)

    def inwards() -> None:
        copy(duplex.read, theirs.sendall)
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    def outwards() -> None:
        with theirs:
            copy(lambda: theirs.recv(256 * 1024), duplex.write)
            with suppress(OSError):
                theirs.shutdown(socket.SHUT_RD)
            with suppress(Exception):
                duplex.close()
            reader.join(ANSWER_SECONDS)

    reader = threading.Thread(target=inwards, name="stream-in", daemon=True)
    reader.start()
    threading.Thread(target=outwards, name="stream-out", daemon=True).start()
    return ours


class ContainerBackend(ImageBackend):
    """A backend that gives each environment a container, whose first process is the guest."""

    @property
    def cwd(self) -> str | None:
        """Inside the container."""
        return self.terminal.cwd

    def labels(self, spec: Spec) -> dict[str, str]:
        facts = {
            "namespace": self.context.namespace,
            "owner": self.context.owner,
            "profile": spec.profile,
            "environment": spec.id,
        }
        return {f"{LABEL}.{name}": value for name, value in facts.items()}

    @abstractmethod
    def start(self, spec: Spec, argv: list[str]) -> None:
        """Starts a container that runs `argv` and ends with it, with a writable `/tmp` and `/workspace`."""

    @abstractmethod
    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        """Runs `argv` in it as the same user, without a terminal. Gives None if it is gone or has stopped."""

    def create(self, spec: Spec) -> socket.socket:
        home = bundle.CONTAINER_HOME
        self.start(spec, bundle.anchor(self.python, spec.id, home))
        settings = bundle.settings(
            self.terminal, spec, home=home, own_workspace=bundle.CONTAINER_WORKSPACE, cwd=self.cwd
        )
        return ask_bridge(self._in(spec.id), self.python, action="deliver", path=home, settings=settings)[1]

    def attach(self, environment: str) -> socket.socket | None:
        try:
            return attach_through(self._in(environment), self.python, bundle.CONTAINER_HOME)
        except NoBridgeError:
            return None

    def _in(self, environment: str) -> Callable[[list[str]], Duplex]:
        def execute(argv: list[str]) -> Duplex:
            if (duplex := self.execute(environment, argv)) is None:
                raise NoBridgeError(f"Its container stopped at once. {NEEDS_PYTHON}")
            return duplex

        return execute
