"""The fork server: a small process that forks children for the worker. `processes.py` is the worker's side.

The server never sees a child's data, so no child inherits data from the worker or from another child.

Each request on its standard input is a list of names, padded to a fixed length, with two sockets. The last
name is the function that the child runs, and the others are modules to import before the fork. The first
socket becomes the child's standard input. On the second, the server reports the child's exit code, peak
memory and CPU time, and closing it kills the child. When its standard input closes, the server kills every
child and exits.
"""

import ctypes
import gc
import os
import pkgutil
import resource
import selectors
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

REQUEST_BYTES = 512
_LINUX = sys.platform == "linux"
_PDEATHSIG, _DUMPABLE = 1, 4
_libc = ctypes.CDLL(None)


class _ServerLoop:
    """Handles fork requests, kill requests and the exits of children."""

    def __init__(self) -> None:
        self._requests = socket.socket(fileno=0)
        self._controls: dict[int, socket.socket] = {}
        self._selector = selectors.DefaultSelector()
        self._exits, wakeup_fd = os.pipe()
        os.set_blocking(wakeup_fd, False)
        signal.set_wakeup_fd(wakeup_fd)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._requests, selectors.EVENT_READ, self._take_request)
        self._selector.register(self._exits, selectors.EVENT_READ, self._reap)

    def serve(self) -> None:
        while True:
            # Handle only the first event, because its handler may invalidate the others.
            key, _ = self._selector.select()[0]
            key.data()

    def _take_request(self) -> None:
        request, fds, _, _ = socket.recv_fds(self._requests, REQUEST_BYTES, 2)
        if not request:
            for pid in self._controls:
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        data, control = fds
        try:
            pid = _fork(request.decode().split(), data)
        except Exception as error:
            with socket.socket(fileno=control) as it, suppress(OSError):
                it.send(f"{type(error).__name__}: {error}".encode())
        else:
            self._controls[pid] = socket.socket(fileno=control)
            self._selector.register(control, selectors.EVENT_READ, partial(self._kill, pid))
        os.close(data)

    def _kill(self, pid: int) -> None:
        self._selector.unregister(self._controls[pid])
        os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        os.read(self._exits, 4096)
        while self._controls and (ended := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = ended
            with self._controls.pop(pid) as control, suppress(OSError):
                with suppress(KeyError):
                    self._selector.unregister(control)
                peak = usage.ru_maxrss * (1024 if _LINUX else 1)
                cpu_ms = (usage.ru_utime + usage.ru_stime) * 1000
                control.send(b"%d %d %d" % (os.waitstatus_to_exitcode(status), peak, cpu_ms))


def _fork(names: list[str], data: int) -> int:
    """Import `names`, fork a child that calls the last of them, and return the child's pid."""
    *_, main = map(pkgutil.resolve_name, names)
    gc.freeze()  # a garbage collection in the child would touch, and so copy, the shared pages
    server = os.getpid()
    if pid := os.fork():
        return pid
    try:
        _prctl(_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        os.dup2(data, 0)
        os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
        if os.getppid() == server:
            main()
            os._exit(0)
    finally:
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for timer in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(timer, signal.SIG_DFL)
    with suppress(OSError):  # if memory runs out, the kernel should kill a child and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    _prctl(_DUMPABLE, 0)  # so that the user's other processes cannot read a child's memory
    _ServerLoop().serve()
