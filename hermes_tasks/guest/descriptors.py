"""Passes file descriptors over a Unix socket. `socket.send_fds` needs Python 3.9."""

from __future__ import annotations

import array
import socket

MAX_FDS = 16


def send(sock: socket.socket, message: bytes, fds: list[int]) -> None:
    sock.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))])


def receive(sock: socket.socket, size: int = 1) -> tuple[bytes, list[int]]:
    """Return up to `size` bytes, and the descriptors that came with them. No bytes means end of stream."""
    fds = array.array("i")
    try:
        message, ancillary, _, _ = sock.recvmsg(size, socket.CMSG_SPACE(MAX_FDS * fds.itemsize))
    except ConnectionError:
        return b"", []
    for _, kind, data in ancillary:
        if kind == socket.SCM_RIGHTS:
            fds.frombytes(data[: len(data) - len(data) % fds.itemsize])
    return message, list(fds)
