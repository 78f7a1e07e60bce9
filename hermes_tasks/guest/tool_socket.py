"""Carries the tool calls of a Python program to the worker, and the results back."""

from __future__ import annotations

import hmac
import os
import socket
import time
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

    Calls are numbered as they are sent, and wait while no worker is attached. A worker that attaches gets the
    unanswered calls again. One that takes the program over also gets the checkpoints that came with the
    replies, which mean nothing to the guest.
    """

    def __init__(
        self,
        loop: EventLoop,
        request: Request,
        tool_socket: socket.socket,
        before_call: Callable[[], None],
        forget_call: Callable[[str], None],
    ) -> None:
        """`forget_call` drops the executions of a nested call, given its id."""
        self._before_call = before_call
        self._loop = loop
        self._request = request
        self._socket = tool_socket
        self._callers: dict[int, Pipe] = {}
        self._count = 0
        self._queued_calls: list[tuple[int, str, bytes]] = []
        self._unanswered: dict[int, tuple[int, str, bytes]] = {}
        """The caller, tool and arguments of each call that the worker has not answered yet, by its number."""
        self._last_sent = self._replies_received = 0
        self._checkpoints = bytearray()
        self._forget_call = forget_call
        self._started_at = time.monotonic()
        self._ended_at: float | None = None
        self._child_listener: socket.socket | None = None
        self.key = os.urandom(16).hex()
        tool_socket.setblocking(False)
        loop.watch(tool_socket.fileno(), READ, self._accept)
        request.on_reply = self._reply
        # The checkpoints go ahead of the output, because they name secrets that must be masked in it.
        request.on_attach.insert(0, self._send_history)
        request.on_attach.append(self._send_unanswered)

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
        self._ended_at = time.monotonic()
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
                    # The worker would take a name that is not valid Unicode for garbage from the guest.
                    tool = str(call["tool"])[:300].encode(errors="replace").decode()
                    self._queued_calls.append((number, tool, call["body"]))
                    self._send_calls()
            except (frames.FrameError, KeyError, ValueError):
                self._callers[number].close()

        self._callers[number] = Pipe(self._loop, fd, on_data)
        self._callers[number].on_close = lambda: self._callers.pop(number)

    def _send_calls(self) -> None:
        """Send the queued calls that fit within `MAX_UNANSWERED_BYTES`.

        A small call may overtake a large one.
        """
        if not self._request.is_attached:
            return
        calls, self._queued_calls = self._queued_calls, []
        busy_callers = {caller for caller, _, _ in self._unanswered.values()}
        room = frames.MAX_UNANSWERED_BYTES - sum(len(body) for _, _, body in self._unanswered.values())
        for caller, tool, body in calls:
            if len(body) > room or caller in busy_callers:
                self._queued_calls.append((caller, tool, body))
            else:
                room -= len(body)
                busy_callers.add(caller)
                self._last_sent += 1
                self._unanswered[self._last_sent] = caller, tool, body
                self._before_call()
                self._send_call(self._last_sent)

    def _send_call(self, number: int) -> None:
        _, tool, body = self._unanswered[number]
        self._request.send_again(
            "call", number=number, tool=tool, replies_received=self._replies_received, body=body
        )

    def _send_history(self, offsets: dict[str, int]) -> None:
        if offsets.get("checkpoints") == 0:
            seconds = (self._ended_at or time.monotonic()) - self._started_at
            self._request.send_again(
                "history",
                last_sent=self._last_sent,
                replies_received=self._replies_received,
                seconds=seconds,
                body=bytes(self._checkpoints),
            )

    def _send_unanswered(self, _: dict[str, int]) -> None:
        for number in self._unanswered:
            self._send_call(number)
        self._send_calls()

    def _reply(self, reply: dict[str, Any]) -> None:
        answered = self._unanswered.pop(reply["number"], None)
        if answered is None:  # the worker has repeated it after a disconnect
            return
        self._replies_received += 1
        self._checkpoints += reply["checkpoint"].encode() + b"\n"
        self._forget_call(f"{self._request.arguments['call_id']}.{reply['number']}")
        self._send_calls()
        caller = self._callers.get(answered[0])
        if caller is not None:
            caller.write(b"".join(frames.encode(0, {"value": reply["value"]})))
