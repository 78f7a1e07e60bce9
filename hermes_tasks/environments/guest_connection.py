"""The worker's end of the stream to one guest. `protocol/__init__.py` describes the wire format."""

import itertools
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import json_chunks
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.environments.guest_services import GuestServices
from hermes_tasks.environments.inbox import GuestMessage as GuestMessage
from hermes_tasks.environments.inbox import Inbox, parse_message
from hermes_tasks.environments.replies import (
    FailureReply,
    FinalMessage,
    Hello,
    ProtocolError,
    ReplyT,
    parse_as,
)
from hermes_tasks.model.reasons import MOVED_REASONS, call_error
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import frames
from hermes_tasks.protocol.known_secrets import merge_secrets

MAX_MISSED_PINGS = 15
MAX_UNANSWERED_BYTES = frames.MAX_UNANSWERED_BYTES
MAX_CONTROL_BYTES = 1024 * 1024
MAX_CONTROL_VALUES = 10_000
"""These two limit a hello or an event, which is parsed on the reader thread."""
_FINAL_KINDS = ("done", "failed", "stopped")
_MAX_FORGOTTEN_PER_PING = 50
"""A ping must be small, so that a write that does not block sends all of it or nothing."""


class GuestDisconnectedError(Exception):
    """The stream ended before the guest replied."""


class Channel:
    """The messages of one request, in both directions."""

    def __init__(self, connection: "GuestConnection", number: int) -> None:
        self.inbox = Inbox()
        self._connection = connection
        self._number = number
        self._send_lock = threading.Lock()

    def send(self, message: GuestMessage) -> None:
        """Send a message to the guest. Its `Payload` and `Encoded` values are streamed."""
        with self._send_lock:  # a cancel sent between a message's frames would be read as its last frame
            self._connection.send(self._number, message)

    def send_packets(self, payload: bytes | memoryview) -> None:
        """Send packets of the request's byte channels."""
        self._connection.send_packets(self._number, payload)

    def wake(self) -> None:
        """Have the request's thread receive the message `wake`. This never blocks."""
        self.inbox.ready.put({"kind": "wake"})

    def messages(self, cancel_scope: CancelScope) -> Generator[GuestMessage, None, None]:
        """Yield the guest's messages as they arrive. Raise `GuestDisconnectedError` when the stream ends.

        When `cancel_scope` is cancelled, send a cancel and keep yielding, so that the guest can confirm that
        the work has stopped. If that takes longer than `guest_stop_timeout`, close the connection.
        If the call has moved to another worker, raise `CallFailedError` and let the work go on.
        """
        stop_deadline: float | None = None
        unread: int | None = None
        ready = self.inbox.ready
        with cancel_scope.on_cancel(lambda _: ready.put(None)):
            while not (self._connection.ended.is_set() and ready.empty()):
                if stop_deadline is None and (reason := cancel_scope.reason):
                    if reason in MOVED_REASONS:
                        raise call_error(reason)
                    stop_deadline = time.monotonic() + TIMINGS.guest_stop_timeout
                    self.send({"op": "cancel", "reason": reason})
                if stop_deadline is None:
                    timeout = cancel_scope.remaining()
                else:
                    timeout = stop_deadline - time.monotonic()
                if timeout is not None and timeout < 0:
                    # The worker may be the slow one, so read the messages that had arrived by the deadline.
                    unread = ready.qsize() if unread is None else unread - 1
                    if unread <= 0:
                        self._connection.close_unstopped()
                        break
                    timeout = 0
                with suppress(Empty):
                    if (entry := ready.get(timeout=timeout)) is not None:
                        with self.inbox.read_message(entry, cancel_scope.root_session) as message:
                            yield message
        raise GuestDisconnectedError


Listener = Callable[[GuestMessage, Channel], None]
"""Receives each message of a request before the final one, such as output. It may reply on the channel."""


class ConnectionObserver(Protocol):
    """Receives what belongs to no request. Its methods run on the reader thread, and must not block."""

    def on_event(self, connection: "GuestConnection", event: GuestMessage) -> None: ...

    def on_disconnect(self, connection: "GuestConnection") -> None: ...


class GuestConnection:
    """Multiplexes requests to one guest over one socket.

    Each request has a numbered `Channel`. The requesting thread writes to the socket, and the connection's
    reader thread sorts incoming frames into the channels' inboxes. The control channel carries the handshake,
    pings and events.
    """

    def __init__(self, stream: socket.socket, observer: ConnectionObserver | None = None) -> None:
        self.ended = threading.Event()
        self.fault: str | None = None
        """How the guest misbehaved, as a phrase such as "sent garbage". Its environment must be destroyed."""
        self.is_silent = False
        """Whether it was closed because nothing arrived, for which the transport may be to blame."""
        self.was_interrupted = False
        """Whether it ended while a request was open."""
        self.calls_at_start: list[str] = []
        """The ids of the calls for which the guest kept executions when this worker attached."""
        self.secrets: dict[str, str] = {}
        """The name of each secret value that the guest was ever given."""
        self.session_secret = ""
        self.services = GuestServices(self.send, self.send_packets)
        self.code_digest = ""
        """Identifies the code that the guest runs."""
        self.cpu_ms = 0
        """The environment's CPU time, according to the guest's replies."""
        self._stream = stream
        self._observer = observer
        self._disconnect_callbacks: list[Callable[[GuestConnection], None]] = []
        self._hello: SimpleQueue[Hello | None] = SimpleQueue()
        self._has_hello = False
        self._control_buffer = b""
        self._channels: dict[int, Channel] = {}
        self._channel_numbers = itertools.count(1)
        self._send_lock = threading.Lock()
        self._secrets_lock = threading.Lock()
        self._missed_pings = 0
        self._forgotten: deque[str] = deque()
        threading.Thread(target=self._read_loop, name="guest-reader", daemon=True).start()

    def handshake(self, secret: str, fencing_token: int, timeout: float) -> str | None:
        """Authenticate to the guest. Return None if it accepts, or else the name of the field it rejects."""
        self.session_secret = secret
        self.send(
            frames.CONTROL_CHANNEL,
            {"secret": secret, "protocol": frames.PROTOCOL, "fencing_token": fencing_token},
        )
        with suppress(Empty):
            if hello := self._hello.get(timeout=timeout):
                return hello.refusal
        raise GuestDisconnectedError

    def request(
        self,
        name: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        cancel_scope: CancelScope,
        session_ref: str = "",
        notices: list[str] | None = None,
        listener: Listener | None = None,
    ) -> ReplyT:
        """Send the request `name`, wait for its final message, and return that as a `reply` model.

        The request ends with this connection. A call uses `GuestRequest` instead, whose requests do not.
        Raises `CallFailedError` if the request fails or is cancelled, or if the connection is lost.
        """
        cancel_scope.raise_if_cancelled()
        message = {"op": name, "session_ref": session_ref, "arguments": arguments}
        try:
            return self.exchange(message, reply, cancel_scope, notices, listener)
        except GuestDisconnectedError:
            raise environment_lost_error(self.describe_end()) from None

    def exchange(
        self,
        opening: GuestMessage,
        reply: type[ReplyT],
        cancel_scope: CancelScope,
        notices: list[str] | None,
        listener: Listener | None,
    ) -> ReplyT:
        """Send `opening` on a new channel, and return the final message there as a `reply` model.

        Earlier messages go to `listener`, and the guest's notices for the model are appended to `notices`.
        Raises `GuestDisconnectedError` if the connection ends first.
        """
        if self._forgotten:
            opening = {**opening, "forget": self._take_forgotten(len(self._forgotten))}
        try:
            with ExitStack() as memory_reservation:  # lasts until the final message has been validated
                with self.channel(cancel_scope) as channel:
                    channel.send(opening)
                    for message in memory_reservation.enter_context(closing(channel.messages(cancel_scope))):
                        if message.get("kind") in _FINAL_KINDS:
                            break
                        if listener is not None:
                            listener(message, channel)
                final = parse_as(FinalMessage, message)
                self.cpu_ms = max(self.cpu_ms, final.cpu_ms)
                return _parse_final_message(message, final, reply, cancel_scope, notices)
        except ProtocolError:
            self.close("sent garbage")
            raise GuestDisconnectedError from None

    def remember_secrets(self, secrets: dict[str, str]) -> None:
        """Add to `secrets` those that the guest has been given, or is about to be."""
        with self._secrets_lock:
            if not secrets.keys() <= self.secrets.keys():
                self.secrets = merge_secrets(self.secrets, secrets)

    def forget(self, call_id: str) -> None:
        """Have the guest drop a call's executions. To save a write, the next request or ping says so."""
        self._forgotten.append(call_id)

    def describe_end(self) -> str:
        """Return what this worker saw of the connection's end, as a phrase about the environment."""
        return self.fault or ("stopped answering" if self.is_silent else "ended")

    def add_disconnect_callback(self, callback: Callable[["GuestConnection"], None]) -> None:
        """Call `callback` on the reader thread when the stream ends, unless it has ended already."""
        self._disconnect_callbacks.append(callback)

    @contextmanager
    def channel(self, cancel_scope: CancelScope | None = None) -> Iterator[Channel]:
        """Open a channel for one request. If the block raises, cancel it, unless its call has moved."""
        number = next(self._channel_numbers) % (frames.FIRST_GUEST_CHANNEL - 1) + 1
        channel = self._channels[number] = Channel(self, number)
        try:
            yield channel
        except BaseException:
            if cancel_scope is None or cancel_scope.reason not in MOVED_REASONS:
                channel.send({"op": "cancel"})  # the reply would never be read
            raise
        finally:
            del self._channels[number]
            channel.inbox.close()

    def send(self, number: int, message: GuestMessage) -> None:
        """Write a message on a channel. A failed write is ignored, since the reader sees the stream end."""
        with suppress(OSError):
            for frame in frames.split(number, json_chunks(message)):
                with self._send_lock:  # locked per frame, so that a cancel can overtake a large write
                    self._stream.sendall(frame)

    def send_packets(self, number: int, payload: bytes | memoryview) -> None:
        with suppress(OSError), self._send_lock:
            self._stream.sendall(frames.HEADER.pack(len(payload), number, frames.PACKETS))
            self._stream.sendall(payload)  # joining the two would copy it

    def ping(self, *, only_to_forget: bool = False) -> None:
        """Ping a guest that has requests open, and disconnect if it stays silent. Never blocks.

        The pings also tell the guest that its worker is alive, and which calls it may forget.
        """
        if self._is_busy and not only_to_forget:
            # Count pings instead of seconds, so that a worker that was paused does not time its guests out.
            self._missed_pings += 1
        elif not self._forgotten:
            return
        if self._missed_pings > MAX_MISSED_PINGS:
            self.is_silent = True
            self.close()
        elif self._send_lock.acquire(blocking=False):
            message = {"op": "ping", "forget": (forgotten := self._take_forgotten(_MAX_FORGOTTEN_PER_PING))}
            try:
                self._stream.send(
                    b"".join(frames.encode(frames.CONTROL_CHANNEL, message)), socket.MSG_DONTWAIT
                )
            except OSError:
                self._forgotten.extend(forgotten)
            finally:
                self._send_lock.release()

    def close_unstopped(self) -> None:
        """Disconnect because a cancelled request has not ended. That is a fault if pings get answers."""
        self.is_silent = self._missed_pings > 1
        self.close(None if self.is_silent else "did not stop when told to")

    def close(self, fault: str | None = None) -> None:
        """Shut the socket down, which ends the reader thread. Only the first `fault` is kept."""
        self.fault = self.fault or fault
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def _take_forgotten(self, limit: int) -> list[str]:
        taken: list[str] = []
        with suppress(IndexError):  # another thread has taken the rest
            while len(taken) < limit:
                taken.append(self._forgotten.popleft())
        return taken

    @property
    def _is_busy(self) -> bool:
        return bool(self._channels)

    def _read_loop(self) -> None:
        reader = frames.FrameReader()
        try:
            while (received := self._receive(reader)) is not None:
                self._missed_pings = 0
                for number, piece, kind in received:
                    self._handle_frame(number, piece, kind)
        except (frames.FrameError, ProtocolError):
            self.fault = "sent garbage"
        except OSError:
            pass
        finally:
            self.was_interrupted = self._is_busy
            self.close()
            with self._send_lock:
                self._stream.close()
            self.ended.set()
            for channel in list(self._channels.values()):
                channel.inbox.ready.put(None)
            self._hello.put(None)
            self.services.close()
            if self._observer is not None:
                self._observer.on_disconnect(self)
            for callback in self._disconnect_callbacks:
                callback(self)

    def _receive(self, reader: frames.FrameReader) -> Iterator[tuple[int, bytes, int]] | None:
        """Read once, and return the frames that this completes, or None at the end of the stream."""
        if reader.unfilled:
            count = self._stream.recv_into(reader.unfilled)
            return reader.advance(count) if count else None
        data = self._stream.recv(frames.MAX_FRAME_BYTES)
        return reader.feed(data) if data else None

    def _handle_frame(self, number: int, piece: bytes, kind: int) -> None:
        if number == frames.CONTROL_CHANNEL:
            if kind == frames.PACKETS:
                raise ProtocolError
            self._handle_control(piece, is_last=kind == frames.LAST)
        elif number >= frames.FIRST_GUEST_CHANNEL:
            self.services.handle_frame(number, piece, kind)
        elif channel := self._channels.get(number):
            if kind == frames.PACKETS:
                channel.inbox.add_packets(piece)
            else:
                channel.inbox.add(piece, is_last=kind == frames.LAST)

    def _handle_control(self, piece: bytes, *, is_last: bool) -> None:
        self._control_buffer += piece
        if len(self._control_buffer) > MAX_CONTROL_BYTES:
            raise ProtocolError
        if not is_last:
            return
        message, self._control_buffer = parse_message(self._control_buffer, MAX_CONTROL_VALUES), b""
        if not self._has_hello:  # parsed here, because masking the events that follow needs its secrets
            hello = parse_as(Hello, message)
            self._has_hello, self.secrets, self.code_digest = True, hello.secrets, hello.code_digest
            self.calls_at_start = hello.calls
            self._hello.put(hello)
        elif message.get("kind") == "event" and self._observer is not None:
            self._observer.on_event(self, message)


def short_deadline() -> CancelScope:
    """Return a cancel scope for a request that the worker makes for itself, outside any call's deadline."""
    scope = CancelScope()
    scope.cancel_after(TIMINGS.guest_stop_timeout, "time_limit")
    return scope


def environment_lost_error(cause: str) -> CallFailedError:
    message = f"The environment {cause} during the call. Check what the call did before you run it again."
    return CallFailedError("environment_lost", message)


def _parse_final_message(
    message: GuestMessage,
    final: FinalMessage,
    reply: type[ReplyT],
    cancel_scope: CancelScope,
    notices: list[str] | None,
) -> ReplyT:
    if notices is not None:
        notices.extend(final.notices)
    if final.stop_reason:
        cancel_scope.cancel(final.stop_reason)
    if final.kind == "stopped":
        raise call_error(cancel_scope.reason or "requested")
    if final.kind == "failed":
        failure = parse_as(FailureReply, message)
        raise CallFailedError(failure.code, failure.message, value=failure.details)
    return parse_as(reply, message)
