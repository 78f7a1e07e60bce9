"""A relay on a real Redis, between a scripted guest that misbehaves and a scripted client."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments import inbox
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.execution import relay
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.protocol import frames
from hermes_tasks.protocol.channels import HEADER, INITIAL_WINDOW_BYTES
from hermes_tasks.store.mailbox import Kind, LinkTable
from support.waiting import TIMEOUT, eventually


def packet(number=0, offset=0, limit=0, data=b""):
    return HEADER.pack(number, 0, 0, offset, 0, 0, limit, len(data)) + data


class Scene:
    """Runs one relayed request. This object is its client, which answers nothing by itself."""

    def __init__(self, links, thread, connection, guest):
        self.envelopes, self.guest, self.link = [], guest, links.create(self)
        self.link.start()
        arguments = {"mailbox": self.link.address.encode()}
        call = SimpleNamespace(parse_arguments=lambda: arguments, dependencies=SimpleNamespace(links=links))

        def request(name, arguments, reply, until, listener):
            return connection.request(name, arguments, reply, until, listener=listener)

        context = SimpleNamespace(cancel_scope=CancelScope(), request=request)
        self.outcome = thread.submit(relay.relay, call, context, "download", {}, Message)
        ((self.channel, _),) = frames.MessageDecoder().feed(guest.recv(4096))

    def on_envelope(self, envelope):
        self.envelopes.append(envelope)

    def on_heartbeat_due(self):
        return None

    def send(self, payload):
        self.guest.sendall(frames.encode_packets(self.channel, payload))

    def finish(self, kind):
        self.guest.sendall(b"".join(frames.encode(self.channel, {"kind": kind, "notices": []})))
        return self.outcome.result(TIMEOUT)


@pytest.fixture
def start(broker):
    ours, theirs = socket.socketpair()
    theirs.settimeout(TIMEOUT)
    with closing(LinkTable(broker.store.address)) as links, ThreadPoolExecutor(1) as thread, theirs:
        yield lambda: Scene(links, thread, GuestConnection(ours), theirs)


@pytest.mark.parametrize("size", [0, 100_000])
def test_a_flood_does_not_reach_redis_unless_the_client_reads_it(start, size):
    scene = start()
    for _ in range(200 if size else 3000):
        scene.send(packet(data=bytes(size)))
    scene.finish("done")
    scene.link.send(scene.link.address, Kind.PEEK, 0)  # it arrives after all that the relay has published
    eventually(lambda: scene.envelopes and scene.envelopes[-1].kind == Kind.PEEK)
    published = sum(len(it.payload) + relay.MESSAGE_OVERHEAD_BYTES for it in scene.envelopes if it.payload)
    assert 0 < published - 2 * INITIAL_WINDOW_BYTES < size + 1000


def test_a_flood_does_not_pile_up_in_the_worker():
    unread, payload = inbox.Inbox(), bytes(100_000)
    for _ in range(1000):
        unread.add_packets(payload)
    assert 0 < unread.ready.qsize() * len(payload) <= inbox.MAX_UNREAD_PACKET_BYTES + len(payload)


@pytest.mark.parametrize(
    "garbage",
    [b"short", packet(number=1), packet(offset=INITIAL_WINDOW_BYTES, data=b"x")],
    ids=["truncated", "channel", "window"],
)
def test_an_impossible_packet_loses_the_environment_and_never_reaches_the_client(start, garbage):
    scene = start()
    scene.send(packet())
    first = eventually(lambda: scene.envelopes[:1])[0]
    scene.link.send(first.sender, Kind.PACKETS, first.number, packet(limit=INITIAL_WINDOW_BYTES))
    assert scene.guest.recv(4096)
    scene.send(garbage)
    with pytest.raises(CallFailedError, match="sent garbage"):
        scene.outcome.result(TIMEOUT)
    assert [it.payload for it in scene.envelopes if it.payload] == [packet()]


@pytest.mark.parametrize("arguments", [{}, {"mailbox": 1}, {"mailbox": "00"}, {"mailbox": "*"}])
def test_a_call_with_no_client_to_reach_never_starts(arguments):
    call = SimpleNamespace(parse_arguments=lambda: arguments)
    with pytest.raises(CallFailedError, match="cut off"):
        relay.relay(call, SimpleNamespace(cancel_scope=CancelScope()), "upload", {}, Message)


def test_a_client_that_falls_silent_has_its_request_cancelled(start, timings):
    timings(channel_heartbeat_interval=0.01)
    scene = start()
    scene.send(packet())
    assert b'"cancel"' in scene.guest.recv(4096)
    with pytest.raises(CallFailedError, match="cut off"):
        scene.finish("stopped")
