"""The worker's ends of the byte channels that a guest opens, each to a service that the worker registers."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.environments.inbox import GuestMessage, parse_message
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.protocol import frames
from hermes_tasks.protocol.channels import ByteChannel, ChannelError, deliver, next_payload

MAX_SERVICE_CHANNELS = 64
"""For one guest. Each has a thread, and can hold a window in each direction."""
SERVICE_WINDOW_BYTES = 512 * 1024
logger = logging.getLogger(__name__)


class ServiceStream:
    """A byte channel with the blocking methods of a socket. One thread may read while another writes.

    Its methods raise `ConnectionResetError` once the stream to the guest has ended.
    """

    def __init__(self, send_packets: Callable[[bytes], None]) -> None:
        self._channel = ByteChannel(SERVICE_WINDOW_BYTES)
        self._send_packets = send_packets
        self._changed = threading.Condition()
        self._send_lock = threading.Lock()
        self._arrivals = 0
        self._is_reset = False

    def recv(self, limit: int) -> bytes:
        """Wait for up to `limit` bytes. Return b"" after the guest's half-close."""
        self._wait_until(lambda: self._channel.readable or self._channel.at_eof)
        with self._changed:
            data = self._channel.read(limit)
        self._flush()
        return data

    def sendall(self, data: bytes) -> None:
        """Write `data`, and wait until all of it has been sent to the guest."""
        with self._changed:
            self._channel.write(data)
        self._wait_until(lambda: not self._channel.unsent)

    def write_eof(self) -> None:
        with self._changed:
            self._channel.write_eof()
        self._flush()

    def receive(self, payload: bytes) -> None:
        """Apply packets from the guest. This runs on the reader thread, so it sends nothing."""
        with self._changed:
            deliver([self._channel], payload)
            self._arrivals += 1
            self._changed.notify_all()

    def reset(self) -> None:
        with self._changed:
            self._is_reset = True
            self._changed.notify_all()

    def _wait_until(self, is_ready: Callable[[], object]) -> None:
        while True:
            arrivals = self._arrivals
            self._flush()
            with self._changed:
                if self._is_reset:
                    raise ConnectionResetError("The stream to the guest has ended.")
                if is_ready():
                    return
                if self._arrivals == arrivals:
                    self._changed.wait()

    def _flush(self) -> None:
        with self._send_lock:
            while True:
                with self._changed:
                    payload = next_payload([self._channel])
                if not payload:
                    return
                self._send_packets(payload)


Service = Callable[[ServiceStream], None]
"""Serves one channel, in a thread of its own. The channel is closed when it returns."""


class GuestServices:
    """The services that one guest may use, and the channels that it has opened to them."""

    def __init__(
        self, send: Callable[[int, GuestMessage], None], send_packets: Callable[[int, bytes], None]
    ) -> None:
        self._send = send
        self._send_packets = send_packets
        self._services: dict[str, Service] = {}
        self._streams: dict[int, ServiceStream] = {}

    def register(self, name: str, service: Service) -> None:
        self._services[name] = service

    def handle_frame(self, number: int, piece: bytes, kind: int) -> None:
        """Handle a frame on a channel that the guest has chosen. Raise `ProtocolError` if it is invalid."""
        stream = self._streams.get(number)
        if kind == frames.LAST and stream is None:
            self._open(number, parse_message(piece).get("service"))
        elif kind != frames.PACKETS:
            raise ProtocolError
        elif stream is not None:  # otherwise the worker has closed it, and the guest does not know yet
            try:
                stream.receive(piece)
            except ChannelError as error:
                raise ProtocolError from error

    def close(self) -> None:
        for stream in list(self._streams.values()):
            stream.reset()

    def _open(self, number: int, name: object) -> None:
        service = self._services.get(name) if isinstance(name, str) else None
        if service is None or len(self._streams) >= MAX_SERVICE_CHANNELS:
            self._send(number, {"op": "close"})
            return
        stream = self._streams[number] = ServiceStream(lambda it: self._send_packets(number, it))
        arguments = (number, service, stream)
        threading.Thread(target=self._serve, args=arguments, name="guest-service", daemon=True).start()

    def _serve(self, number: int, service: Service, stream: ServiceStream) -> None:
        try:
            with suppress(ConnectionResetError):
                service(stream)
                stream.write_eof()
        except Exception:
            logger.exception("A service of the worker failed")
        finally:
            stream.reset()
            self._send(number, {"op": "close"})
            del self._streams[number]
