"""Carries the tool calls of a Python program to the worker, and the results back."""

from __future__ import annotations

import hmac
import os
import socket
from contextlib import suppress

from ..protocol import frames
from . import descriptors, spawn_support
from .loop import READ, EventLoop
from .pipes import Pipe
from .requests import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class ToolSocket:
    """The socket through which one program calls tools. `hermes_tools.py` is the program's end.

    The program sends a new connection over this socket for each concurrent caller. A connection carries one
    call at a time, so threads and forked children need no lock and never get each other's replies.

    A child that multiprocessing starts with `spawn` or `forkserver` inherits no descriptors. It sends its
    connections to a socket file instead, and authenticates with `key`.
    """

    def __init__(
        self, loop: EventLoop, request: Request, tool_socket: socket.socket, before_call: Callable[[], None]
    ) -> None:
        self._before_call = before_call
        self._loop = loop
        self._request = request
        self._socket = tool_socket
        self._callers: dict[int, Pipe] = {}
        self._count = 0
        self._queued_calls: list[tuple[int, str, bytes]] = []
        self._unanswered: dict[int, int] = {}
        """The size of each call that the worker has not answered yet, by caller number."""
        self._child_listener: socket.socket | None = None
        self.key = os.urandom(16).hex()
        tool_socket.setblocking(False)
        loop.watch(tool_socket.fileno(), READ, self._accept)
        request.on_reply = self._reply

    def listen_for_children(self, path: str) -> None:
        self._child_listener = listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.setblocking(False)
        # If the folder is full or gone, only spawned children lose their tools.
        with suppress(OSError):
            spawn_support.call_with_short_path(path, listener.bind)
            self._loop.watch(listener.fileno(), READ, lambda: self._accept_from_child(listener))

    def _accept_from_child(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError):
            key, fds = descriptors.receive(listener, len(self.key))
            for fd in fds:
                if hmac.compare_digest(key, self.key.encode()):
                    self._add_caller(fd)
                else:
                    os.close(fd)

    def close(self) -> None:
        self._queued_calls.clear()
        for tool_socket in filter(None, (self._socket, self._child_listener)):
            self._loop.watch(tool_socket.fileno(), READ, None)
            tool_socket.close()
        for caller in list(self._callers.values()):
            caller.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            message, fds = descriptors.receive(self._socket)
            if not message:
                self._loop.watch(self._socket.fileno(), READ, None)
            for fd in fds:
                self._add_caller(fd)

    def _add_caller(self, fd: int) -> None:
        self._count += 1
        number = self._count
        decoder = frames.MessageDecoder(frames.MAX_CALL_BYTES + frames.MAX_FRAME_BYTES)

        def on_data(data: bytes) -> None:
            try:
                for _, payload in decoder.feed(data):
                    call = frames.parse(payload)
                    if not isinstance(call["body"], bytes):
                        raise ValueError
                    self._queued_calls.append((number, str(call["tool"])[:300], call["body"]))
                    self._send_calls()
            except (frames.FrameError, KeyError, ValueError):
                self._callers[number].close()

        self._callers[number] = Pipe(self._loop, fd, on_data)
        self._callers[number].on_close = lambda: self._callers.pop(number)

    def _send_calls(self) -> None:
        """Send the queued calls that fit within `MAX_UNANSWERED_BYTES`.

        A small call may overtake a large one.
        """
        calls, self._queued_calls = self._queued_calls, []
        for number, tool, body in calls:
            room = frames.MAX_UNANSWERED_BYTES - sum(self._unanswered.values())
            if len(body) > room or number in self._unanswered:
                self._queued_calls.append((number, tool, body))
            else:
                self._unanswered[number] = len(body)
                self._before_call()
                self._request.send("call", id=number, tool=tool, body=body)

    def _reply(self, reply: dict[str, Any]) -> None:
        self._unanswered.pop(reply["id"], None)
        self._send_calls()
        caller = self._callers.get(reply["id"])
        if caller is not None:
            caller.write(b"".join(frames.encode(0, {"value": reply["value"]})))
