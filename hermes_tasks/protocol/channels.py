"""The state machine of a byte channel, which the guest, the worker and the client all use. It does no I/O.

An end passes each payload that arrives to `deliver`, and sends each one that `collect` yields. Payloads may
be lost, repeated or reordered. The package's docstring describes the packets in them.
"""

from __future__ import annotations

import struct
from collections import deque, namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator, Sequence

MAX_CHANNELS = 4
"""The number of byte channels that one request can have."""
PACKET_BYTES = 512 * 1024
"""The data in one payload, which has at most one packet for each channel."""
WINDOW_BYTES = 2 * 1024 * 1024
INITIAL_WINDOW_BYTES = 128 * 1024
"""What an end may send before it has heard from its peer."""
MAX_UNACKNOWLEDGED_PACKETS = 32
"""A sender pauses at this many, so that further small writes are joined into one packet."""
HEADER = struct.Struct(">BBIQIQQI")
EOF, PROBE = 1, 2
_SMALL_PIECE_BYTES = 4096

Packet = namedtuple("Packet", "number flags round offset wanted_round received limit data")


class ChannelError(Exception):
    """The peer sent a packet that no correct peer could have sent."""


class _ByteQueue:
    """A queue of bytes that does not copy large pieces. Small ones are joined, which bounds its overhead."""

    def __init__(self) -> None:
        self.size = 0
        self.pieces: deque[bytes | memoryview] = deque()

    def append(self, piece: bytes | memoryview) -> None:
        self.size += len(piece)
        if self.pieces and len(self.pieces[-1]) + len(piece) <= _SMALL_PIECE_BYTES:
            self.pieces[-1] = b"".join((self.pieces[-1], piece))
        elif piece:
            self.pieces.append(piece)

    def take(self, count: int) -> list[bytes | memoryview]:
        """Remove up to `count` bytes from the front, and return them in pieces."""
        taken = []
        while count > 0 and self.pieces:
            piece = self.pieces.popleft()
            if len(piece) > count:
                view = memoryview(piece)
                piece = view[:count]
                self.pieces.appendleft(view[count:])
            taken.append(piece)
            count -= len(piece)
            self.size -= len(piece)
        return taken


class ByteChannel:
    """One end of a two-way stream of bytes, with a window and a half-close in each direction.

    No method blocks. Offsets count the bytes of one direction from the start of the stream.
    """

    def __init__(self, window: int = WINDOW_BYTES) -> None:
        self.window = window
        """How far the peer may send beyond what has been read here. It may be changed at any time."""
        self.send_window = window
        """This end's own limit on bytes in flight, for a path that cannot hold a whole window."""
        self.written = 0
        self._capacity = window + window // 4  # the extra lets a busy sender fill whole packets
        self._flags_due: int | None = None
        """Not None if a packet must be sent even without data."""

        self._unsent = _ByteQueue()
        self._in_flight = _ByteQueue()
        self._acknowledged = self._highest_sent = self._round = 0
        self._peer_limit = INITIAL_WINDOW_BYTES
        self._packet_ends: deque[int] = deque()
        self._is_write_closed = self._is_silenced = False

        self._unread = _ByteQueue()
        self._received = self._wanted_round = 0
        self._limit = INITIAL_WINDOW_BYTES
        """The limit that the peer was last given."""
        self._end: int | None = None

    @property
    def unsent(self) -> int:
        return self._unsent.size

    @property
    def unacknowledged(self) -> int:
        """How many of the written bytes the peer is not known to have."""
        return self._unsent.size + self._in_flight.size

    @property
    def room(self) -> int:
        """How many bytes can be written now without holding much more than a window."""
        return 0 if self._is_write_closed else max(0, self._capacity - self.unacknowledged)

    @property
    def readable(self) -> int:
        return self._unread.size

    @property
    def has_peer_closed(self) -> bool:
        """Whether the peer has half-closed the channel, and all that it wrote has arrived."""
        return self._end == self._received

    @property
    def at_eof(self) -> bool:
        """Whether the peer has half-closed the channel, and all that it wrote has been read."""
        return self.has_peer_closed and not self._unread.size

    @property
    def is_packet_due(self) -> bool:
        is_due = self._flags_due is not None or self._count_sendable() > 0 or self._is_limit_due()
        return is_due and not self._is_silenced

    def write(self, data: bytes) -> None:
        """Queue `data`, whatever its size. A writer that keeps to `room` needs bounded memory."""
        if self._is_write_closed:
            raise ValueError("The channel is closed for writing.")
        self._unsent.append(bytes(data))
        self.written += len(data)

    def write_eof(self) -> None:
        """Half-close the channel. The peer can still write."""
        if not self._is_write_closed:
            self._is_write_closed = True
            self.announce()

    def read(self, limit: int = PACKET_BYTES) -> bytes:
        """Return up to `limit` of the bytes that have arrived. Reading lets the peer send more."""
        return b"".join(self._unread.take(limit))

    def read_piece(self) -> bytes | memoryview:
        """Return some of the bytes that have arrived, without copying them."""
        return self._unread.take(len(self._unread.pieces[0]))[0] if self._unread.size else b""

    def discard_output(self) -> None:
        """Free the unacknowledged bytes, and send no more packets. The peer sees no half-close."""
        self._unsent, self._in_flight, self._is_silenced = _ByteQueue(), _ByteQueue(), True

    def peek(self, offset: int, limit: int) -> bytes:
        """Return a copy of up to `limit` written bytes from `offset`, which must not be acknowledged yet."""
        skip, pieces = offset - self._acknowledged, []
        if skip < 0:
            return b""
        for piece in (*self._in_flight.pieces, *self._unsent.pieces):
            pieces.append(memoryview(piece)[skip : skip + limit])
            skip, limit = max(0, skip - len(piece)), limit - len(pieces[-1])
        return b"".join(pieces)

    def announce(self, *, probe: bool = False) -> None:
        """Have a packet sent even if there is no data. The peer answers a `probe` with one of its own.

        That exchange reveals any loss in either direction, so probe whenever packets may have been lost.
        """
        self._flags_due = (self._flags_due or 0) | (PROBE if probe else 0)

    def receive(self, packet: Packet) -> None:
        """Apply a packet from the peer. Raise `ChannelError`, and change nothing, if it is impossible."""
        end = packet.offset + len(packet.data)
        if packet.received > self._highest_sent:
            raise ChannelError("it acknowledged bytes that were never sent")
        if end > self._limit:
            raise ChannelError("it sent more than its window")
        if packet.round > self._wanted_round:
            raise ChannelError("it sent a retransmission that nobody asked for")
        if self._end is not None and end > self._end:
            raise ChannelError("it sent bytes after its half-close")
        if packet.flags & EOF:
            if end < self._received or self._end not in (None, end):
                raise ChannelError("it moved its half-close")
            self._end = end
        self._apply_acknowledgement(packet)
        if packet.offset <= self._received < end:
            new = packet.data[self._received - packet.offset :]
            # A view keeps its whole payload in memory.
            self._unread.append(new if len(new) > len(new.obj) * 0.9 else bytes(new))
            self._received = end
        elif packet.offset > self._received and packet.round == self._wanted_round:
            # Packets that are already on their way have the old round, so one gap causes one retransmission.
            self._wanted_round += 1
            self.announce()
        if packet.data or packet.flags & PROBE:
            self.announce()

    def next_packet(self, number: int, max_bytes: int) -> list[bytes | memoryview]:
        """Return the header and the data of the packet that is due, or an empty list if none is."""
        offset, size = self._acknowledged + self._in_flight.size, min(self._count_sendable(), max_bytes)
        if self._is_silenced or not (size or self._flags_due is not None or self._is_limit_due()):
            return []
        pieces = self._unsent.take(size)
        for piece in pieces:
            self._in_flight.append(piece)
        if size:
            self._packet_ends.append(offset + size)
            self._highest_sent = max(self._highest_sent, offset + size)
        flags = (self._flags_due or 0) | (EOF if self._is_write_closed and not self._unsent.size else 0)
        self._flags_due, self._limit = None, max(self._limit, self._compute_limit())
        state = (self._round, offset, self._wanted_round, self._received, self._limit)
        return [HEADER.pack(number, flags, *state, size), *pieces]

    def _count_sendable(self) -> int:
        if len(self._packet_ends) >= MAX_UNACKNOWLEDGED_PACKETS:
            return 0
        allowed = min(self._peer_limit - self._acknowledged, self.send_window) - self._in_flight.size
        return max(0, min(self._unsent.size, allowed))

    def _compute_limit(self) -> int:
        return self._received - self._unread.size + self.window

    def _is_limit_due(self) -> bool:
        """Return whether enough has been read to tell the peer. A fresh channel has nothing to tell."""
        growth = self._compute_limit() - self._limit
        return self._end is None and self._received > 0 and growth >= max(1, self.window // 4)

    def _apply_acknowledgement(self, packet: Packet) -> None:
        self._peer_limit = max(self._peer_limit, packet.limit)
        if packet.wanted_round > self._round:  # the peer has seen a gap, so what is in flight is sent again
            self._round = packet.wanted_round
            for piece in self._unsent.take(self._unsent.size):
                self._in_flight.append(piece)
            self._unsent, self._in_flight = self._in_flight, self._unsent
            self._packet_ends.clear()
            self.announce()
        count = packet.received - self._acknowledged
        if count > 0:
            self._acknowledged = packet.received
            if count > self._in_flight.size:  # bytes of an earlier round have arrived after all
                self._unsent.take(count - self._in_flight.size)
                self.announce()  # they may have been the last before a half-close
            self._in_flight.take(count)
            while self._packet_ends and self._packet_ends[0] <= packet.received:
                self._packet_ends.popleft()


def parse_packets(payload: bytes | bytearray | memoryview, channel_count: int) -> list[Packet]:
    """Split a payload into its packets. Raise `ChannelError` if it is malformed."""
    view, start = memoryview(payload), 0
    packets: list[Packet] = []
    while start < len(view):
        if len(view) - start < HEADER.size:
            raise ChannelError("it sent a truncated packet")
        number, flags, *state, size = HEADER.unpack_from(view, start)
        start += HEADER.size + size
        is_in_order = not packets or number > packets[-1].number
        if start > len(view) or flags > EOF | PROBE or number >= channel_count or not is_in_order:
            raise ChannelError("it sent a malformed packet")
        packets.append(Packet._make((number, flags, *state, view[start - size : start])))
    return packets


def deliver(channels: Sequence[ByteChannel], payload: bytes | bytearray | memoryview) -> None:
    """Pass each packet in a payload to its channel. Raise `ChannelError` if one is impossible."""
    for packet in parse_packets(payload, len(channels)):
        channels[packet.number].receive(packet)


def next_payload(channels: Sequence[ByteChannel], max_bytes: int = PACKET_BYTES) -> bytes:
    """Return the packets that are due, with up to `max_bytes` of data in all, or b"" if none is due."""
    parts: list[bytes | memoryview] = []
    for number, channel in enumerate(channels):
        packet = channel.next_packet(number, max_bytes)
        max_bytes -= sum(map(len, packet[1:]))
        parts += packet
    return b"".join(parts)


def collect(channels: Sequence[ByteChannel]) -> Iterator[bytes]:
    """Yield payloads until the channels have nothing more that they may send."""
    while payload := next_payload(channels):
        yield payload
