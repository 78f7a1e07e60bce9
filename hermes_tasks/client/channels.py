"""The client's side of a call that has byte channels, such as a transfer."""

import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from hermes_tasks.client.call_core import CallCore
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.notifications import Waiter
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.protocol.channels import (
    INITIAL_WINDOW_BYTES,
    PACKET_BYTES,
    WINDOW_BYTES,
    ByteChannel,
    ChannelError,
    deliver,
    next_payload,
)
from hermes_tasks.store.mailbox import Address, Envelope, Heartbeat, Kind, Link

Step = Callable[[], Awaitable[bool]]
_WAKE = "wake"
"""Tells a wake-up by the channels from a notification about the result, which is empty or JSON."""


class ClientChannel:
    """The reading and writing methods of a `ByteChannel`, for any thread."""

    def __init__(self, changed: threading.Condition, on_use: Callable[[], object], window: int) -> None:
        self.state = ByteChannel(window)
        """Use it only while holding `changed`."""
        self.is_open = False
        """Whether the guest has opened its end."""
        self.has_ended = False
        self._changed = changed
        self._on_use = on_use

    @property
    def room(self) -> int:
        with self._changed:
            return self.state.room if self.is_open and not self.has_ended else 0

    @property
    def readable(self) -> int:
        return self.state.readable

    @property
    def at_eof(self) -> bool:
        with self._changed:
            return self.state.at_eof

    def write(self, data: bytes) -> None:
        with self._changed:
            self.state.write(data)
        self._on_use()

    def write_eof(self) -> None:
        with self._changed:
            self.state.write_eof()
        self._on_use()

    def read(self, limit: int = PACKET_BYTES) -> bytes:
        with self._changed:
            data = self.state.read(limit)
        if data:
            self._on_use()
        return data

    def read_piece(self) -> bytes | memoryview:
        with self._changed:
            piece = self.state.read_piece()
        if piece:
            self._on_use()
        return piece

    def wait_for_room(self) -> bool:
        """Block until there is room to write. Return False if the call has ended instead."""
        with self._changed:
            self._changed.wait_for(lambda: self.room or self.has_ended)
            return not self.has_ended


class ChannelCall:
    """Submits one call, and carries its byte channels until it ends.

    A mailbox's thread applies what arrives, and `run` sends. Heartbeats come from a third thread, so the
    caller may take as long as it likes over a step.
    """

    _link: Link

    def __init__(
        self,
        session: SessionCore,
        concurrency: ConcurrencyBackend,
        channels: int = 1,
        window: int = WINDOW_BYTES,
    ) -> None:
        self.id: str | None = None
        """The call's id, once it has been submitted."""
        self._session = session
        self._concurrency = concurrency
        self._window = window
        self._changed = threading.Condition()
        self.channels = [ClientChannel(self._changed, self.wake, window) for _ in range(channels)]
        self._states = [channel.state for channel in self.channels]
        self._unfinished_call: CallCore | None = None
        self._waiter: Waiter | None = None
        self._is_woken = False
        self._relay: Address | None = None
        self._relayed_bytes = 0
        """The total in the relay's latest message. Echoing it lets the relay send more."""
        self._violation: ChannelError | None = None
        self._send_lock = threading.Lock()

    async def run(
        self,
        label: str,
        arguments: Mapping[str, Any],
        *,
        operation: str,
        step: Step,
        timeout: float | None = None,
    ) -> Result:
        """Submit the call, and return its result. Any exception cancels the call.

        `step` reads and writes the channels, and returns whether it moved anything. It is called whenever
        that may be possible, and also after the result has come, so it sees every byte.
        """
        concurrency, links = self._concurrency, self._session.context.connection.links
        self._link = links.create(self) if links.is_connected else await concurrency.run_io(self._create_link)
        self._link.start()
        try:
            result = await self._session.call(
                concurrency,
                label,
                {**arguments, "mailbox": self._link.address.encode()},
                timeout=timeout,
                operation=operation,
                while_running=lambda call, waiter: self._carry(call, waiter, step),
            )
            self._unfinished_call = None
            if self._link.has_own_connections:
                await concurrency.run_io(self._end)
            else:
                self._end()
        except ChannelError as error:
            await concurrency.run_callback(self._end)
            return CallFailedError("environment_lost", f"The environment misbehaved: {error}.").result()
        except Exception:
            await concurrency.run_callback(self._end)
            raise
        except BaseException:
            self._unfinished_call = None  # `SessionCore.call` has cancelled it
            concurrency.run_detached(self._end)
            raise
        while await step():
            pass
        return result

    def wake(self) -> None:
        """Have `run` call its `step` and send what is due. Any thread may call this."""
        if not self._is_woken and self._waiter is not None:
            self._is_woken = True
            self._waiter.notify(_WAKE)

    def on_envelope(self, envelope: Envelope) -> None:
        if envelope.kind == Kind.PEEK:
            with self._changed:
                piece = self._states[0].peek(envelope.number, INITIAL_WINDOW_BYTES)
            self._link.send(envelope.sender, Kind.PEEK, envelope.number, piece)
            return
        with self._changed:
            if self._relay is None or self._relay.link != envelope.sender.link:
                self._relayed_bytes = 0
                if self._relay is not None or not envelope.payload:  # messages may have been lost
                    self._probe()
            self._relay = envelope.sender
            self._relayed_bytes = max(self._relayed_bytes, envelope.number)
            try:
                deliver(self._states, envelope.payload)
            except ChannelError as error:
                self._violation = error
            for channel in self.channels:
                channel.is_open = True
            self._changed.notify_all()
        self.wake()

    def on_heartbeat_due(self) -> Heartbeat | None:
        # A heartbeat that overtook packets that are being sent would look like a gap.
        is_sending = not self._send_lock.acquire(blocking=False)
        try:
            with self._changed:
                if self._relay is None:
                    return None
                if not is_sending:
                    self._probe()
                payload = b"" if is_sending else self._next_payload(0)
                return Heartbeat(self._relay, self._relayed_bytes, payload)
        finally:
            if not is_sending:
                self._send_lock.release()

    def _create_link(self) -> Link:
        return self._session.context.connection.links.create(self)

    async def _carry(self, call: CallCore, waiter: Waiter, step: Step) -> str:
        """Move bytes until the call ends. Return its result as JSON, if the notification had that."""
        self.id, self._unfinished_call, self._waiter = call.id, call, waiter
        concurrency, poller = self._concurrency, self._session.context.poller
        next_poll = time.monotonic() + poller.get_interval()
        down_since: float | None = None
        while True:
            self._is_woken = False
            if self._violation is not None:
                raise self._violation
            if await step():
                self.wake()
            if self._is_packet_due():
                await concurrency.run_io(self._send_packets)
            notification = await concurrency.wait(waiter, next_poll - time.monotonic())
            if notification and notification != _WAKE:
                return notification
            if not notification or time.monotonic() >= next_poll:
                try:
                    if await concurrency.run_io(call.has_ended):
                        return ""
                    down_since = None
                except BrokerUnavailableError as error:
                    down_since = poller.tolerate_outage(error, down_since)
                next_poll = time.monotonic() + poller.get_interval()

    def _probe(self) -> None:
        for state in self._states:
            state.announce(probe=True)

    def _set_windows(self) -> None:
        """Allow a whole window only towards a mailbox that no other call uses."""
        narrow = min(self._window, INITIAL_WINDOW_BYTES)
        window = self._window if self._link.address.is_dedicated else narrow
        send_window = self._window if self._relay is not None and self._relay.is_dedicated else narrow
        for state in self._states:
            state.window, state.send_window = window, send_window

    def _is_packet_due(self) -> bool:
        with self._changed:
            self._set_windows()
            return self._relay is not None and any(state.is_packet_due for state in self._states)

    def _next_payload(self, max_bytes: int) -> bytes:
        self._set_windows()
        return next_payload(self._states, max_bytes)

    def _send_packets(self) -> None:
        with self._send_lock:
            # The bound lets `run` see the result or take a step, however fast acknowledgements come.
            for _ in range(WINDOW_BYTES // PACKET_BYTES):
                with self._changed:
                    relay, echo, payload = self._relay, self._relayed_bytes, self._next_payload(PACKET_BYTES)
                if (
                    not payload
                    or relay is None
                    or self._link.send(relay, Kind.PACKETS, echo, payload) is None
                ):
                    return
        self.wake()

    def _end(self) -> None:
        with self._changed:
            for channel in self.channels:
                channel.has_ended = True
                channel.state.discard_output()
            self._changed.notify_all()
        if self._unfinished_call is not None and not self._session.context.connection.is_closed:
            self._unfinished_call.cancel_with_retries()
        self._link.close()
