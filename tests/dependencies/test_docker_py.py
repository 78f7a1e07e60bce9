"""The private or undocumented parts of docker-py and paramiko that the backends rely on.

A failure here means that a new version of the library has changed one of them. The message names the file
to adapt. Small servers on Unix sockets stand in for the Docker daemon and the SSH agent.
"""

import gc
import json
import socket
import socketserver
import struct
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import docker
import paramiko
import pytest
from paramiko.auth_handler import AuthHandler

from support.dependencies import assumed_by
from support.waiting import TIMEOUT

API_VERSION = "1.41"


@contextmanager
def serving(path, handler):
    with socketserver.ThreadingUnixStreamServer(str(path), handler) as server:
        server.daemon_threads, server.paths = True, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class DaemonHandler(BaseHTTPRequestHandler):
    """Answers each GET with an empty body. Each POST starts an exec that greets and echoes five bytes."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("Api-Version", API_VERSION)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        headers = b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
        self.wfile.write(headers + struct.pack(">BxxxI", 1, 5) + b"early")
        data = self.rfile.read(5)
        self.wfile.write(struct.pack(">BxxxI", 1, len(data)) + data)

    def log_message(self, *_):
        pass


@pytest.fixture
def daemon(short_path):
    with serving(short_path / "docker.sock", DaemonHandler) as server:
        yield server


@pytest.fixture
def client(daemon):
    with closing(docker.DockerClient(f"unix://{daemon.server_address}", API_VERSION, TIMEOUT)) as client:
        yield client


def assert_exec_echoes(client):
    from hermes_tasks.backends.docker_exec import DockerExec

    with closing(DockerExec(client.api.exec_start("id", socket=True))) as command:
        gc.collect()  # nothing but `command` may be needed to keep the socket open
        assert command.read() == b"early"
        command.write(b"hello")
        assert command.read() == b"hello"


def test_exec_start_exposes_a_socket_that_works_in_both_directions(client):
    assumption = "exec_start(socket=True) returns a socket, or has one as `_sock`, and has the `_response`"
    with assumed_by("backends/docker_exec.py", that=assumption):
        assert_exec_echoes(client)


def test_a_fractional_time_reaches_the_daemon_unchanged(client, daemon):
    with assumed_by("backends/docker.py", that="events() passes on an `until` that is a string"):
        assert list(client.api.events(since=1, until="2.500000000", decode=True)) == []
        assert "until=2.500000000" in daemon.paths[0]


def test_the_api_client_can_send_a_plain_request(client, daemon):
    with assumed_by("backends/docker_daemon.py", that="APIClient is a requests.Session with a `base_url`"):
        from hermes_tasks.backends.docker_daemon import _ping

        assert (_ping(client).headers["Api-Version"], daemon.paths) == (API_VERSION, ["/_ping"])


def test_the_api_versions_in_the_constants_are_accepted_by_the_client():
    with assumed_by(
        "backends/docker_daemon.py", that="docker.constants has the minimum and the default API version"
    ):
        from docker.constants import DEFAULT_DOCKER_API_VERSION, MINIMUM_DOCKER_API_VERSION

        for version in (MINIMUM_DOCKER_API_VERSION, DEFAULT_DOCKER_API_VERSION):
            with closing(docker.APIClient("unix:///unused", version=version)) as api:
                assert api.api_version == version


def test_the_address_of_the_current_context_can_be_read(tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"currentContext": "far"}))
    with assumed_by(
        "backends/docker_daemon.py", that="ContextAPI.kwargs_from_context() has the context's `base_url`"
    ):
        from hermes_tasks.backends.docker_daemon import _address

        docker.ContextAPI.create_context("far", host="ssh://me@far.invalid:22")
        assert _address() == "ssh://me@far.invalid:22"


def test_sizes_are_parsed_by_the_sdks_helper():
    with assumed_by("backends/docker_options.py", that="docker.utils.parse_bytes accepts a number of bytes"):
        from docker.utils import parse_bytes

        assert (parse_bytes(0), parse_bytes(5 << 30)) == (0, 5 << 30)


def test_requests_go_through_our_replacement_for_the_unix_adapter(daemon, monkeypatch):
    def run_dial_stdio(_terminal, _known_hosts, command):
        commands.append(command)
        stream = socket.socket(socket.AF_UNIX)
        stream.connect(daemon.server_address)
        return SimpleNamespace(
            read=lambda: stream.recv(65536), write=stream.sendall, close=stream.close, errors=str
        )

    commands = []
    assumption = "the adapter at `http+docker://` is a UnixHTTPAdapter that uses `get_connection`"
    with assumed_by("backends/docker_ssh.py", that=assumption):
        from hermes_tasks.backends import docker_ssh

        monkeypatch.setattr(docker_ssh.ssh_connection, "run", run_dial_stdio)
        with closing(docker_ssh.client_over_ssh("ssh://far.invalid", API_VERSION, TIMEOUT, 1)) as client:
            assert_exec_echoes(client)
        assert commands == ["docker system dial-stdio"]


@pytest.fixture
def key():
    return paramiko.ECDSAKey.generate()


@pytest.fixture
def agent_socket(short_path, key):
    class AgentHandler(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.read(5)  # the request for the list of keys
            answer = paramiko.Message()
            answer.add_byte(bytes([12])).add_int(1).add_string(key.asbytes()).add_string("comment")
            self.wfile.write(paramiko.Message().add_string(answer.asbytes()).asbytes())

    with serving(short_path / "agent.sock", AgentHandler) as server:
        yield server.server_address


def test_an_agent_client_can_be_given_a_socket(agent_socket, key):
    with assumed_by(
        "backends/ssh_keys.py", that="paramiko.agent.AgentSSH._connect(socket) loads the agent's keys"
    ):
        from hermes_tasks.backends.ssh_keys import _SshAgent

        with closing(_SshAgent(agent_socket)) as agent:
            keys = [(it.name, it.blob, it.agent) for it in agent.get_keys()]
        assert keys == [(key.get_name(), key.asbytes(), agent)]


def test_a_keys_public_blob_is_what_paramiko_offers_to_a_server(key):
    certificate = paramiko.PublicBlob(f"{key.get_name()}-cert-v01@openssh.com", b"a certificate")
    with assumed_by(
        "backends/ssh_keys.py", that="setting `public_blob` on a key makes paramiko offer that certificate"
    ):
        from hermes_tasks.backends.ssh_keys import _with_certificate

        for original in (key, paramiko.AgentKey(None, key.asbytes())):
            offered = AuthHandler._get_key_type_and_bits(None, _with_certificate(original, certificate))
            assert offered == (certificate.key_type, b"a certificate")


def test_an_auth_strategy_needs_only_an_authenticate_method(key):
    ours, theirs = socket.socketpair()
    transports = []
    with closing(paramiko.Transport(theirs)) as server, closing(paramiko.SSHClient()) as ssh:
        server.add_server_key(key)
        server.start_server(threading.Event())
        ssh.get_host_keys().add("far.invalid", key.get_name(), key)
        with assumed_by(
            "backends/ssh_connection.py", that="SSHClient.connect only calls `auth_strategy.authenticate`"
        ):
            strategy = SimpleNamespace(authenticate=lambda transport: transports.append(transport))
            ssh.connect("far.invalid", sock=ours, auth_strategy=strategy, timeout=TIMEOUT)
            assert transports == [ssh.get_transport()]
