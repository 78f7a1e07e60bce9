"""The stream to a guest, and `attach`, when the way to an SSH host or a Docker daemon fails.

A small server stands in for the guest, so that a test decides what it sends and whether it reads.
"""

import random
import secrets
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.backends import container, docker_daemon, retrying, ssh_connection
from hermes_tasks.backends.base import BackendContext, BackendError, Spec
from hermes_tasks.backends.bundle import CONTAINER_HOME
from hermes_tasks.backends.ssh import SshBackend
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.protocol import proxy_chunks
from support.docker_site import backend_on
from support.machine import need, need_root, stdio_proxies
from support.relay import Relay
from support.ssh_site import docker_host
from support.waiting import TIMEOUT, eventually

BULK = 24 << 20
"""More than all the buffers on the way hold."""
# The first byte says what to do: echo, flood without reading, or both flood and read. Like a guest, it closes
# the previous connection when a new one begins.
SERVER = """
import contextlib, os, socket, sys, threading
def repeat(step):
    def run():
        with contextlib.suppress(OSError):
            while step():
                pass
    threading.Thread(target=run, daemon=True).start()
def serve(stream, mode):
    if mode == b"e":
        repeat(lambda: (data := stream.recv(65536)) and not stream.sendall(data))
    if mode in (b"f", b"b"):
        repeat(lambda: stream.send(bytes(65536)))
    if mode == b"b":
        repeat(lambda: stream.recv(65536))
os.makedirs(sys.argv[1])
os.chdir(sys.argv[1])
listener, previous = socket.socket(socket.AF_UNIX), None
listener.bind("socket")
listener.listen()
while True:
    stream = listener.accept()[0]
    if previous:
        previous.shutdown(socket.SHUT_RDWR)
    serve(previous := stream, stream.recv(1))
"""


def over(*routes):
    return pytest.mark.parametrize("route", routes, indirect=True)


def tls_context(folder):
    """Return a server's context, and leave its certificate in `folder` as Docker's client expects it."""
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run([need("openssl"), "req", "-x509", *key, *names, *files], check=True, capture_output=True)
    (folder / "ca.pem").symlink_to("cert.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


@pytest.fixture
def route(request, sites, monkeypatch, short_path):
    """A backend, the stand-in that it reaches, and the relay between them if the route has one."""
    for module in (docker_daemon, ssh_connection):
        monkeypatch.setattr(module, "CONNECT_TIMEOUT", 1)
    monkeypatch.setattr(retrying, "backoff_seconds", lambda _: 0)
    name, environment = request.param, secrets.token_hex(16)
    site, relay, env = sites(name.partition("-")[0]), None, {}
    with ExitStack() as stack:
        stack.callback(site.clear)
        if name == "ssh":
            relay, env = stack.enter_context(closing(Relay(site.port))), site.env
            context = BackendContext("hermes", "worker", StateFolder.open(short_path))
            backend = SshBackend(context, Terminal(**site.terminal | {"ssh_port": relay.port}))
            home = site.home / ".hermes-tasks/hermes/guests" / environment
            server = stack.enter_context(subprocess.Popen([sys.executable, "-c", SERVER, home]))
            stack.callback(server.kill)
        else:
            backend = stack.enter_context(backend_on(site, monkeypatch))
            if name == "docker-ssh":
                host = stack.enter_context(docker_host(site))
                relay = stack.enter_context(closing(Relay(host.port)))
                env = host.env | {"DOCKER_HOST": f"ssh://far:{relay.port}"}
            elif name == "docker-tls":
                tls = tls_context(short_path)
                relay = stack.enter_context(closing(Relay(site.folder / "docker.sock", tls)))
                env = {"DOCKER_HOST": f"tcp://127.0.0.1:{relay.port}", "NO_PROXY": "127.0.0.1"}
                env |= {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(short_path)}
                env |= {"REQUESTS_CA_BUNDLE": "", "CURL_CA_BUNDLE": ""}  # either would replace `ca.pem`
        for variable, value in env.items():
            monkeypatch.setenv(variable, value)
        if name != "ssh":
            spec = Spec(environment, environment, "default", print, "secret", {}, 0)
            backend.start(spec, ["python3", "-c", SERVER, CONTAINER_HOME])

        def attach(mode):
            stream = stack.enter_context(eventually(lambda: backend.attach(environment)))
            stream.settimeout(TIMEOUT)
            stream.sendall(mode)
            return stream

        yield SimpleNamespace(backend=backend, id=environment, attach=attach, relay=relay, site=site)


def receive(stream, count):
    """Return `count` bytes, or fewer if the stream ends."""
    with stream.makefile("rb", buffering=0) as file, suppress(ConnectionResetError):
        received = bytearray()
        while len(received) < count and (data := file.read(min(count - len(received), 1 << 20))):
            received += data
    return bytes(received)


def assert_echoes(stream, data=b"hello"):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stream.sendall, data)
        is_equal = receive(stream, len(data)) == data
    assert is_equal


def fill(stream):
    """Write until nothing more is taken."""
    stream.settimeout(0.3)
    with pytest.raises(TimeoutError):
        stream.sendall(bytes(BULK * 4))
    stream.settimeout(TIMEOUT)


def stream_threads():
    return {it for it in threading.enumerate() if it.name.startswith("stream-")}


def container_of(route):
    return route.site.client.containers.get(f"hermes-tasks-{route.id}")


@over("ssh", "docker", "docker-tls")
def test_neither_direction_waits_for_the_other_and_no_proxy_is_left(route):
    assert_echoes(route.attach(b"e"), random.Random(0).randbytes(BULK))
    with route.attach(b"b") as unread:
        unread.sendall(bytes(BULK))
    with route.attach(b"f") as full:
        fill(full)
        assert len(receive(full, BULK)) == BULK
    route.attach(b"e").close()
    eventually(lambda: not stdio_proxies(), "the proxies to end")


@over("ssh", "docker-tls", "docker-ssh")
def test_attach_fails_while_the_way_is_cut_or_stalled_and_works_once_it_is_back(route):
    first = route.attach(b"e")
    assert_echoes(first)
    route.relay.cut()
    assert receive(first, 1) == b""
    for action in (route.backend.attach, route.backend.destroy, lambda _: route.backend.environments()):
        with pytest.raises(BackendError):
            action(route.id)
    route.relay.mend()
    eventually(lambda: not stdio_proxies(), "the proxy to end")

    with ThreadPoolExecutor(4) as threads:  # this leaves a Docker client with several pooled connections
        assert list(threads.map(lambda _: route.backend.environments(), range(4))) == [[route.id]] * 4
    before = stream_threads()
    stalled = route.attach(b"f")
    its_threads, its_proxies = stream_threads() - before, stdio_proxies()
    route.relay.stall()
    fill(stalled)
    stalled.close()
    with pytest.raises(BackendError):
        route.backend.attach(route.id)
    route.relay.mend()
    assert_echoes(route.attach(b"e"))
    assert route.backend.environments() == [route.id]
    eventually(lambda: not its_threads & stream_threads(), "the worker to close the stalled connection")
    eventually(lambda: not its_proxies & stdio_proxies(), "the stalled proxy to end")


@over("ssh", "docker")
def test_text_from_another_program_ends_the_stream_and_is_not_passed_on(route, caplog):
    """Docker's daemon writes its own errors to a command's output."""
    need_root("another process's output")
    stream = route.attach(b"e")
    assert_echoes(stream)
    (proxy,) = stdio_proxies()
    Path(f"/proc/{proxy.pid}/fd/1").write_text("exec attach failed: context canceled\r\n")
    assert (receive(stream, 1), "Another program wrote" in caplog.text) == (b"", True)
    assert_echoes(route.attach(b"e"))


@given(st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=4), st.text(min_size=1), st.data())
def test_chunks_yield_only_what_the_proxy_wrote_wherever_text_is_inserted(pieces, text, data):
    stream = b"".join(map(proxy_chunks.encode, pieces))
    position = data.draw(st.integers(0, len(stream)))
    rest = data.draw(st.sampled_from([b"", stream[position:]]))
    buffer, taken = bytearray(stream[:position] + f"error: {text}".encode() + rest), []
    with suppress(proxy_chunks.ForeignOutputError):
        while piece := proxy_chunks.take(buffer):
            taken.append(piece)
    assert taken == pieces[: len(taken)]
    assert len(b"".join(map(proxy_chunks.encode, pieces[: len(taken) + 1]))) > position or taken == pieces


@over("docker")
def test_a_container_is_given_up_only_when_no_proxy_can_start_there(route, monkeypatch):
    backend, box = route.backend, container_of(route)
    stream = route.attach(b"e")
    stdio_proxies().pop().kill()
    assert receive(stream, 1) == b""

    box.pause()
    with pytest.raises(BackendError, match="paused"):
        backend.attach(route.id)
    with monkeypatch.context() as patch:
        patch.setattr(container, "PROXY_FAILURE_TIMEOUT", 0)
        assert backend.attach(route.id) is None
    box.unpause()
    assert_echoes(route.attach(b"e"))

    assert box.exec_run(["sh", "-c", "mv $(command -v python3) /tmp/moved"]).exit_code == 0
    assert backend.attach(route.id) is None
    box.remove(force=True)
    assert backend.attach(route.id) is None
