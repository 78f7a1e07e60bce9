"""Carries the bytes of an upload or a download between a client and a worker.

They go by pub/sub, so Redis keeps none of them and they never reach its append-only file. Each message starts
with two counts. The first, the bytes sent so far, reveals a lost message. The second, the bytes consumed so
far, lets the other end send more.
"""

import struct
import threading
from collections.abc import Callable
from typing import Literal

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription

_HEADER = struct.Struct(">QQ")


class TransferChannel:
    """One end of a transfer. It has its own connections, so that no other call waits behind a chunk."""

    def __init__(self, address: BrokerAddress, call_id: str, end: Literal["client", "worker"]) -> None:
        self.sent = self.received = self.taken = self.taken_by_peer = 0
        self.peer_connected = False
        """Whether a message has come from the other end. Until then, what is sent may have no listener."""
        self.is_broken = False
        """Whether a message has been lost. The transfer cannot go on after that."""
        self._store = Store(address, 2, is_binary=True)
        self._own_channel = self._store.key("transfer", call_id, end)
        self._peer_channel = self._store.key("transfer", call_id, "worker" if end == "client" else "client")
        self._subscription: Subscription | None = None
        self._is_listening = False
        self._closed = threading.Event()
        self._send_lock = threading.Lock()

    def open(
        self,
        on_message: Callable[["TransferChannel", bytes], object],
        on_heartbeat: Callable[["TransferChannel", bool], object] = lambda *_: None,
    ) -> None:
        """Start to listen and to send heartbeats. Each callback runs in a thread of its own.

        `on_heartbeat` is told whether the other end received the heartbeat.
        """

        def send_heartbeats() -> None:
            while not self._closed.wait(TIMINGS.transfer_heartbeat_interval):
                on_heartbeat(self, self._is_listening and self.send())

        self._subscription = Subscription(
            self._store,
            [self._own_channel],
            lambda message: on_message(self, self._receive(message)),
            self._on_subscription_change,
        )
        threading.Thread(target=send_heartbeats, name="hermes-tasks-transfer", daemon=True).start()

    def send(self, data: bytes = b"", taken: int = 0) -> bool:
        """Send data, and the number of bytes taken so far. Return whether the other end received it."""
        with self._send_lock:
            if self.is_broken or self._closed.is_set():
                return False
            self.taken = max(self.taken, taken)
            message = _HEADER.pack(self.sent, self.taken) + data
            self.sent += len(data)
            try:
                with self._store.commands() as commands:
                    return bool(commands.publish(self._peer_channel, message))
            except BrokerUnavailableError:
                return False  # if the message was lost, the next message's count shows that

    def close(self) -> None:
        with self._send_lock:
            self._closed.set()
        if self._subscription is not None:
            self._subscription.close()
        self._store.close()

    def _on_subscription_change(self) -> None:
        self._is_listening = True
        self.send()

    def _receive(self, message: bytes) -> bytes:
        offset, self.taken_by_peer = _HEADER.unpack_from(message)
        self.is_broken = self.is_broken or offset != self.received
        if not self.peer_connected:  # the other end may have missed our first message
            self.peer_connected = True
            self.send()
        data = b"" if self.is_broken else message[_HEADER.size :]
        self.received += len(data)
        return data
