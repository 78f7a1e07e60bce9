"""Moves bytes between a request's byte channel and a `StreamingJob`, without looking at them."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.heap import WORKER_MMAP_THRESHOLD_BYTES
from hermes_tasks.environments.channel_endpoint import ChannelEndpoint
from hermes_tasks.environments.guest_connection import Channel, GuestConnection, GuestMessage
from hermes_tasks.environments.replies import ReplyT
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.streaming import StreamingJob
from hermes_tasks.protocol.channels import PACKET_BYTES, ByteChannel

T = TypeVar("T")
STALL_SECONDS = 300.0
"""A request is given up if it makes no progress for this long, or if it takes `MAX_SECONDS` in all."""
MAX_SECONDS = 2 * 3600.0
WIND_DOWN_SECONDS = 60.0
"""How long a guest has to end a request by itself, once the job's stream has been cut."""
_TICK_SECONDS = 0.5
_PIECE_BYTES = WORKER_MMAP_THRESHOLD_BYTES - 4096
"""A larger read would get new pages from the kernel each time."""


class JobPump(Generic[T]):
    """Runs one request whose byte channel leads to a job. The job starts when the guest opens the channel.

    If `cancel_scope` is cancelled or the job fails, the request is cancelled. With `awaits_reply`, only the
    channel is closed instead, so the guest's reply still says how far it got.
    """

    def __init__(
        self,
        start_job: Callable[[], StreamingJob[T]],
        cancel_scope: CancelScope,
        *,
        awaits_reply: bool = False,
    ) -> None:
        self.job_error: Exception | None = None
        self._start_job = start_job
        self._cancel_scope = cancel_scope
        self._awaits_reply = awaits_reply
        self._request_scope = CancelScope.shielded(cancel_scope.root_session)
        self._endpoint = ChannelEndpoint(self._step)
        self._job: StreamingJob[T] | None = None
        self._channel: Channel | None = None
        self._bytes: ByteChannel | None = None
        self._unwritten = memoryview(b"")
        self._is_reading = self._is_writing = True
        self._is_closed = self._has_stalled = False
        self._started_at = self._moved_at = time.monotonic()
        self._events = 0
        """What the watcher waits for on the job's stream."""
        self._alarm, self._alarm_trigger = socket.socketpair()
        self._alarm_trigger.setblocking(False)
        self._watcher = threading.Thread(target=self._watch, name="job-pump", daemon=True)

    def __enter__(self) -> "JobPump[T]":
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_watching()
        self._alarm.close()
        self._alarm_trigger.close()
        if self._job is not None:
            self._job.close()

    def request(
        self, connection: GuestConnection, name: str, arguments: dict[str, Any], reply: type[ReplyT]
    ) -> ReplyT:
        self._cancel_scope.raise_if_cancelled()
        try:
            with self._cancel_scope.on_cancel(lambda _: self._alert()):
                return connection.request(name, arguments, reply, self._request_scope, listener=self._listen)
        except CallFailedError:
            if self._has_stalled:
                raise CallFailedError("timeout", "Copying the files stalled, and was given up.") from None
            if self._request_scope.reason:
                self._cancel_scope.raise_if_cancelled()
            raise
        finally:
            self._stop_watching()

    def finish(self) -> T:
        """Give the job the rest of what the guest has sent, and return the job's result."""
        if self.job_error is not None:
            raise self.job_error
        if self._job is None or self._bytes is None:
            self._cancel_scope.raise_if_cancelled()
            raise CallFailedError("tool_failed", "The environment sent no list of files.")
        stream = self._job.stream
        with suppress(OSError):
            stream.shutdown(socket.SHUT_RD)
        while self._write(self._bytes, stream) or self._unwritten:
            self._cancel_scope.raise_if_cancelled()
            poll = select.poll()
            poll.register(stream, select.POLLOUT)
            poll.poll(100 if self._unwritten else 0)
        with suppress(OSError):
            stream.shutdown(socket.SHUT_WR)
        return self._job.result(self._cancel_scope)

    # On the request's thread

    def _listen(self, message: GuestMessage, channel: Channel) -> None:
        if message.get("kind") == "progress":
            self._moved_at = time.monotonic()
        elif self._channel is None and message.get("kind") == "packets":
            self._channel = channel
            try:
                self._job = self._start_job()
                self._job.stream.setblocking(False)
            except CallFailedError as error:
                self.job_error = error
        self._endpoint(message, channel)

    def _step(self, channels: list[ByteChannel]) -> bool:
        (channel,) = (self._bytes,) = channels
        if self._job is None or self.job_error or self._cancel_scope.reason:
            self._cut_off(channel)
            return False
        has_moved = self._write(channel, self._job.stream) | self._read(channel, self._job.stream)
        if has_moved:
            self._moved_at = time.monotonic()
            return True
        events = select.POLLOUT if self._unwritten else 0
        events |= select.POLLIN if self._is_reading and channel.room else 0
        if events != self._events:
            self._events = events
            self._alert()
        return False

    def _write(self, channel: ByteChannel, stream: socket.socket) -> bool:
        """Pass the guest's bytes to the job. Return whether it took any."""
        has_moved = False
        while self._unwritten or channel.readable:
            self._unwritten = self._unwritten or memoryview(channel.read_piece())
            try:
                count = stream.send(self._unwritten) if self._is_writing else len(self._unwritten)
            except BlockingIOError:
                return has_moved
            except OSError:
                self._is_writing = False
                self._check_job()
                continue
            self._unwritten, has_moved = self._unwritten[count:], self._is_writing
        return has_moved

    def _read(self, channel: ByteChannel, stream: socket.socket) -> bool:
        """Pass the job's bytes to the guest. Return whether there were any."""
        start = channel.written
        while self._is_reading and channel.room and channel.written - start < PACKET_BYTES - _PIECE_BYTES:
            try:
                data = stream.recv(min(channel.room, _PIECE_BYTES))
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self._is_reading = False
                self._check_job()
                channel.write_eof()
                return True
            channel.write(data)
        return channel.written > start

    def _check_job(self) -> None:
        """Wait for the outcome of a job that has finished with its stream."""
        assert self._job is not None
        try:
            self._job.result(self._cancel_scope)
        except Exception as error:
            self.job_error = self.job_error or error

    def _cut_off(self, channel: ByteChannel) -> None:
        self._events, self._unwritten = 0, memoryview(b"")
        channel.write_eof()
        while channel.readable:
            channel.read_piece()
        if not self._awaits_reply:
            self._request_scope.cancel("requested")

    def _alert(self) -> None:
        with suppress(OSError):
            self._alarm_trigger.send(b"\0")

    def _stop_watching(self) -> None:
        self._is_closed = True
        self._alert()
        self._watcher.join()

    # On the watcher's thread

    def _watch(self) -> None:
        """Wake the request's thread when the job's stream is ready, and keep track of time."""
        cut_at = None
        while not self._is_closed:
            poll = select.poll()
            poll.register(self._alarm, select.POLLIN)
            if self._job is not None and (events := self._events):
                poll.register(self._job.stream, events)
            ready = dict(poll.poll(_TICK_SECONDS * 1000))
            if ready.pop(self._alarm.fileno(), 0):
                self._alarm.recv(4096)
            now = time.monotonic()
            is_cut = cut_at is None and bool(
                self._cancel_scope.reason or self.job_error or not self._is_writing
            )
            cut_at = now if is_cut else cut_at
            if (ready or is_cut) and self._channel is not None:
                self._events = 0
                self._channel.wake()
            is_overdue = now - self._moved_at > STALL_SECONDS or now - self._started_at > MAX_SECONDS
            if is_overdue or (cut_at is not None and now - cut_at > WIND_DOWN_SECONDS):
                self._has_stalled = True
            if self._has_stalled or (cut_at is not None and not self._awaits_reply):
                self._request_scope.cancel("requested")
