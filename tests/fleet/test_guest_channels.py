"""Byte channels between a real guest and the worker's own code, with no Redis."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments import guest_services
from hermes_tasks.environments.channel_endpoint import ChannelEndpoint
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.replies import InfoReply
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.protocol import frames
from support.machine import ENVIRONMENT_ID
from support.waiting import TIMEOUT, eventually

SPEC = Spec(ENVIRONMENT_ID, "session", "default", print, "secret", {}, linger_seconds=60)
DATA = random.Random(3).randbytes(9_000_000)


class Listening(Message):
    port: int


@pytest.fixture
def guest(tmp_path, no_process_is_left):
    state = StateFolder.open(tmp_path / "state")
    backend = LocalBackend(BackendContext("hermes", "owner", state), Terminal(confine=False))
    connection = GuestConnection(backend.create(SPEC))
    connection.handshake("secret", 1, TIMEOUT)
    yield connection
    backend.destroy(SPEC.id)


def ask(guest, name, reply=Message, scope=None, listener=None, **arguments):
    return guest.request(name, arguments, reply, scope or CancelScope(), listener=listener)


def execute(guest, command, step, scope=None):
    options = {"workdir": None, "user": None, "timeout": None, "env": {}, "max_output": 2**40}
    endpoint = ChannelEndpoint(step, channels=2)
    ask(
        guest,
        "exec",
        Message,
        scope,
        endpoint,
        command=command,
        is_argv=False,
        may_switch_user=False,
        **options,
    )


def connect(guest, service):
    port = ask(guest, "listen", Listening, service=service).port
    return lambda: socket.create_connection(("127.0.0.1", port), TIMEOUT)


def read_all(stream):
    with suppress(ConnectionResetError), stream.makefile("rb") as file:
        return file.read()
    return b""


def test_the_worker_can_be_an_end_and_a_stalled_reader_delays_nothing_else(guest):
    stalled, scope, output = [], CancelScope(), bytearray()

    def never_read(channels):
        stalled[:] = channels
        return False

    def echo(channels):
        if not channels[0].written:
            channels[0].write(DATA)
            channels[0].write_eof()
        output.extend(data := channels[0].read())
        return bool(data)

    with ThreadPoolExecutor(1) as thread:
        endless = thread.submit(execute, guest, "yes", never_read, scope)
        try:
            eventually(lambda: stalled and stalled[0].readable == stalled[0].window, "a full window")
            execute(guest, "cat", echo)
            assert (output == DATA, stalled[0].readable) == (True, stalled[0].window)
        finally:
            scope.cancel("requested")
        with pytest.raises(CallFailedError, match="cancelled"):
            endless.result(TIMEOUT)
    assert guest.fault is None


def test_a_reply_never_stands_for_output_that_was_not_delivered(guest, tmp_path):
    """The command has ended, but its last bytes wait for the reader when the cancel comes."""
    ends, scope = [], CancelScope()
    size = ChannelEndpoint(print)._channels[0].window + 1000
    with ThreadPoolExecutor(1) as thread:
        command = f"head -c {size} /dev/zero; echo $$ > {tmp_path}/pid"
        held = thread.submit(execute, guest, command, lambda it: ends.append(it[0]), scope)
        pid = eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        eventually(lambda: not psutil.pid_exists(int(pid)) and ends[-1].readable == ends[-1].window)
        ask(guest, "info", InfoReply)
        assert not held.done()
        scope.cancel("requested")
        with pytest.raises(CallFailedError, match="cancelled"):
            held.result(TIMEOUT)


def test_a_guest_opens_channels_to_a_service(guest):
    def reverse(stream):
        request = b"".join(iter(lambda: stream.recv(100_000), b""))
        stream.sendall(request[::-1])

    def talk(data):
        with dial() as stream:
            stream.sendall(data)
            stream.shutdown(socket.SHUT_WR)
            return read_all(stream) == data[::-1]

    guest.services.register("reverse", reverse)
    dial = connect(guest, "reverse")
    with dial(), ThreadPoolExecutor(3) as threads:  # the first connection stays silent
        assert all(threads.map(talk, [b"", b"abc", DATA]))


def test_services_are_known_bounded_and_end_with_the_stream(guest, monkeypatch):
    monkeypatch.setattr(guest_services, "MAX_SERVICE_CHANNELS", 3)
    ended = threading.Semaphore(0)

    def greet(stream):
        try:
            stream.sendall(b"hello")
            stream.recv(1)
        finally:
            ended.release()

    guest.services.register("greet", greet)
    with connect(guest, "unknown")() as stream:
        assert read_all(stream) == b""
    dial = connect(guest, "greet")
    with ExitStack() as stack:
        streams = [stack.enter_context(dial()) for _ in range(4)]
        assert [it.recv(5) for it in streams] == [b"hello"] * 3 + [b""]
        streams[0].close()
        assert ended.acquire(timeout=TIMEOUT)
        eventually(lambda: stack.enter_context(dial()).recv(5), "the place to be free")
        guest.close()
        assert [ended.acquire(timeout=TIMEOUT) for _ in range(3)] == [True] * 3
        assert read_all(streams[1]) == b""


@pytest.mark.parametrize(
    "garbage",
    [
        frames.encode_packets(frames.CONTROL_CHANNEL, b""),
        frames.encode_packets(frames.FIRST_GUEST_CHANNEL, b"not a packet"),
        b"".join(frames.encode(frames.FIRST_GUEST_CHANNEL, {"service": "wait"})),
        b"".join(frames.encode(frames.FIRST_GUEST_CHANNEL + 1, {"service": "x" * 100_000})),
    ],
    ids=["control", "packet", "twice", "long"],
)
def test_garbage_on_a_guests_own_channel_ends_its_stream(garbage):
    ours, theirs = socket.socketpair()
    connection = GuestConnection(ours)
    connection.services.register("wait", lambda stream: stream.recv(1))
    with theirs:
        theirs.sendall(b"".join(frames.encode(frames.FIRST_GUEST_CHANNEL, {"service": "wait"})) + garbage)
        assert connection.ended.wait(TIMEOUT)
    assert connection.fault == "sent garbage"
