"""What a guest hands to its new code that no session can see."""

import socket

import pytest

from hermes_tasks.backends import guest_sources
from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.model.result import Message
from support.machine import ENVIRONMENT_ID
from support.waiting import TIMEOUT

SPEC = Spec(ENVIRONMENT_ID, "session", "default", print, "secret", {}, linger_seconds=60)


class Reply(Message, extra="allow"):
    pass


@pytest.fixture
def backend(tmp_path, no_process_is_left):
    backend = LocalBackend(BackendContext("hermes", "owner", StateFolder.open(tmp_path)), Terminal())
    yield backend
    backend.destroy(SPEC.id)


def ask(connection, name, **arguments):
    return connection.request(name, arguments, Reply, CancelScope())


def test_it_keeps_its_fencing_token_secrets_dropped_calls_and_listeners(backend):
    code = {"digest": "new", "sources": guest_sources.get_sources(), "bytecode": guest_sources.get_bytecode()}
    old = GuestConnection(backend.create(SPEC))
    old.handshake("secret", 5, TIMEOUT)
    ask(old, "secrets", hunter2="PASSWORD")
    port = ask(old, "listen", service="greet").port
    execution = {"id": "call:workspace:1", "reattach_seconds": 60, "deadline": None}
    opening = {"op": "workspace", "session_ref": "", "arguments": {}, "execution": execution}
    old.exchange(opening, Reply, CancelScope(), None, None)
    assert not ask(old, "replace", **code).is_replaced  # the call's result may not be stored yet
    old.forget("call")
    assert ask(old, "replace", **code).is_replaced
    old.close()

    assert GuestConnection(backend.attach(SPEC.id)).handshake("secret", 4, TIMEOUT) == "fencing_token"
    new = GuestConnection(backend.attach(SPEC.id))
    assert new.handshake("secret", 6, TIMEOUT) is None
    assert (new.code_digest, new.secrets) == ("new", {"hunter2": "PASSWORD"})
    assert ask(new, "executions", call_id="call").was_dropped
    new.services.register("greet", lambda stream: stream.sendall(b"hello"))
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as stream:
        assert stream.recv(5, socket.MSG_WAITALL) == b"hello"
