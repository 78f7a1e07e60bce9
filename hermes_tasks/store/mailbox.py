"""Carries the packets of byte channels between a client and a worker.

They go by pub/sub, so Redis keeps none of them and they never reach its append-only file. Pub/sub can lose a
message, and the channels' state machine repairs that.

A **mailbox** is a subscription, with connections that carry nothing else. A **link** is one end of one call's
traffic. All the links of a process share a mailbox, so a small call opens no connection. A link that has
moved `BULK_BYTES` gets a mailbox of its own, so that it delays no other. Only then may a whole window be sent
to it, because Redis drops a subscriber whose unread messages pass a limit.
"""

import logging
import os
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription

BULK_BYTES = 1024 * 1024
SHARED_CONNECTIONS = 4
SUBSCRIBE_TIMEOUT = 1
_ID_BYTES = 12
_HEADER = struct.Struct(f">{_ID_BYTES}s{_ID_BYTES}s{_ID_BYTES}s?BQ")
"""The recipient's link, the three fields of the sender's `Address`, the kind and the number."""
logger = logging.getLogger(__name__)


class Address(NamedTuple):
    """Where a link receives messages."""

    mailbox: bytes
    link: bytes
    is_dedicated: bool = False

    def encode(self) -> str:
        """Return the address as text, for a call's arguments."""
        return (self.mailbox + self.link).hex()

    @classmethod
    def decode(cls, text: str) -> "Address":
        data = bytes.fromhex(text)
        if len(data) != 2 * _ID_BYTES:
            raise ValueError("It is not the address of a mailbox.")
        return cls(data[:_ID_BYTES], data[_ID_BYTES:])


class Kind(IntEnum):
    PACKETS = 0
    """The payload has packets, or is empty. The number is the worker's total, or the client's echo of it."""
    PEEK = 1
    """The worker asks for a copy of the client's input, or the client answers. The number is the offset."""


class Envelope(NamedTuple):
    """A received message."""

    sender: Address
    kind: int
    number: int
    payload: memoryview


class Heartbeat(NamedTuple):
    """What a link sends at each interval. `on_sent` gets the result that `Link.send` would return."""

    to: Address
    number: int
    payload: bytes = b""
    kind: Kind = Kind.PACKETS
    on_sent: Callable[[bool | None], object] = lambda _: None


class LinkOwner(Protocol):
    """The user of a link. Its methods run on threads that serve other links too, and must not block."""

    def on_envelope(self, envelope: Envelope) -> None: ...

    def on_heartbeat_due(self) -> Heartbeat | None: ...


class _Mailbox:
    def __init__(
        self,
        address: BrokerAddress,
        connections: int,
        on_message: Callable[[bytes], object],
        on_gap: Callable[[], object] = lambda: None,
    ) -> None:
        self.id = os.urandom(_ID_BYTES)
        self.store = Store(address, connections, is_binary=True)
        self.subscription = Subscription(self.store, [self.get_channel(self.id)], on_message, on_gap)

    def get_channel(self, mailbox: bytes) -> str:
        return self.store.key("mailbox", mailbox.hex())

    def close(self) -> None:
        self.subscription.close()
        self.store.close()


class LinkTable:
    """The links of one process, their shared mailbox, and the thread that sends their heartbeats.

    It connects when the first link is opened.
    """

    def __init__(self, address: BrokerAddress) -> None:
        self._address = address
        self._links: dict[bytes, Link] = {}
        self._shared: _Mailbox | None = None
        self._lock = threading.Lock()
        self._has_connected = threading.Event()
        self._closed = threading.Event()

    @property
    def is_connected(self) -> bool:
        """Whether `create` will return without blocking."""
        return self._has_connected.is_set()

    def create(self, owner: LinkOwner) -> "Link":
        with self._lock:
            if self._shared is None:
                self._shared = _Mailbox(
                    self._address, SHARED_CONNECTIONS, self.dispatch, self._has_connected.set
                )
                name = "hermes-tasks-links"
                threading.Thread(target=self._run, args=[self._shared], name=name, daemon=True).start()
        self._has_connected.wait(SUBSCRIBE_TIMEOUT)  # otherwise the first reply would be lost and sent again
        return Link(self, self._shared, owner)

    def add(self, link: "Link") -> None:
        self._links[link.id] = link

    def remove(self, link: "Link") -> None:
        self._links.pop(link.id, None)

    def dispatch(self, message: bytes) -> None:
        if len(message) < _HEADER.size:
            return
        recipient, mailbox, sender, is_dedicated, kind, number = _HEADER.unpack_from(message)
        if link := self._links.get(recipient):
            payload = memoryview(message)[_HEADER.size :]
            link.receive(Envelope(Address(mailbox, sender, is_dedicated), kind, number, payload))

    def close(self) -> None:
        self._closed.set()
        if self._shared is not None:
            self._shared.close()

    def _run(self, shared: _Mailbox) -> None:
        while not self._closed.wait(TIMINGS.channel_heartbeat_interval):
            try:
                self._send_heartbeats(shared)
            except Exception:
                logger.exception("The heartbeats of byte channels failed")

    def _send_heartbeats(self, shared: _Mailbox) -> None:
        """Send all the heartbeats in one round trip."""
        due = [(link, beat) for link in list(self._links.values()) if (beat := link.owner.on_heartbeat_due())]
        if not due:
            return
        results: list[bool | None] = [None] * len(due)
        try:
            with shared.store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
                for link, beat in due:
                    message = link.build_header(beat.to, beat.kind, beat.number) + beat.payload
                    pipeline.publish(shared.get_channel(beat.to.mailbox), message)
                results = [bool(it) for it in pipeline.execute()]
        except HermesTasksError as error:
            logger.debug("No heartbeats were sent: %s", error)
        for (_, beat), result in zip(due, results, strict=True):
            beat.on_sent(result)


class Link:
    """One end of a call's traffic. It receives messages and sends heartbeats from `start` until `close`."""

    def __init__(self, table: LinkTable, shared: _Mailbox, owner: LinkOwner) -> None:
        self.id = os.urandom(_ID_BYTES)
        self.owner = owner
        self._table = table
        self._shared = shared
        self._dedicated: _Mailbox | None = None
        self._moved_bytes = 0
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def address(self) -> Address:
        """The best address at present. Messages to an earlier one still arrive."""
        mailbox = self._get_mailbox()
        return Address(mailbox.id, self.id, mailbox is not self._shared)

    @property
    def has_own_connections(self) -> bool:
        """Whether `close` may block."""
        return self._dedicated is not None

    def start(self) -> None:
        self._table.add(self)

    def send(self, to: Address, kind: Kind, number: int, payload: bytes | bytearray = b"") -> bool | None:
        """Publish a message. Return whether its mailbox has a subscriber, or None if Redis is unavailable."""
        self._count_traffic(len(payload))
        mailbox = self._get_mailbox()
        try:
            header = self.build_header(to, kind, number)
            return bool(mailbox.store.publish(mailbox.get_channel(to.mailbox), header, payload))
        except HermesTasksError:
            return None

    def build_header(self, to: Address, kind: Kind, number: int) -> bytes:
        return _HEADER.pack(to.link, *self.address, kind, number)

    def receive(self, envelope: Envelope) -> None:
        self._count_traffic(len(envelope.payload))
        self.owner.on_envelope(envelope)

    def close(self) -> None:
        self._table.remove(self)
        with self._lock:
            self._is_closed = True
            dedicated, self._dedicated = self._dedicated, None
        if dedicated is not None:
            dedicated.close()

    def _get_mailbox(self) -> _Mailbox:
        # If Redis has no room for more connections, the link goes on through the shared mailbox.
        dedicated = self._dedicated
        return dedicated if dedicated is not None and dedicated.subscription.is_listening else self._shared

    def _count_traffic(self, size: int) -> None:
        self._moved_bytes += size
        if self._moved_bytes >= BULK_BYTES and self._dedicated is None:
            with self._lock:
                if self._dedicated is None and not self._is_closed:
                    self._dedicated = _Mailbox(self._shared.store.address, 2, self._table.dispatch)
