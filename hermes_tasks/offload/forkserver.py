"""A process that forks children on request. It never sees their data, so none inherits another's.

Each request on its standard input is a list of names, padded to a fixed length, and two sockets. The names
are modules to import before the fork, and last the function that the child runs. The first socket becomes the
child's standard input. On the second the server reports the child's exit code and peak memory, and hanging up
there kills the child. When the requests end, it kills every child and exits.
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
            self._selector.select()[0][0].data()  # one at a time, since each may undo another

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
                control.send(b"%d %d" % (os.waitstatus_to_exitcode(status), peak))


def _fork(names: list[str], data: int) -> int:
    *_, main = map(pkgutil.resolve_name, names)
    gc.freeze()  # a collection in the child would touch, and so copy, pages that the processes share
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
    with suppress(OSError):  # where memory runs out, the kernel is to kill a child and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    _prctl(_DUMPABLE, 0)  # other processes of the same user cannot read a child's memory
    _ServerLoop().serve()
