"""The worker's handles on a fork server (`forkserver.py`) and on its children."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from hermes_tasks.offload import forkserver

SERVER_TIMEOUT = 5
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {forkserver.__name__} import main; main()"
_INHERITED_VARIABLES = ("PYTHONHOME", "LD_LIBRARY_PATH")


class ChildProcess:
    """A child of the fork server. `socket` is connected to its standard input, and `close` kills it."""

    def __init__(self, requests: socket.socket, names: tuple[str, ...]) -> None:
        self.cpu_seconds = 0.0
        """Known after `wait`."""
        self.socket, data = socket.socketpair()
        self._control, control = socket.socketpair()
        request = " ".join(names).encode().ljust(forkserver.REQUEST_BYTES)
        with data, control:
            try:
                socket.send_fds(requests, [request], [data.fileno(), control.fileno()])
            except OSError:
                self.close()
                raise

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def wait(self) -> tuple[int, int]:
        """Kill the child, and return its exit code and peak memory. Raise `OSError` if they are not known."""
        self.kill()
        self._control.settimeout(SERVER_TIMEOUT)
        report = self._control.recv(1024).decode(errors="replace")
        try:
            code, peak, cpu_ms = map(int, report.split())
        except ValueError:
            raise ChildProcessError(report or "The fork server has ended.") from None
        self.cpu_seconds = cpu_ms / 1000
        return code, peak

    def close(self) -> None:
        self.kill()
        self.socket.close()
        self._control.close()


class ForkServer:
    """A fork server's process. It is started on first use, and restarted if it has ended."""

    _requests: socket.socket

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def fork(self, *names: str) -> ChildProcess:
        """Fork a child that runs the last name, a `module:function`.

        The server first imports the other names.
        """
        with self._lock:
            self.start()
            return ChildProcess(self._requests, names)

    def start(self) -> None:
        with self._lock:
            if self._process is not None and self._process.poll() is None:
                return
            if self._process is not None:
                self._requests.close()
            self._requests, theirs = socket.socketpair()
            self._requests.settimeout(SERVER_TIMEOUT)
            variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
            with theirs:
                # Start a new interpreter instead of forking, so that the server has none of the worker's
                # memory.
                self._process = subprocess.Popen(
                    [sys.executable, "-Ps", "-Wignore", "-c", _START, *map(os.path.abspath, sys.path)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env={**variables, "TZ": "UTC0"},
                    cwd="/",
                    start_new_session=True,
                )
