"""The worker's end of the stream to one guest. Any number of requests share it, each on a channel."""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import json_chunks
from hermes_tasks.environments.inbox import GuestMessage as GuestMessage
from hermes_tasks.environments.inbox import Inbox, parse_message
from hermes_tasks.environments.replies import Hello, ProtocolError, parse_as
from hermes_tasks.protocol import frames

MAX_MISSED_PINGS = 15
STOP_TIMEOUT = 10
MAX_UNANSWERED_BYTES = frames.MAX_UNANSWERED_BYTES
MAX_CONTROL_BYTES = 1024 * 1024
MAX_CONTROL_VALUES = 10_000
"""Both for a hello or an event, which the reader parses itself."""
_PING = b"".join(frames.encode(frames.CONTROL_CHANNEL, {"op": "ping"}))


class GuestDisconnectedError(Exception):
    """The stream ended before the answer came."""


class Channel:
    """One request, from its first message to its last."""

    def __init__(self, connection: "GuestConnection", number: int) -> None:
        self.inbox = Inbox()
        self._connection = connection
        self._number = number
        self._send_lock = threading.Lock()

    def send(self, message: GuestMessage) -> None:
        """The message may hold `Payload` and `Encoded` values, which are streamed."""
        with self._send_lock:  # a cancel between the frames of a reply would be read as its end
            self._connection.send(self._number, message)

    def messages(self, cancel_scope: CancelScope) -> Generator[GuestMessage, None, None]:
        """They go on after a cancellation, so that the guest can say that everything has stopped."""
        stop_deadline: float | None = None
        unread: int | None = None
        ready = self.inbox.ready
        with cancel_scope.on_cancel(lambda _: ready.put(None)):
            while not (self._connection.ended.is_set() and ready.empty()):
                if stop_deadline is None and cancel_scope.reason:
                    stop_deadline = time.monotonic() + STOP_TIMEOUT
                    self.send({"op": "cancel"})
                timeout = (
                    cancel_scope.remaining() if stop_deadline is None else stop_deadline - time.monotonic()
                )
                if timeout is not None and timeout < 0:
                    # What had arrived in time may hold the answer, and the worker's delay is not the guest's.
                    unread = ready.qsize() if unread is None else unread - 1
                    if unread <= 0:
                        self._connection.close("did not stop when told to")
                        break
                    timeout = 0
                with suppress(Empty):
                    if (entry := ready.get(timeout=timeout)) is not None:
                        with self.inbox.read_message(entry, cancel_scope.root_session) as message:
                            yield message
        raise GuestDisconnectedError


class GuestConnection:
    def __init__(
        self, stream: socket.socket, on_event: Callable[[GuestMessage], None], on_end: Callable[[], None]
    ) -> None:
        self.ended = threading.Event()
        self.fault: str | None = None
        """What the guest did, if it misbehaved or went away in the middle of a request."""
        self.secrets: dict[str, str] = {}
        """Each secret that the guest was ever given, with its name."""
        self.session_secret = ""
        self._stream = stream
        self._on_event = on_event
        self._on_end = on_end
        self._hello: SimpleQueue[Hello | None] = SimpleQueue()
        self._has_hello = False
        self._control_buffer = b""
        self._channels: dict[int, Channel] = {}
        self._channel_numbers = itertools.count(1)
        self._send_lock = threading.Lock()
        self._missed_pings = 0
        threading.Thread(target=self._read_loop, name="guest-link", daemon=True).start()

    def handshake(self, secret: str, fencing_token: int, timeout: float) -> str | None:
        """Gives the guest's reason for refusing, if it does."""
        self.session_secret = secret
        self.send(
            frames.CONTROL_CHANNEL,
            {"secret": secret, "protocol": frames.PROTOCOL, "fencing_token": fencing_token},
        )
        with suppress(Empty):
            if hello := self._hello.get(timeout=timeout):
                return hello.refusal
        raise GuestDisconnectedError

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        number = next(self._channel_numbers) % (2**32 - 1) + 1
        channel = self._channels[number] = Channel(self, number)
        try:
            yield channel
        except BaseException:
            channel.send({"op": "cancel"})  # nobody will read its answer
            raise
        finally:
            del self._channels[number]
            channel.inbox.close()

    def send(self, number: int, message: GuestMessage) -> None:
        """A failure shows as the end of the link."""
        with suppress(OSError):
            for frame in frames.split(number, json_chunks(message)):
                with self._send_lock:  # a frame at a time, so that a cancel can pass a large write
                    self._stream.sendall(frame)

    def ping(self) -> None:
        """Tells a busy guest that its worker is alive, and finds out whether it is. Never blocks."""
        if not self._is_busy:
            return
        # Counted in pulses, not seconds, so that a worker that stood still does not blame its guests.
        self._missed_pings += 1
        if self._missed_pings > MAX_MISSED_PINGS:
            self.close("stopped answering")
        elif self._send_lock.acquire(blocking=False):
            with suppress(OSError):
                self._stream.send(_PING, socket.MSG_DONTWAIT)
            self._send_lock.release()

    def close(self, fault: str | None = None) -> None:
        self.fault = self.fault or fault
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    @property
    def _is_busy(self) -> bool:
        return bool(self._channels)

    def _read_loop(self) -> None:
        reader = frames.FrameReader()
        try:
            while data := self._stream.recv(frames.MAX_FRAME_BYTES):
                self._missed_pings = 0
                for number, piece, more in reader.feed(data):
                    if number == frames.CONTROL_CHANNEL:
                        self._handle_control(piece, is_last=not more)
                    elif channel := self._channels.get(number):
                        channel.inbox.add(piece, is_last=not more)
        except (frames.FrameError, ProtocolError):
            self.fault = "sent garbage"
        except OSError:
            pass
        finally:
            self.close("ended" if self._is_busy else None)
            with self._send_lock:
                self._stream.close()
            self.ended.set()
            for channel in list(self._channels.values()):
                channel.inbox.ready.put(None)
            self._hello.put(None)
            self._on_end()

    def _handle_control(self, piece: bytes, *, is_last: bool) -> None:
        self._control_buffer += piece
        if len(self._control_buffer) > MAX_CONTROL_BYTES:
            raise ProtocolError
        if not is_last:
            return
        message, self._control_buffer = parse_message(self._control_buffer, MAX_CONTROL_VALUES), b""
        if not self._has_hello:  # read here, because events follow the hello at once
            hello = parse_as(Hello, message)
            self._has_hello, self.secrets = True, hello.secrets
            self._hello.put(hello)
        elif message.get("kind") == "event":
            self._on_event(message)
