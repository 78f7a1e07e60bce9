"""Handles the requests `upload`, `download`, `write_bytes` and `read_bytes`.

A child does the disk I/O, so that other requests are not blocked. An archive travels between the child's
standard input and the request's byte channel.
"""

from __future__ import annotations

import errno
import os
import socket
from contextlib import closing, contextmanager, suppress

from ..protocol import placement
from ..protocol.archive import CHUNK_BYTES, MAX_READ_BYTES, ArchiveError, build_os_error, describe_error
from ..protocol.packing import BasePacker, Packer
from ..protocol.unpacking import Unpacker
from . import whole_files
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
    from typing import Any, Iterator

CLEANUP_TIMEOUT = 8.0
"""The time that a cancelled upload has to remove its staging folder. The worker waits a little longer."""


def upload(runner: JobRunner, shell: ShellState, request: Request) -> None:
    arguments = {key: request.arguments[key] for key in ("name", "is_file")}
    _start_receiving(runner, shell, request, "transfers.receive_copy", **arguments)


def write_bytes(runner: JobRunner, shell: ShellState, request: Request) -> None:
    _start_receiving(runner, shell, request, "transfers.receive_content")


def download(runner: JobRunner, shell: ShellState, request: Request) -> None:
    _start_sending(runner, shell, request, "transfers.send_copy", is_file=request.arguments["is_file"])


def read_bytes(runner: JobRunner, shell: ShellState, request: Request) -> None:
    _start_sending(runner, shell, request, "transfers.send_content")


def _start_receiving(
    runner: JobRunner, shell: ShellState, request: Request, function: str, **arguments: Any
) -> None:
    arguments["path"] = shell.resolve(request.arguments["path"], request.notices, peek=True)
    quota = runner.quota

    def start() -> None:
        limit = {"room": quota.room, "message": str(quota.build_error())} if quota else None
        job, stream = _start(runner, shell, request, function, limit=limit, **arguments)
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


def _start_sending(
    runner: JobRunner, shell: ShellState, request: Request, function: str, **arguments: Any
) -> None:
    path = shell.resolve(request.arguments["path"], request.notices, peek=True)
    _, stream = _start(runner, shell, request, function, path=path, **arguments)
    open_channels(runner.loop, request)[0].read_from(stream)


def _start(
    runner: JobRunner, shell: ShellState, request: Request, function: str, **arguments: Any
) -> tuple[Job, int]:
    """Start the child, and return its job and a socket that leads to its standard input."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for end in (ours, theirs):  # with room for a whole chunk, there are fewer and larger packets
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
        arguments.update(rules=request.arguments["path_rules"], workspace=shell.workspace)
        return call_in_child(runner, request, function, "/", theirs.fileno(), **arguments), ours.detach()


# The functions below run in the child.


def receive_copy(
    path: str, name: str, is_file: bool, rules: dict[str, Any], workspace: str, limit: dict[str, Any] | None
) -> dict[str, Any]:
    """Unpack an upload to the destination `path`. The source `is_file` if it is a file object."""
    path_guard = PathGuard(rules, workspace)
    path_guard.check(path, reading=False)
    with _reporting_errno():
        is_into_folder = placement.names_folder(path)
        if is_file and not name:
            if is_into_folder:
                message = f"The file object has no name, so the destination must name a file, unlike {path}"
                raise ArchiveError(message, errno.EISDIR)
            name = os.path.basename(path)
        target = placement.resolve_target(path, name)
        named = os.path.join(path, name) if is_into_folder else path
        for each in (target, named):
            path_guard.check(each, reading=False)
        is_allowed = path_guard.build_filter(target, named, reading=False)
        reply = _receive(MountAwareUnpacker(target, is_allowed, is_trusted=True), limit)
    if rules["has_own_workspace"]:
        # The latest time in a workspace decides which of its copies is used, and an upload's times are old.
        with suppress(OSError):
            os.utime(workspace)
    return reply


def receive_content(
    path: str, rules: dict[str, Any], workspace: str, limit: dict[str, Any] | None
) -> dict[str, Any]:
    PathGuard(rules, workspace).check(path, reading=False)
    with _reporting_errno():
        return _receive(whole_files.ContentWriter(path), limit)


def send_copy(path: str, is_file: bool, rules: dict[str, Any], workspace: str) -> dict[str, Any]:
    """Pack a download. It must be one file if `is_file`, which means that it goes into a file object."""
    path_guard = PathGuard(rules, workspace)
    path_guard.check(path, reading=True)
    with _reporting_errno():
        if is_file and os.path.isdir(path):
            raise build_os_error(errno.EISDIR, path)
        os.stat(path)  # `realpath` would accept a path such as `missing/..`
        real = os.path.realpath(path)
        return _send(Packer(real, path_guard.build_filter(real, path, reading=True)))


def send_content(path: str, rules: dict[str, Any], workspace: str) -> dict[str, Any]:
    PathGuard(rules, workspace).check(path, reading=True)
    with _reporting_errno(), whole_files.pack_content(path, MAX_READ_BYTES) as packer:
        return _send(packer)


def _receive(unpacker: Unpacker, limit: dict[str, Any] | None) -> dict[str, Any]:
    """Unpack from standard input. An archive of more than the `limit`'s `room` fails with its `message`."""
    received = 0
    with closing(unpacker):
        while not unpacker.is_complete:
            data = os.read(0, CHUNK_BYTES)
            if not data:
                return {"kind": "stopped"}
            received += len(data)
            if limit and max(received, unpacker.total) > limit["room"]:
                raise RequestError(limit["message"], "limit_exceeded")
            unpacker.feed(data)
        unpacker.commit()
    return {"path": unpacker.target, "skipped": unpacker.skipped}


def _send(packer: BasePacker) -> dict[str, Any]:
    with socket.socket(fileno=os.dup(0)) as stream:
        for chunk in packer.chunks():
            stream.sendall(chunk)
    return {}


@contextmanager
def _reporting_errno() -> Iterator[None]:
    """Turn a file error into a `RequestError` with the errno's name. The numbers differ between systems."""
    try:
        yield
    except (ArchiveError, OSError) as error:
        raise RequestError(describe_error(error), errno=errno.errorcode.get(error.errno or 0)) from None
