"""The guest's table of executions, through a real guest but without a worker."""

import itertools
import socket
from base64 import b64decode
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.attacher import MAX_HANDSHAKES, Attacher
from hermes_tasks.environments.connector import GuestConnector
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.executions import GuestRequest
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.replies import ActivityReply, ExecutionList, InfoReply, JobResult
from hermes_tasks.execution.takeover import CallHistory
from hermes_tasks.model.result import CallFailedError
from support.machine import ENVIRONMENT_ID
from support.waiting import TIMEOUT, eventually

SPEC = Spec(ENVIRONMENT_ID, "session", "default", print, "secret", {}, linger_seconds=60)
LAST_KINDS = ("done", "failed", "stopped", "unknown", "abandoned")


class Guest:
    """A guest to which the test connects as one worker after another."""

    def __init__(self, backend, spec=SPEC):
        self._backend, self._tokens = backend, itertools.count(1)
        self._greet(backend.create(spec))

    def reconnect(self):
        self._greet(self._backend.attach(SPEC.id))

    def ask(self, name, reply, **arguments):
        return self.connection.request(name, arguments, reply, CancelScope())

    def talk(self, opening, until=LAST_KINDS):
        """Open a channel, and return its messages up to one of a kind in `until`. Nothing is cancelled."""
        messages, deadline = [], CancelScope()
        deadline.cancel_after(TIMEOUT, "time_limit")
        with self.connection.channel() as channel, closing(channel.messages(deadline)) as incoming:
            channel.send(opening)
            while not messages or messages[-1]["kind"] not in until:
                messages.append(next(incoming))
        return messages

    def start(self, command, *, reattach_seconds=60, deadline=None, until=LAST_KINDS):
        arguments = {"command": command, "pty": False, "workdir": None, "live_bytes": 100, "keep_bytes": 100}
        execution = {"id": "call:command:1", "reattach_seconds": reattach_seconds, "deadline": deadline}
        return self.talk(
            {"op": "command", "session_ref": "", "arguments": arguments, "execution": execution}, until
        )

    def attach(self, until=LAST_KINDS, **offsets):
        return self.talk({"op": "attach", "id": "call:command:1", "offsets": offsets}, until)

    def executions(self):
        found = self.ask("executions", ExecutionList, call_id="call")
        return found.ids, found.was_dropped

    def _greet(self, stream):
        self.connection = GuestConnection(stream)
        assert self.connection.handshake("secret", next(self._tokens), TIMEOUT) is None


@pytest.fixture
def backend(tmp_path, no_process_is_left):
    backend = LocalBackend(BackendContext("hermes", "owner", StateFolder.open(tmp_path)), Terminal())
    yield backend
    backend.destroy(SPEC.id)


@pytest.fixture
def guest(backend):
    return Guest(backend)


def output_of(messages):
    return b"".join(b64decode(it["data"]) for it in messages if it["kind"] == "output")


def test_attaching_never_starts_anything(guest):
    assert [it["kind"] for it in guest.attach()] == ["unknown"]
    assert guest.executions() == ([], False)


def test_a_result_is_kept_until_it_is_forgotten_and_its_command_never_runs_again(guest):
    command = "echo ran >> log; printf 0123456789; exit 3"
    assert guest.start(command)[-1]["exit_code"] == 3
    assert "started before" in guest.start(command)[-1]["message"]
    guest.reconnect()
    assert guest.connection.calls_at_start == ["call"]
    activity = guest.ask("activity", ActivityReply)
    assert activity.idle_seconds == 0 < activity.longest_call_seconds
    for offset in (0, 4, 10):
        messages = guest.attach(stdout=offset)
        assert messages[0]["has_ended"]
        assert (output_of(messages), messages[-1]["exit_code"]) == (b"0123456789"[offset:], 3)

    guest.connection.forget("call")
    assert guest.executions() == ([], True)
    assert guest.attach()[-1]["kind"] == "abandoned"
    with open(f"{guest.ask('info', InfoReply).cwd}/log") as log:
        assert log.read() == "ran\n"


def test_the_guest_enforces_a_deadline_unless_it_is_paused(guest, sleeper):
    deadline = {"seconds": 0.05, "reason": "time_limit", "is_paused": True}
    guest.start(f"sleep 0.2; echo started; {sleeper}", deadline=deadline, until=["output"])
    guest.reconnect()
    with guest.connection.channel() as channel:
        channel.send({"op": "attach", "id": "call:command:1", "offsets": {}})
        channel.send({"op": "deadline", "deadline": {**deadline, "is_paused": False}})
        assert guest.executions() == (["call:command:1"], False)
    guest.reconnect()
    last = guest.attach()[-1]
    assert (last["stopped"], last["stop_reason"], sleeper.count()) == (True, "time_limit", 0)


def test_a_worker_that_attaches_for_another_call_does_not_keep_an_execution_alive(guest, sleeper):
    guest.start(f"echo started; {sleeper}", reattach_seconds=0.2, until=["output"])
    eventually(sleeper.count)
    guest.reconnect()
    eventually(lambda: not sleeper.count(), "the command to be killed")
    assert guest.executions() == ([], True)


def test_a_guest_that_does_not_linger_still_waits_for_its_executions(backend, sleeper):
    guest = Guest(backend, Spec(SPEC.id, "session", "default", print, "secret", {}, linger_seconds=0))
    guest.start(f"echo started; {sleeper}", until=["output"])
    guest.connection.close()
    assert guest.connection.ended.wait(TIMEOUT)
    guest.reconnect()
    assert output_of(guest.attach(until=["output"])) == b"started\n"


def test_a_malformed_attach_fails_alone(guest):
    assert guest.talk({"op": "attach"})[-1]["kind"] == "failed"
    assert guest.executions() == ([], False)


@contextmanager
def silent_connection():
    """Yield a connection on which pings have had no answer."""
    near, far = socket.socketpair()
    with far, closing(GuestConnection(near)) as connection, connection.channel():
        connection.ping()
        connection.ping()
        yield connection


def reconnecting(guest, connection, *next_connections):
    """Return an environment that goes through these connections, and then reaches the guest."""

    def reconnect():
        if not waiting:
            guest.reconnect()
        environment.replace_connection(waiting.pop(0) if waiting else guest.connection)

    environment, waiting = (
        Environment(None, LocalBackend(None, Terminal()), connection),
        list(next_connections),
    )
    environment.request_reconnect = reconnect
    return environment


def test_a_cancel_gets_through_a_second_fault_of_the_transport(guest, sleeper, timings):
    timings(guest_stop_timeout=0.5, reconnect_interval=0.01)
    guest.start(f"echo started; {sleeper}", until=["output"])
    guest.connection.close()
    scope = CancelScope()
    scope.cancel_after(0.3, "time_limit")
    request = GuestRequest("command", {}, JobResult, scope, 0.1, execution_id="call:command:1")
    with silent_connection() as silent:
        assert request.send(reconnecting(guest, guest.connection, silent)).stopped
    assert not sleeper.count()


def test_a_takeover_whose_stream_stalls_does_not_say_that_nothing_was_run(guest, sleeper, timings):
    timings(guest_stop_timeout=0.2, reconnect_interval=0.01)
    guest.start(f"echo started; {sleeper}", until=["output"])
    claimed = SimpleNamespace(id="call", environment=SPEC.id, takeover=SimpleNamespace(reattach_seconds=0.1))
    with silent_connection() as silent:
        environments = SimpleNamespace(resume=lambda *_: nullcontext(reconnecting(guest, silent)))
        with pytest.raises(CallFailedError, match="outcome is unknown"):
            CallHistory().load(None, environments, claimed, CancelScope(), ExitStack())


@pytest.mark.parametrize("cuts", [MAX_HANDSHAKES - 1, MAX_HANDSHAKES])
def test_a_guest_is_blamed_only_if_one_handshake_after_another_fails(backend, guest, cuts):
    attempts = itertools.count()

    def attach(environment):
        stream = backend.attach(environment)
        if next(attempts) < cuts:
            stream.shutdown(socket.SHUT_RDWR)
        return stream

    attacher = Attacher(None, None, None, GuestConnector(None, None), None)
    record = SimpleNamespace(id=SPEC.id, profile=SPEC.profile, secret=SPEC.secret)
    connection = attacher._connect(record, SimpleNamespace(attach=attach), fencing_token=9)
    assert (connection is not None) == (cuts < MAX_HANDSHAKES)
