"""A transfer's bytes between a client and a worker.

They go by pub/sub, so Redis keeps none of them and its append-only file sees none. A message says how much
its sender had sent before, which shows a loss, and how much it has taken, which lets the other send more.
"""

import struct
import threading
from collections.abc import Callable
from typing import Literal

from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription

HEARTBEAT_INTERVAL = 1
_HEADER = struct.Struct(">QQ")


class TransferChannel:
    """One end. It has connections of its own, so that no other call waits behind a chunk."""

    def __init__(self, address: BrokerAddress, call_id: str, end: Literal["client", "worker"]) -> None:
        self.sent = self.received = self.taken = self.taken_by_peer = 0
        self.peer_connected = False
        """Until then, what is sent may have no listener."""
        self.is_broken = False
        self._store = Store(address, 2, is_binary=True)
        self._here = self._store.key("transfer", call_id, end)
        self._there = self._store.key("transfer", call_id, "worker" if end == "client" else "client")
        self._subscription: Subscription | None = None
        self._is_listening = False
        self._closed = threading.Event()
        self._sending = threading.Lock()

    def open(
        self,
        on_message: Callable[["TransferChannel", bytes], object],
        on_beat: Callable[["TransferChannel", bool], object] = lambda *_: None,
    ) -> None:
        """`on_beat` is told whether anyone listens at the other end. Each has a thread of its own."""

        def beat() -> None:
            while not self._closed.wait(HEARTBEAT_INTERVAL):
                on_beat(self, self._is_listening and self.send())

        self._subscription = Subscription(
            self._store, [self._here], lambda message: on_message(self, self._accept(message)), self._greet
        )
        threading.Thread(target=beat, name="hermes-tasks-transfer", daemon=True).start()

    def send(self, data: bytes = b"", taken: int = 0) -> bool:
        """Says whether it had a listener."""
        with self._sending:
            if self.is_broken or self._closed.is_set():
                return False
            self.taken = max(self.taken, taken)
            message = _HEADER.pack(self.sent, self.taken) + data
            self.sent += len(data)
            try:
                with self._store.commands() as commands:
                    return bool(commands.publish(self._there, message))
            except BrokerUnavailableError:
                return False  # if it was lost, the next one shows that

    def close(self) -> None:
        with self._sending:
            self._closed.set()
        if self._subscription is not None:
            self._subscription.close()
        self._store.close()

    def _greet(self) -> None:
        self._is_listening = True
        self.send()

    def _accept(self, message: bytes) -> bytes:
        offset, self.taken_by_peer = _HEADER.unpack_from(message)
        self.is_broken = self.is_broken or offset != self.received
        if not self.peer_connected:  # it may have missed our greeting
            self.peer_connected = True
            self.send()
        data = b"" if self.is_broken else message[_HEADER.size :]
        self.received += len(data)
        return data
