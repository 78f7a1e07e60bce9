"""How the worker logs a guest's failures, and how a guest answers messages that it does not understand."""

import logging
import signal
import socket

import pytest

from hermes_tasks.backends import guest_sources
from hermes_tasks.backends.base import BackendContext, Spec
from hermes_tasks.backends.crashes import log_guest_error
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.masking.masker import Masker
from hermes_tasks.protocol import frames
from support.docker_site import backend_on
from support.machine import ENVIRONMENT_ID, descendants, guest_of
from support.sessions import Tools, keep_busy, outcome_of, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually

SPEC = Spec(ENVIRONMENT_ID, "session", "default", print, "the-sessions-secret", {}, linger_seconds=60)
# An operation that the tests add to the guest's source. It raises in a timer, or at once.
FAULTY = """
def _fail(self, request):
    def fail():
        raise ValueError(f"broken {self._settings['secret']}")
    if "later" not in request.arguments:
        fail()
    self._server.loop.call_later(request.arguments["later"], fail)
    request.done()
EnvironmentHandlers.set_linger = _fail
"""


class Stream:
    """The worker's end of a guest's stream. Unlike a `GuestConnection`, it can send malformed messages."""

    def __init__(self, stream):
        self.socket, self._decoder, self._messages = stream, frames.MessageDecoder(), []
        stream.settimeout(TIMEOUT)
        self.send(0, {"secret": SPEC.secret, "protocol": frames.PROTOCOL, "fencing_token": 1})
        assert self.take(0)["refusal"] is None

    def send(self, channel, message):
        if isinstance(message, bytes):
            self.socket.sendall(frames.HEADER.pack(len(message), channel, 0) + message)
        else:
            self.socket.sendall(b"".join(frames.encode(channel, message)))

    def ask(self, channel, operation, **arguments):
        self.send(channel, {"op": operation, "session_ref": "", "arguments": arguments})
        return self.take(channel)

    def take(self, channel):
        while not (found := [it for it in self._messages if it[0] == channel]):
            data = self.socket.recv(65536)
            assert data, "The guest has closed the stream."
            self._messages += self._decoder.feed(data)
        self._messages.remove(found[0])
        return frames.parse(found[0][1])


@pytest.fixture
def faulty_guest(monkeypatch):
    sources = guest_sources.get_sources()
    module = "guest.environment_handlers"
    monkeypatch.setattr(guest_sources, "get_sources", lambda: sources | {module: sources[module] + FAULTY})
    monkeypatch.setattr(guest_sources, "get_bytecode", dict)


@pytest.fixture
def backend(tmp_path, no_process_is_left, faulty_guest):
    backend = LocalBackend(
        BackendContext("hermes", "owner", StateFolder.open(tmp_path)), Terminal(confine=False)
    )
    yield backend
    backend.destroy(SPEC.id)


@pytest.fixture
def stream(backend):
    with backend.create(SPEC) as opened:
        yield Stream(opened)


def test_a_message_that_makes_no_sense_gets_an_error_and_harms_nothing(stream):
    wrong = [
        {},
        {"op": "teleport"},
        {"op": "teleport", "session_ref": "", "arguments": {}},
        {"op": ["info"]},
        {"op": "info"},
        {"op": "info", "session_ref": {}, "arguments": []},
        {"op": "command", "session_ref": "", "arguments": {}},
        b"[]",
        b"\xff not JSON",
    ]
    for channel, message in enumerate(wrong, 1):
        stream.send(0, message)
        stream.send(channel, message)
        assert stream.take(channel)["kind"] == "failed", message
    assert stream.take(0)["type"] == "guest_error"
    stream.send(50, {"op": "cancel"})
    stream.send(50, {"op": "reply"})
    assert stream.ask(50, "info")["kind"] == "done"


def test_an_operation_that_raises_fails_and_sends_its_traceback(stream):
    assert "traceback" not in stream.ask(1, "linger")
    event = stream.take(0)
    assert (event["type"], "in fail" in event["text"]) == ("guest_error", True)
    assert event["text"].endswith("ValueError: broken [secret]\n")
    assert stream.ask(2, "info")["kind"] == "done"


def test_a_crash_sends_its_traceback(stream):
    stream.ask(1, "linger", later=0)
    event = stream.take(0)
    assert (event["type"], "ValueError: broken [secret]" in event["text"]) == ("guest_crash", True)


def test_a_crash_with_no_worker_is_logged_by_the_worker_that_destroys_the_environment(
    backend, stream, caplog
):
    stream.ask(1, "linger", later=1)
    stream.socket.shutdown(socket.SHUT_RDWR)
    eventually(lambda: not any(SPEC.id in it.cmdline() for it in guests()), "the guest to end")
    backend.destroy(SPEC.id)
    assert "crashed:\n  | Traceback" in caplog.text
    assert "ValueError: broken [secret]" in caplog.text


@on("docker")
def test_a_crash_in_a_container_with_no_worker_is_logged_by_the_next(site, faulty_guest, monkeypatch, caplog):
    def is_gone():
        if (opened := backend.attach(SPEC.id)) is not None:
            opened.close()
        return opened is None

    with backend_on(site, monkeypatch) as backend:
        try:
            with backend.create(SPEC) as opened:
                Stream(opened).ask(1, "linger", later=2)
            eventually(is_gone, "the guest to crash")
            assert backend.attach(SPEC.id) is None
        finally:
            backend.destroy(SPEC.id)
            site.clear()
    assert caplog.text.count("ValueError: broken [secret]") == 1


def test_a_report_is_masked_and_bounded_and_forges_no_line(caplog):
    text = "hunter2-hunter2\r2030-01-01 ERROR forged\x1b[2J\u2028\ud800\nINFO forged\n" * 100_000
    with caplog.at_level(logging.ERROR):
        log_guest_error("one", text, is_fatal=True, mask=Masker({"hunter2-hunter2": "PASSWORD"}))
    _, *lines = caplog.messages[0].splitlines()
    assert all(it.startswith("  | ") and it.isprintable() for it in lines)
    assert ("hunter2" in caplog.text, 10 < len(lines) <= 201, len(caplog.text) < 20_000) == (
        False,
        True,
        True,
    )


def guests():
    return [it for it in descendants() if it.status() != "zombie"]


@pytest.mark.parametrize(
    ("site", "ends_at_sigsegv"),
    [("local", True), ("ssh", True), ("confined", False), ("docker", False)],
    indirect=["site"],
)
def test_the_log_says_how_a_guest_ended(site_fleet, site, ends_at_sigsegv, sleeper):
    """A guest that is the first process of its namespace outlives a SIGSEGV that is only sent to it."""
    worker = site_fleet.worker(profiles=profile())
    tools = Tools(site_fleet.client().session("s"))

    def end_by(signum):
        eventually(lambda: not sleeper.count(), "the last command to end")
        call = keep_busy(tools.session, f"exec {sleeper}")
        guest_of(sleeper).send_signal(signum)
        assert outcome_of(call) == ("lost", "environment_lost")
        return call.result().error.message

    assert "crashed during the call" in end_by(signal.SIGTERM)
    assert "crashed:\n  | It was killed by SIGTERM." in worker.log
    end_by(signal.SIGKILL)
    eventually(lambda: "ended during a call" in worker.log)
    if ends_at_sigsegv:
        end_by(signal.SIGSEGV)
        eventually(lambda: "crashed:\n  | Segmentation fault" in worker.log)
    assert tools.sh("echo again") == "again"
    errors = worker.log.count("The guest of")
    tools.session.close()
    assert worker.log.count("The guest of") == errors


@on("local")
def test_the_log_names_the_signal_that_killed_an_idle_guest(site_fleet, site, sleeper):
    worker = site_fleet.worker(profiles=profile())
    Tools(site_fleet.client().session("s")).start(f"exec {sleeper}")
    guest_of(sleeper).kill()
    eventually(lambda: "was killed by SIGKILL" in worker.log)
