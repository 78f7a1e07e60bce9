"""A short-lived helper that connects a remote command's standard streams to a guest's socket.

Backends such as SSH and Docker can only run a command in the environment. They run this one, and send it one
request with an `action`. It replies with one line of JSON. If the action leads to a guest, it then copies
bytes in both directions until either side closes. Other actions list, inspect or remove folders. All of its
output is in the format of `protocol/proxy_chunks.py`.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module

from ..protocol import process_tree, proxy_chunks
from ..protocol.crash_report import read_crash
from ..protocol.folders import get_latest_mtime, list_folder, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

BOOTSTRAP_TIMEOUT = 30
DRAIN_TIMEOUT = 5
"""After one side has closed, the relay ends if the other takes none of the remaining data for this long."""


def main(bundle: dict[str, Any]) -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("This Python is older than 3.8.")
    signal.alarm(0)  # the first stage set it, in case the request never came
    # A command could reopen a dumpable process's stream to the worker through /proc.
    process_tree.prctl(process_tree.PR_SET_DUMPABLE, 0)
    path = os.path.expanduser(bundle["path"])
    actions = {
        "spawn": _spawn,
        "deliver": _deliver,
        "attach": _attach,
        "destroy": _destroy,
        "list": _list,
        "modified": _report_mtime,
    }
    try:
        actions[bundle["action"]](path, bundle)
    except OSError as error:
        _reply(error=f"{error.strerror}: {error.filename or path}")


def _reply(**fields: object) -> None:
    data = proxy_chunks.encode(json.dumps(fields).encode() + b"\n")
    while data:
        data = data[os.write(1, data) :]


def _spawn(home: str, bundle: dict[str, Any]) -> None:
    """Start a guest as a daemon that outlives this process and its connection, and relay to it."""
    umask = os.umask(0o077)
    os.makedirs(home)
    os.umask(umask)
    os.chdir(home)  # a socket's absolute path could exceed the limit on its length
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("socket")
    listener.listen()
    ours, theirs = socket.socketpair()
    if child := os.fork():
        os.waitpid(child, 0)
        listener.close()
        theirs.close()
        _relay(ours)
        return
    os.setsid()
    if os.fork():
        os._exit(0)
    ours.close()
    pid_file = os.open("pid", os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.flock(pid_file, fcntl.LOCK_EX)
    os.write(pid_file, b"%d" % os.getpid())
    guest_main = import_module(f"{__package__}.main").main
    log = os.open("log", os.O_WRONLY | os.O_CREAT, 0o600)
    os.dup2(log, 2)
    os.close(log)
    bundle["settings"].update(
        home=home, pid_file=pid_file, listener=listener.detach(), stream=theirs.detach()
    )
    guest_main(bundle)


def _deliver(home: str, bundle: dict[str, Any]) -> None:
    """Send the bundle to a container's `bootstrap.py` as soon as that listens, and relay to it."""
    deadline = time.monotonic() + BOOTSTRAP_TIMEOUT
    while (guest := _connect(home)) is None:
        if time.monotonic() > deadline:
            _reply(error="Its first process did not start")
            return
        time.sleep(0.005)
    sources, settings = bundle["sources"], bundle["settings"]
    guest.sendall(
        json.dumps({"entry": "guest.main", "sources": sources, "settings": settings}).encode() + b"\n"
    )
    _relay(guest)


def _attach(home: str, _: dict[str, Any]) -> None:
    """Relay to a running guest. If there is none, reply with any crash report that it left."""
    if (guest := _connect(home)) is not None:
        _reply(absent=False)
        _relay(guest)
        return
    if crash := read_crash(home):
        with suppress(OSError):
            os.unlink(os.path.join(home, "log"))  # so that the crash is logged only once
    _reply(absent=True, crash=crash)


def _destroy(folder: str, _: dict[str, Any]) -> None:
    """Remove a workspace, or kill a guest and remove its folder."""
    crash = ""
    if os.path.basename(os.path.dirname(folder)) == "guests":
        crash = read_crash(folder)
        # The guest holds this lock for as long as it lives, so a held lock proves that the pid is still the
        # guest's.
        with suppress(OSError, ValueError), open(os.path.join(folder, "pid"), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.kill(int(file.read()), signal.SIGKILL)  # its subreapers then kill their jobs
    remove_tree(folder)
    _reply(crash=crash)


def _list(folder: str, _: dict[str, Any]) -> None:
    _reply(names=list_folder(folder))


def _report_mtime(folder: str, _: dict[str, Any]) -> None:
    _reply(modified=get_latest_mtime(folder))


def _connect(home: str) -> socket.socket | None:
    guest = socket.socket(socket.AF_UNIX)
    try:
        os.chdir(home)
        guest.connect("socket")
    except (FileNotFoundError, ConnectionRefusedError):
        guest.close()
        return None
    return guest


def _relay(guest: socket.socket) -> None:
    """Copy standard input to the guest, and the guest's output to standard output, until either ends.

    No write blocks, so a direction whose reader has stalled does not delay the other.
    """
    os.chdir("/")
    directions = (_Direction(0, guest.fileno(), bytes), _Direction(guest.fileno(), 1, proxy_chunks.encode))
    for fd in (0, 1, guest.fileno()):
        os.set_blocking(fd, False)
    closed: set[int] = set()
    while not any(it.is_finished for it in directions):
        # A source that is not being read is still watched for a hang-up, which is reported only once.
        wanted = {it.source: select.POLLHUP for it in directions if it.source not in closed}
        for direction in directions:
            fd, event = direction.awaited
            wanted[fd] = wanted.get(fd, 0) | event
        poller = select.poll()
        for fd, event in wanted.items():
            poller.register(fd, event)
        if not (ready := dict(poller.poll(DRAIN_TIMEOUT * 1000 if closed else None))):
            return
        closed.update(fd for fd, event in ready.items() if event & (select.POLLHUP | select.POLLERR))
        for direction in directions:
            if direction.awaited[0] in ready:
                direction.advance()


class _Direction:
    """One direction of the relay. It reads again only when it has written all that it read."""

    def __init__(self, source: int, destination: int, encode: Callable[[bytes], bytes]) -> None:
        self.source = source
        self.is_finished = False
        self._destination = destination
        self._encode = encode
        self._unsent = memoryview(b"")

    @property
    def awaited(self) -> tuple[int, int]:
        """The descriptor and the event that `advance` is waiting for."""
        return (self._destination, select.POLLOUT) if self._unsent else (self.source, select.POLLIN)

    def advance(self) -> None:
        if not self._unsent:
            try:
                self._unsent = memoryview(self._encode(os.read(self.source, proxy_chunks.MAX_DATA_BYTES)))
            except BlockingIOError:
                return
            except OSError:
                pass
            if not self._unsent:
                self.is_finished = True
                return
        try:
            self._unsent = self._unsent[os.write(self._destination, self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            # If the guest has closed its socket, its last messages are still to be read from there.
            self._unsent, self.is_finished = memoryview(b""), self._destination == 1
