"""The local backend: a guest is a process on the worker's machine, behind a socket in the state folder."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hermes_tasks.backends import bundle, variables
from hermes_tasks.backends.base import Backend, BackendError, Spec
from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.address import BrokerAddress


class LocalBackend(Backend):
    def __init__(self, state: StateFolder, address: BrokerAddress) -> None:
        self._state = state
        self._address = address
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def place(self) -> str:
        return self._state.id

    def attach(self, spec: Spec) -> socket.socket | None:
        try:
            return _connect(self._home(spec))
        except OSError:
            return None

    def create(self, spec: Spec) -> socket.socket:
        try:
            return self._launch(spec, self._workspace(spec), self._state.folder("guests", spec.token))
        except OSError as error:
            raise BackendError(f"{error.strerror}: {error.filename}" if error.filename else error) from None

    def explain(self, spec: Spec) -> str:
        with suppress(OSError):
            return (self._home(spec) / "log").read_text(encoding="utf-8", errors="replace")[-1000:].strip()
        return ""

    def detached(self, spec: Spec) -> None:
        if child := self._children.pop(spec.token, None):
            child.wait()

    def destroy(self, spec: Spec) -> None:
        home = self._home(spec)
        # Only the guest holds the lock, so while it is held the number is the guest's and nobody else's.
        with suppress(OSError, ValueError), open(home / "pid", "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.kill(int(file.read()), signal.SIGKILL)  # its keepers then kill what they hold
        shutil.rmtree(home, ignore_errors=True)
        with suppress(OSError):  # only an empty one goes
            self._state.path.joinpath(
                "workspaces", self._address.namespace, spec.profile, spec.session
            ).rmdir()

    def _home(self, spec: Spec) -> Path:
        return self._state.path / "guests" / spec.token

    def _workspace(self, spec: Spec) -> str:
        given = spec.cwd or spec.terminal.cwd
        if not given:
            return str(self._state.folder("workspaces", self._address.namespace, spec.profile, spec.session))
        path = os.path.abspath(os.path.expanduser(given))
        if not os.path.isdir(path):
            raise BackendError(f"Its directory, {path}, does not exist")
        return path

    def _launch(self, spec: Spec, workspace: str, home: Path) -> socket.socket:
        with ExitStack() as on_failure, ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with _socket_path(home) as path:
                listener.bind(path)
            listener.listen()
            # Connected first, so that the guest finds out if this worker dies before greeting it.
            stream = on_failure.enter_context(_connect(home))
            pid_file = stack.enter_context(open(home / "pid", "w", encoding="ascii"))
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            source = stack.enter_context(tempfile.TemporaryFile(dir=home))
            source.write(
                bundle.payload(spec, workspace=workspace, home=str(home), listener=listener.fileno())
            )
            source.seek(0)
            child = self._children[spec.token] = subprocess.Popen(
                bundle.command(os.path.expanduser(spec.terminal.python or sys.executable)),
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context(open(home / "log", "wb")),
                pass_fds=(listener.fileno(), pid_file.fileno()),
                cwd="/",
                env=variables.scrubbed(spec.terminal.env_passthrough, self._address.url),
                start_new_session=True,
            )
            pid_file.write(str(child.pid))
            on_failure.pop_all()
            return stream


def _connect(home: Path) -> socket.socket:
    with ExitStack() as on_failure, _socket_path(home) as path:
        stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        stream.settimeout(5)
        stream.connect(path)
        stream.settimeout(None)
        on_failure.pop_all()
        return stream


@contextmanager
def _socket_path(home: Path) -> Iterator[str]:
    """A socket's path must fit in about a hundred bytes, so on Linux it goes through a descriptor."""
    folder = os.open(home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/socket" if sys.platform == "linux" else str(home / "socket")
    finally:
        os.close(folder)
