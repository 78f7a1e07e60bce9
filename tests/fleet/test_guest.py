"""The guest and the connection to it, without a worker."""

import socket

import pytest

from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.replies import InfoReply, JobResult
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import frames
from support.machine import ENVIRONMENT_ID, descendants, oldest_python
from support.waiting import TIMEOUT, eventually

SPEC = Spec(ENVIRONMENT_ID, "session", "default", print, "secret", {}, linger_seconds=60)
OUTPUT = {"live_bytes": 0, "keep_bytes": 1000}


@pytest.fixture
def backend(tmp_path, no_process_is_left):
    backend = LocalBackend(BackendContext("hermes", "owner", StateFolder.open(tmp_path)), Terminal())
    yield backend
    backend.destroy(SPEC.id)


def ask(connection, operation, reply, **arguments):
    return connection.request(operation, arguments, reply, CancelScope())


def test_attaching_needs_the_secret_and_a_fencing_token_that_is_not_older(backend):
    owner = GuestConnection(backend.create(SPEC))
    assert owner.handshake("secret", 5, TIMEOUT) is None
    assert GuestConnection(backend.attach(SPEC.id)).handshake("guess", 9, TIMEOUT) == "secret"
    assert GuestConnection(backend.attach(SPEC.id)).handshake("secret", 4, TIMEOUT) == "fencing_token"
    assert ask(owner, "info", InfoReply).cwd.endswith("session")
    assert GuestConnection(backend.attach(SPEC.id)).handshake("secret", 6, TIMEOUT) is None
    assert owner.ended.wait(TIMEOUT)


def test_attaching_needs_the_same_protocol(backend, monkeypatch):
    connection = GuestConnection(backend.create(SPEC))
    monkeypatch.setattr(frames, "PROTOCOL", frames.PROTOCOL + 1)
    assert connection.handshake("secret", 1, TIMEOUT) == "protocol"


def test_a_worker_that_falls_silent_has_its_command_killed(backend, sleeper, timings):
    timings(guest_silence_timeout=0.5)
    connection = GuestConnection(backend.create(SPEC))
    connection.handshake("secret", 1, TIMEOUT)
    with pytest.raises(CallFailedError, match="environment ended"):
        ask(connection, "command", JobResult, command=str(sleeper), pty=False, workdir=None, **OUTPUT)
    eventually(lambda: not sleeper.count())


def test_an_idle_guest_stops_its_interpreter_and_starts_another_when_needed(backend, monkeypatch):
    monkeypatch.setattr("hermes_tasks.backends.bundle.WARM_INTERPRETER_TTL", 0.1)
    connection = GuestConnection(backend.create(SPEC))
    connection.handshake("secret", 1, TIMEOUT)
    at_rest = descendants()
    for _ in range(2):
        assert ask(connection, "program", JobResult, code="exit(7)", call_id="call", **OUTPUT).exit_code == 7
        eventually(lambda: descendants() <= at_rest, "the interpreter to end")


@pytest.mark.parametrize(
    "answer",
    [b"\xff" * 20, frames.HEADER.pack(2, 2, 0) + b"[]", b"".join(frames.encode(2, {"kind": "done"}))],
    ids=["header", "payload", "fields"],
)
def test_garbage_from_a_guest_loses_the_call(answer):
    ours, theirs = socket.socketpair()
    connection = GuestConnection(ours)
    connection.send = lambda _, message: message["op"] == "info" and theirs.sendall(answer)
    with theirs, pytest.raises(CallFailedError, match="sent garbage"):
        ask(connection, "info", InfoReply)


def test_the_guest_runs_on_python_3_8(backend):
    python = oldest_python() or pytest.skip("Python 3.8 is missing.")
    backend.terminal = Terminal(python=str(python))
    connection = GuestConnection(backend.create(SPEC))
    connection.handshake("secret", 1, TIMEOUT)
    assert ask(connection, "info", InfoReply).python.startswith("3.8.")
    ended = ask(connection, "command", JobResult, command="echo 1", pty=True, workdir=None, **OUTPUT)
    assert ended.stdout.head.read() == b"1\n"
    program = "import sys; print(sys.version_info[:2])"
    assert ask(connection, "program", JobResult, code=program, **OUTPUT).stdout.head.read() == b"(3, 8)\n"
