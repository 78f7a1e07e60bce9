"""Handles `upload` and `download` requests.

A child does the disk I/O, so that other requests are not blocked.
"""

from __future__ import annotations

import os
import socket
from contextlib import closing, suppress

from ..protocol import archive
from .foreground import call_in_child
from .job import Job
from .job_runner import JobRunner
from .loop import READ, WRITE, EventLoop
from .mounted_uploads import MountAwareUnpacker
from .path_guard import PathGuard
from .requests import Request, RequestError, decode_bytes, encode_bytes, encode_error
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

CLEANUP_TIMEOUT = 8.0
"""The time that a cancelled upload has to remove its staging folder. The worker waits a little longer."""


def upload(runner: JobRunner, shell: ShellState, request: Request) -> None:
    destination, name = shell.resolve(request.arguments["path"], request.notices), request.arguments["name"]
    path_guard = PathGuard(request.arguments["path_rules"], shell.workspace)
    target = archive.resolve_target(destination, name)
    for path in (destination, target):
        path_guard.check(path, reading=False)
    quota = runner.quota

    def start() -> None:
        limit = {"room": quota.room, "quota_message": str(quota.build_error())} if quota else {}
        job, relay = _start(runner, shell, request, "transfers.receive", target, **limit)
        kill = request.on_cancel

        def stop() -> None:
            relay.close()
            runner.loop.call_later(CLEANUP_TIMEOUT, kill)

        def refuse() -> None:
            if quota is not None:
                request.finish(encode_error(quota.build_error()))
            stop()

        request.on_cancel, job.on_quota_exceeded = stop, refuse

    if quota is None:
        start()
    else:
        quota.admit(request, 1, start)


def download(runner: JobRunner, shell: ShellState, request: Request) -> None:
    source = shell.resolve(request.arguments["path"], request.notices)
    PathGuard(request.arguments["path_rules"], shell.workspace).check(source, reading=True)
    _start(runner, shell, request, "transfers.send", source)


def _start(
    runner: JobRunner, shell: ShellState, request: Request, function: str, path: str, **arguments: Any
) -> tuple[Job, TransferRelay]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments.update(path=path, rules=request.arguments["path_rules"], workspace=shell.workspace)
        job = call_in_child(runner, request, function, "/", theirs.fileno(), **arguments)
        return job, TransferRelay(runner.loop, request, ours.detach())


class TransferRelay:
    """Relays an archive between the worker and the child's socket, buffering at most one window.

    Both sides acknowledge bytes with a running total, `taken`. The relay starts at the worker's first reply,
    which shows that the client is listening.
    """

    def __init__(self, loop: EventLoop, request: Request, fd: int) -> None:
        self._loop = loop
        self._request = request
        self._fd: int | None = fd
        self._unwritten = bytearray()
        self._written = self._sent = self._acknowledged = 0
        self._has_ended = False
        os.set_blocking(fd, False)
        request.on_reply, request.on_finish = self._on_reply, self.close
        request.send("moved")

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self._loop.watch(fd, READ, None)
            self._loop.watch(fd, WRITE, None)
            os.close(fd)

    def _on_reply(self, message: dict[str, Any]) -> None:
        self._unwritten += decode_bytes(message["data"])
        self._acknowledged = message["taken"]
        self._update_watches()

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, archive.CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._sent += len(data)
        self._has_ended = not data
        if data:
            self._request.send("moved", data=encode_bytes(data))
        self._update_watches()

    def _write(self, fd: int) -> None:
        try:
            count = os.write(fd, self._unwritten)
        except BlockingIOError:
            return
        except OSError:  # the child has failed, and its result will give the reason
            self.close()
            return
        del self._unwritten[:count]
        self._written += count
        self._request.send("moved", taken=self._written)
        self._update_watches()

    def _update_watches(self) -> None:
        fd = self._fd
        if self._has_ended and self._acknowledged == self._sent:
            self.close()
        elif fd is not None:
            has_room = not self._has_ended and self._sent - self._acknowledged < archive.WINDOW_BYTES
            self._loop.watch(fd, READ, (lambda: self._read(fd)) if has_room else None)
            self._loop.watch(fd, WRITE, (lambda: self._write(fd)) if self._unwritten else None)


def receive(
    path: str, rules: dict[str, Any], workspace: str, room: float = float("inf"), quota_message: str = ""
) -> dict[str, Any]:
    """Unpack an upload from the socket on standard input. This runs in the child.

    An archive of more than `room` bytes fails with `quota_message`.
    """
    is_allowed = _build_path_filter(PathGuard(rules, workspace), reading=False)
    try:
        with closing(MountAwareUnpacker(path, is_allowed, is_trusted=True)) as unpacker:
            while not unpacker.is_complete:
                data = os.read(0, archive.CHUNK_BYTES)
                if not data:
                    return {"kind": "stopped"}
                room -= len(data)
                if room < 0:
                    raise RequestError(quota_message, "limit_exceeded")
                unpacker.feed(data)
            unpacker.commit()
    except archive.ArchiveError as error:
        raise RequestError(str(error)) from None
    return {"path": path, "skipped": unpacker.skipped}


def send(path: str, rules: dict[str, Any], workspace: str) -> dict[str, Any]:
    """Pack a download into the socket on standard input. This runs in the child."""
    stream = socket.socket(fileno=os.dup(0))
    try:
        for chunk in archive.Packer(
            path, _build_path_filter(PathGuard(rules, workspace), reading=True)
        ).chunks():
            stream.sendall(chunk)
    except archive.ArchiveError as error:
        raise RequestError(str(error)) from None
    stream.shutdown(socket.SHUT_WR)
    stream.recv(1)  # the relay closes the socket once the client has acknowledged everything
    return {}


def _build_path_filter(path_guard: PathGuard, *, reading: bool) -> Callable[[str], bool]:
    def is_allowed(path: str) -> bool:
        with suppress(RequestError):
            path_guard.check(path, reading=reading)
            return True
        # A settings file in a folder that the upload creates cannot reveal or replace a file of the host.
        return not reading and path_guard.is_new_project_setting(path)

    return is_allowed
