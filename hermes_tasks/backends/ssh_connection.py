"""Connects to an SSH host as OpenSSH would: through its jump hosts, and with host keys checked."""

import logging
import os
import socket
import subprocess
import threading
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from hermes_tasks.backends.base import BackendError, UnreachableError
from hermes_tasks.backends.remote import Duplex
from hermes_tasks.backends.retrying import with_retries
from hermes_tasks.backends.ssh_config import Hop, route
from hermes_tasks.backends.ssh_keys import KeyLogin
from hermes_tasks.config.terminal import Terminal

CONNECT_TIMEOUT = 5
LOGIN_TIMEOUT = 15
# By default sshd starts to drop connections when 10 are logging in, and other workers need their share.
_login_slots: dict[tuple[str, int], threading.Semaphore] = defaultdict(lambda: threading.Semaphore(4))
_known_hosts_lock = threading.Lock()
# Paramiko logs a traceback for each error that it also raises.
logging.getLogger("paramiko").setLevel(logging.CRITICAL)


class _TransientError(BackendError):
    """The connection failed in a way that is worth a retry."""


def run(terminal: Terminal, known_hosts: Path, command: str) -> Duplex:
    """Start a shell command on a new SSH connection."""
    try:
        running = _SshCommand(_connect(terminal, known_hosts))
    except BackendError as error:
        raise UnreachableError(*error.args) from error
    try:
        running.start(command)
    except (paramiko.SSHException, OSError, EOFError) as error:
        running.close()
        raise BackendError(f"{terminal.ssh_host} would not run a command: {_cause(error)}") from error
    return running


class _SshCommand:
    """A `Duplex` for a remote command. Closing it closes the connections to all hops."""

    _channel: paramiko.Channel

    def __init__(self, clients: list[paramiko.SSHClient]) -> None:
        self._clients = clients

    def start(self, command: str) -> None:
        self._channel = _get_transport(self._clients[-1]).open_session(timeout=LOGIN_TIMEOUT)
        deadline = threading.Timer(LOGIN_TIMEOUT, self.close)  # paramiko would wait for the reply for ever
        deadline.daemon = True
        deadline.start()
        try:
            self._channel.exec_command(command)
        finally:
            deadline.cancel()

    def read(self) -> bytes:
        return self._channel.recv(256 * 1024)

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def close(self) -> None:
        for client in reversed(self._clients):
            client.close()

    def errors(self) -> str:
        waiting = self._channel.recv_stderr(65536) if self._channel.recv_stderr_ready() else b""
        return waiting.decode(errors="replace")


def _cause(error: Exception) -> str:
    """Return an exception's text, or its class's name, since some of paramiko's have no text."""
    return str(error).strip() or type(error).__name__


def _connect(terminal: Terminal, known_hosts: Path) -> list[paramiko.SSHClient]:
    """Return a connected client for each hop. The last is the target's."""
    hops = route(terminal)

    def attempt() -> list[paramiko.SSHClient]:
        clients: list[paramiko.SSHClient] = []
        with ExitStack() as on_failure:
            for hop in hops:
                client = on_failure.enter_context(paramiko.SSHClient())
                _log_in(client, hop, clients[-1] if clients else None, terminal, known_hosts)
                clients.append(client)
            on_failure.pop_all()
        return clients

    return with_retries(attempt, (_TransientError,))


def _get_transport(client: paramiko.SSHClient) -> paramiko.Transport:
    if (transport := client.get_transport()) is None:
        raise paramiko.SSHException("the connection is closed")
    return transport


def _log_in(
    client: paramiko.SSHClient,
    hop: Hop,
    jump: paramiko.SSHClient | None,
    terminal: Terminal,
    known_hosts: Path,
) -> None:
    login = KeyLogin(hop, terminal.ssh_key)
    is_strict = terminal.ssh_host_key_policy == "strict" or hop.is_enabled("stricthostkeychecking")
    _load_host_keys(client, hop, known_hosts)
    client.set_missing_host_key_policy(_NewHostKeyPolicy(known_hosts, is_strict))
    try:
        with ExitStack() as on_failure, _login_slot(hop):
            client.connect(
                hop.host_key_name,  # given a socket, paramiko uses the name only to look up the key
                username=hop.user,
                auth_strategy=login,  # type: ignore[arg-type]
                sock=on_failure.enter_context(_open_socket(hop, jump)),
                banner_timeout=CONNECT_TIMEOUT,
                timeout=LOGIN_TIMEOUT,
                auth_timeout=LOGIN_TIMEOUT,
            )
            on_failure.pop_all()
    except paramiko.BadHostKeyException:
        raise BackendError(
            f"The host key of {hop.host} has changed, so it was refused. If that is expected, remove "
            "the old one from known_hosts in the worker's state folder, or in ~/.ssh"
        ) from None
    except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
        transport = client.get_transport()
        if isinstance(error, paramiko.AuthenticationException) or (transport and transport.is_active()):
            advice = "Check ssh_user and ssh_key. A key with a passphrase must be in the agent"
            raise BackendError(f"The login as {hop} failed. {advice}") from error
        raise _TransientError(f"{hop} cannot be reached: {_cause(error)}") from error
    _get_transport(client).set_keepalive(hop.keepalive_seconds)


def _login_slot(hop: Hop) -> threading.Semaphore:
    with _known_hosts_lock:
        return _login_slots[hop.host, hop.port]


def _open_socket(hop: Hop, jump: paramiko.SSHClient | None) -> Any:
    """Open the transport to a hop: a tunnel through `jump`, a `ProxyCommand`, or plain TCP."""
    if jump is not None:
        return _get_transport(jump).open_channel(
            "direct-tcpip", (hop.host, hop.port), ("", 0), timeout=LOGIN_TIMEOUT
        )
    if command := hop.options.get("proxycommand"):
        ours, theirs = socket.socketpair()
        with theirs:  # the command exits when our end is closed
            proxy = subprocess.Popen(command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno())
        threading.Thread(target=proxy.wait, name="proxy-reaper", daemon=True).start()
        return ours
    connection = socket.create_connection((hop.host, hop.port), CONNECT_TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle can add 40 ms to a round trip
    return connection


def _load_host_keys(client: paramiko.SSHClient, hop: Hop, known_hosts: Path) -> None:
    for path in (known_hosts, *hop.known_hosts_files):
        for key in _keys_for(hop.host_key_name, path):
            client.get_host_keys().add(hop.host_key_name, key.get_name(), key)


def _keys_for(name: str, path: Path) -> list[paramiko.PKey]:
    """Return a host's keys from a `known_hosts` file.

    The file is read line by line, because paramiko rejects a whole file for one line that it cannot parse.
    """
    keys = []
    for line in path.read_text("utf-8-sig", "replace").splitlines() if os.access(path, os.R_OK) else []:
        names = line.partition(" ")[0].split(",")
        try:
            if any(
                it.lower() == name or (it.startswith("|1|") and paramiko.HostKeys.hash_host(name, it) == it)
                for it in names
            ):
                entry = HostKeyEntry.from_line(line)
                if entry and entry.key:
                    keys.append(entry.key)
        except (InvalidHostKey, paramiko.SSHException, ValueError, AssertionError):
            continue
    return keys


class _NewHostKeyPolicy(paramiko.MissingHostKeyPolicy):
    """Refuses an unknown host key if checking is strict, and otherwise adds it to `known_hosts`."""

    def __init__(self, known_hosts: Path, is_strict: bool) -> None:
        self._known_hosts = known_hosts
        self._is_strict = is_strict

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if self._is_strict:
            raise BackendError(
                f"The host key of {hostname} is not known, and checking is strict. "
                "Add it to the worker's ~/.ssh/known_hosts"
            )
        with _known_hosts_lock:
            # Another connection may have stored a key in the meantime.
            known = _keys_for(hostname, self._known_hosts)
            if known and key not in known:
                raise paramiko.BadHostKeyException(hostname, key, known[0])
            if not known:
                with self._known_hosts.open("a", encoding="utf-8") as file:
                    file.write(f"{hostname} {key.get_name()} {key.get_base64()}\n")
