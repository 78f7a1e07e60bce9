"""Handles `upload` and `download` requests.

A child does the disk I/O, so that other requests are not blocked.
"""

from __future__ import annotations

import os
import socket
from contextlib import closing, suppress

from ..protocol import archive
from .channels import open_channels
from .foreground import call_in_child
from .job import Job
from .job_runner import JobRunner
from .mounted_uploads import MountAwareUnpacker
from .path_guard import PathGuard
from .requests import Request, RequestError, encode_error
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
        job, stream = _start(runner, shell, request, "transfers.receive", target, **limit)
        (channel,) = open_channels(runner.loop, request)
        channel.write_to(stream)
        kill = request.on_cancel

        def stop() -> None:
            channel.close()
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
    _, stream = _start(runner, shell, request, "transfers.send", source)
    open_channels(runner.loop, request)[0].read_from(stream)


def _start(
    runner: JobRunner, shell: ShellState, request: Request, function: str, path: str, **arguments: Any
) -> tuple[Job, int]:
    """Start the child, and return its job and a socket that leads to its standard input."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments.update(path=path, rules=request.arguments["path_rules"], workspace=shell.workspace)
        return call_in_child(runner, request, function, "/", theirs.fileno(), **arguments), ours.detach()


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
    return {}


def _build_path_filter(path_guard: PathGuard, *, reading: bool) -> Callable[[str], bool]:
    def is_allowed(path: str) -> bool:
        with suppress(RequestError):
            path_guard.check(path, reading=reading)
            return True
        # A settings file in a folder that the upload creates cannot reveal or replace a file of the host.
        return not reading and path_guard.is_new_project_setting(path)

    return is_allowed
