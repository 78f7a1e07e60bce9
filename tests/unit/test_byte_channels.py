"""The state machine of byte channels and its frames, with seeded losses, repeats and hostile peers."""

import random
import tracemalloc
from collections import deque
from contextlib import suppress

import pytest

from hermes_tasks.protocol import channels, frames
from hermes_tasks.protocol.channels import (
    EOF,
    HEADER,
    INITIAL_WINDOW_BYTES,
    MAX_CHANNELS,
    MAX_UNACKNOWLEDGED_PACKETS,
    PACKET_BYTES,
    WINDOW_BYTES,
    ByteChannel,
    ChannelError,
    collect,
    deliver,
    next_payload,
    parse_packets,
)

NOISE = random.Random(0).randbytes(3 * WINDOW_BYTES)


def packet(number=0, flags=0, round=0, offset=0, wanted_round=0, received=0, limit=0, data=b""):
    return HEADER.pack(number, flags, round, offset, wanted_round, received, limit, len(data)) + data


def exchange(near, far):
    """Pass packets without loss until neither end has any. Return the number of data bytes that moved."""
    moved, is_busy = 0, True
    while is_busy:
        is_busy = False
        for source, target in ((near, far), (far, near)):
            for payload in collect(source):
                deliver(target, payload)
                moved += sum(len(it.data) for it in parse_packets(payload, len(source)))
                is_busy = True
    return moved


class End:
    """Writes and reads its channels in random steps, and sends their packets as a stream of frames."""

    def __init__(self, rng, count, window):
        self.rng, self.window = rng, window
        self.channels = [ByteChannel(window) for _ in range(count)]
        self.texts = [NOISE[rng.randrange(999) :][: rng.choice([0, 1, 700, 40_000])] for _ in range(count)]
        self.got = [bytearray() for _ in range(count)]
        self.sent = deque()
        self.reconnect()

    def reconnect(self):
        self.stream, self.reader = bytearray(), frames.FrameReader()

    def use(self):
        number = self.rng.randrange(len(self.channels))
        channel, text, size = self.channels[number], self.texts[number], self.rng.choice([1, 90, 9000])
        self.got[number] += channel.read(size) if self.rng.random() < 0.8 else channel.read_piece()
        if channel.written == len(text):
            channel.write_eof()
        else:
            channel.write(text[channel.written :][: min(size, channel.room)])
        assert channel.unacknowledged <= 1.25 * self.window
        assert channel.readable <= max(self.window, channels.INITIAL_WINDOW_BYTES)

    def send(self, faults):
        if payload := next_payload(self.channels, self.rng.choice([0, 50, PACKET_BYTES])):
            self.sent.append(payload)
        if self.sent and self.rng.random() < faults:
            self.rng.choice([self.sent.pop, self.sent.reverse, lambda: self.sent.append(self.sent[0])])()
        if self.sent and self.rng.random() < 0.6:
            self.stream += frames.encode_packets(7, self.sent.popleft())

    def carry_to(self, peer):
        size = self.rng.choice([1, 13, 100_000])
        data = bytes(self.stream[:size])
        if self.reader.unfilled and self.rng.random() < 0.5:
            size = min(len(data), len(self.reader.unfilled))
            self.reader.unfilled[:size] = data[:size]
            received = self.reader.advance(size)
        else:
            received = self.reader.feed(data)
        for _, payload, _ in received:
            deliver(peer.channels, payload)
        del self.stream[:size]

    def probe(self):
        for channel in self.channels:
            channel.announce(probe=True)


@pytest.mark.parametrize("faults", [0, 0.02, 0.3])
def test_every_byte_arrives_once_and_in_order_whatever_the_path_does(monkeypatch, faults):
    monkeypatch.setattr(channels, "INITIAL_WINDOW_BYTES", 500)
    for seed in range(25):
        rng = random.Random(seed)
        count, window = rng.randint(1, MAX_CHANNELS), rng.choice([400, 3000, 100_000])
        near, far = ends = End(rng, count, window), End(rng, count, window)
        for _ in range(200_000):
            if all(it.at_eof and not it.unacknowledged for end in ends for it in end.channels):
                break
            end, peer = rng.sample(ends, 2)
            end.use()
            end.send(faults)
            end.carry_to(peer)
            # Without faults, nothing may depend on a heartbeat. With them, only one end has heartbeats.
            if faults and rng.random() < 0.03:
                near.probe()
            if rng.random() < faults / 20:
                near.reconnect()
                far.reconnect()
                far.probe()
        else:
            pytest.fail(f"The seed {seed} stalled.")
        assert (near.got, far.got) == (far.texts, near.texts), seed


def test_a_stalled_channel_holds_one_window_and_delays_no_other():
    near, far = [ByteChannel(), ByteChannel()], [ByteChannel(), ByteChannel()]
    got = b""
    for channel in near:
        channel.write(NOISE)
    while exchange(near, far) or far[1].readable:
        got += far[1].read()
    assert (got == NOISE, far[0].readable, near[0].room) == (True, WINDOW_BYTES, 0)


def test_one_loss_costs_at_most_one_window_and_a_slow_path_costs_nothing():
    near, far = [ByteChannel()], [ByteChannel()]
    near[0].write(NOISE[:100])
    exchange(near, far)
    near[0].write(NOISE[100:WINDOW_BYTES])
    in_flight = list(collect(near))
    for _ in range(3):  # heartbeats that cross the data
        far[0].announce(probe=True)
        deliver(near, next_payload(far))
        in_flight += collect(near)
    assert sum(map(len, in_flight)) < WINDOW_BYTES + 1000
    for payload in in_flight[:1] + in_flight[2:]:
        deliver(far, payload)
        deliver(near, next_payload(far))
    assert exchange(near, far) == WINDOW_BYTES - 100 - PACKET_BYTES
    assert far[0].read(WINDOW_BYTES) == NOISE[:WINDOW_BYTES]


def test_small_writes_are_joined_while_the_peer_is_silent():
    near, far, payloads = [ByteChannel()], [ByteChannel()], []
    for _ in range(5000):
        near[0].write(b"x")
        payloads += collect(near)
    assert len(payloads) == MAX_UNACKNOWLEDGED_PACKETS
    for payload in payloads:
        deliver(far, payload)
    exchange(near, far)
    assert far[0].read() == b"x" * 5000


def test_a_half_close_ends_one_direction():
    near, far = [ByteChannel()], [ByteChannel()]
    near[0].write(b"question")
    near[0].write_eof()
    exchange(near, far)
    assert (far[0].at_eof, far[0].read(), far[0].at_eof) == (False, b"question", True)
    far[0].write(b"answer")
    exchange(near, far)
    assert (near[0].read(), near[0].at_eof, near[0].room) == (b"answer", False, 0)
    with pytest.raises(ValueError, match="closed for writing"):
        near[0].write(b"more")


def test_discarded_output_is_not_mistaken_for_a_half_close():
    channel = ByteChannel()
    channel.write(b"input")
    channel.write_eof()
    channel.discard_output()
    channel.announce(probe=True)
    assert (list(collect([channel])), channel.unacknowledged) == ([], 0)


def test_a_peek_copies_what_is_unacknowledged():
    channel = ByteChannel()
    for start in range(0, 300_000, 10_000):
        channel.write(NOISE[start : start + 10_000])
    list(collect([channel]))
    for start, size in [(0, 5), (9_999, 200_000), (299_000, 5000), (300_000, 1)]:
        assert channel.peek(start, size) == NOISE[:300_000][start : start + size]


def test_the_largest_payload_fits_a_frame():
    sender = [ByteChannel() for _ in range(MAX_CHANNELS)]
    for number, channel in enumerate(sender):
        deliver(sender, packet(number, limit=WINDOW_BYTES))
        channel.write(NOISE)
        channel.announce()
    payload = next_payload(sender)
    assert len(payload) == PACKET_BYTES + MAX_CHANNELS * HEADER.size
    assert list(frames.FrameReader().feed(frames.encode_packets(1, payload))) == [
        (1, payload, frames.PACKETS)
    ]


def test_packets_are_refused_where_no_channel_can_be_open():
    with pytest.raises(frames.FrameError):
        frames.MessageDecoder().feed(frames.encode_packets(1, packet()))


@pytest.mark.parametrize(
    ("payloads", "words"),
    [
        ([packet()[:-1]], "truncated"),
        ([packet(data=b"abc")[:-1]], "malformed"),
        ([packet(number=1)], "malformed"),
        ([packet(flags=4)], "malformed"),
        ([packet() * 2], "malformed"),
        ([packet(received=1)], "never sent"),
        ([packet(round=1)], "nobody asked"),
        ([packet(offset=INITIAL_WINDOW_BYTES, data=b"x")], "window"),
        ([packet(offset=2**64 - 1)], "window"),
        ([packet(flags=EOF), packet(data=b"x")], "after its half-close"),
        ([packet(data=b"abc"), packet(flags=EOF, offset=1)], "moved its half-close"),
    ],
)
def test_an_impossible_packet_is_refused(payloads, words):
    ends = [ByteChannel()]
    for payload in payloads[:-1]:
        deliver(ends, payload)
    with pytest.raises(ChannelError, match=words):
        deliver(ends, payloads[-1])


def test_a_hostile_peer_causes_only_channel_errors():
    for seed in range(150):
        rng, ends = random.Random(seed), [ByteChannel(), ByteChannel()]
        ends[0].write(NOISE[:300])
        for _ in range(60):
            rounds = [rng.choice([0, 0, 0, 1, 2, 2**32 - 1]) for _ in range(2)]
            offset, received, limit = (rng.choice([0, 0, rng.randrange(400), 2**64 - 1]) for _ in range(3))
            fields = (
                rng.randrange(2),
                rng.choice([0, 0, 1, 2]),
                rounds[0],
                offset,
                rounds[1],
                received,
                limit,
            )
            payload = bytearray(packet(*fields, NOISE[: rng.randrange(200)]))
            if rng.random() < 0.2:
                payload[rng.randrange(len(payload))] = rng.randrange(256)
            with suppress(ChannelError):
                deliver(ends, payload)
            for reply in collect(ends):
                for it in parse_packets(reply, 2):
                    assert it.data == NOISE[:300][it.offset :][: len(it.data)], seed
            rng.choice(ends).read(rng.randrange(50))


@pytest.mark.parametrize("repeated", [0, 50_000])
def test_tiny_packets_cost_no_more_memory_than_their_new_bytes(repeated):
    ends = [ByteChannel()]
    deliver(ends, packet(data=bytes(repeated)))
    tracemalloc.start()
    try:
        for offset in range(0, 4000, 2):
            deliver(ends, packet(offset=offset, data=bytes(repeated + 2)))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (ends[0].readable, used < 20_000) == (repeated + 4000, True)
