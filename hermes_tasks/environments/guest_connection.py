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
from hermes_tasks.environments.inbox import Frame as Frame
from hermes_tasks.environments.inbox import Inbox, parse
from hermes_tasks.environments.replies import Hello, ProtocolError, read_as
from hermes_tasks.guest import frames

MAX_SILENT_PULSES = 15
STOP_SECONDS = 10
MAX_UNANSWERED_BYTES = frames.MAX_UNANSWERED_BYTES
MAX_CONTROL_BYTES = 1024 * 1024
MAX_CONTROL_VALUES = 10_000
"""Both for a hello or an event, which the reader parses itself."""
_PING = b"".join(frames.encode(frames.CONTROL_CHANNEL, {"op": "ping"}))


class GuestDisconnectedError(Exception):
    """The stream ended before the answer came."""


class Channel:
    """One request, from its first message to its last."""

    def __init__(self, link: "GuestConnection", number: int) -> None:
        self.inbox = Inbox()
        self._link = link
        self._number = number
        self._sending = threading.Lock()

    def send(self, message: Frame) -> None:
        """The message may hold `Payload` and `Encoded` values, which are streamed."""
        with self._sending:  # a cancel between the frames of a reply would be read as its end
            self._link.send(self._number, message)

    def messages(self, cancel_scope: CancelScope) -> Generator[Frame, None, None]:
        """They go on after a cancellation, so that the guest can say that everything has stopped."""
        stop_by: float | None = None
        unread: int | None = None
        ready = self.inbox.ready
        with cancel_scope.on_cancel(lambda _: ready.put(None)):
            while not (self._link.ended.is_set() and ready.empty()):
                if stop_by is None and cancel_scope.reason:
                    stop_by = time.monotonic() + STOP_SECONDS
                    self.send({"op": "cancel"})
                patience = cancel_scope.remaining() if stop_by is None else stop_by - time.monotonic()
                if patience is not None and patience < 0:
                    # What had arrived in time may hold the answer, and the worker's delay is not the guest's.
                    unread = ready.qsize() if unread is None else unread - 1
                    if unread <= 0:
                        self._link.close("did not stop when told to")
                        break
                    patience = 0
                with suppress(Empty):
                    if (entry := ready.get(timeout=patience)) is not None:
                        with self.inbox.opened(entry, cancel_scope.root_session) as message:
                            yield message
        raise GuestDisconnectedError


class GuestConnection:
    def __init__(
        self, stream: socket.socket, on_event: Callable[[Frame], None], on_end: Callable[[], None]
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
        self._is_greeted = False
        self._control = b""
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        self._silent_pulses = 0
        threading.Thread(target=self._read, name="guest-link", daemon=True).start()

    def greet(self, secret: str, fence: int, patience: float) -> str | None:
        """Gives the guest's reason for refusing, if it does."""
        self.session_secret = secret
        self.send(frames.CONTROL_CHANNEL, {"secret": secret, "protocol": frames.PROTOCOL, "fence": fence})
        with suppress(Empty):
            if hello := self._hello.get(timeout=patience):
                return hello.refusal
        raise GuestDisconnectedError

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        number = next(self._numbers) % (2**32 - 1) + 1
        channel = self._channels[number] = Channel(self, number)
        try:
            yield channel
        except BaseException:
            channel.send({"op": "cancel"})  # nobody will read its answer
            raise
        finally:
            del self._channels[number]
            channel.inbox.close()

    def send(self, number: int, message: Frame) -> None:
        """A failure shows as the end of the link."""
        with suppress(OSError):
            for frame in frames.split(number, json_chunks(message)):
                with self._sending:  # a frame at a time, so that a cancel can pass a large write
                    self._stream.sendall(frame)

    def pulse(self) -> None:
        """Tells a busy guest that its worker is alive, and finds out whether it is. Never blocks."""
        if not self._is_busy:
            return
        # Counted in pulses, not seconds, so that a worker that stood still does not blame its guests.
        self._silent_pulses += 1
        if self._silent_pulses > MAX_SILENT_PULSES:
            self.close("stopped answering")
        elif self._sending.acquire(blocking=False):
            with suppress(OSError):
                self._stream.send(_PING, socket.MSG_DONTWAIT)
            self._sending.release()

    def close(self, fault: str | None = None) -> None:
        self.fault = self.fault or fault
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    @property
    def _is_busy(self) -> bool:
        return bool(self._channels)

    def _read(self) -> None:
        reader = frames.Reader()
        try:
            while data := self._stream.recv(frames.MAX_FRAME):
                self._silent_pulses = 0
                for number, piece, more in reader.feed(data):
                    if number == frames.CONTROL_CHANNEL:
                        self._hear_control(piece, is_last=not more)
                    elif channel := self._channels.get(number):
                        channel.inbox.add(piece, is_last=not more)
        except (frames.FrameError, ProtocolError):
            self.fault = "sent garbage"
        except OSError:
            pass
        finally:
            self.close("ended" if self._is_busy else None)
            with self._sending:
                self._stream.close()
            self.ended.set()
            for channel in list(self._channels.values()):
                channel.inbox.ready.put(None)
            self._hello.put(None)
            self._on_end()

    def _hear_control(self, piece: bytes, *, is_last: bool) -> None:
        self._control += piece
        if len(self._control) > MAX_CONTROL_BYTES:
            raise ProtocolError
        if not is_last:
            return
        message, self._control = parse(self._control, MAX_CONTROL_VALUES), b""
        if not self._is_greeted:  # read here, because events follow the hello at once
            hello = read_as(Hello, message)
            self._is_greeted, self.secrets = True, hello.secrets
            self._hello.put(hello)
        elif message.get("kind") == "event":
            self._on_event(message)
