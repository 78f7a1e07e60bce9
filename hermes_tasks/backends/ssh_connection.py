"""Reaching an SSH host as OpenSSH would: by its configuration, through jump hosts, with its key checked."""

import getpass
import logging
import os
import socket
import threading
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.remote import with_retries
from hermes_tasks.config.terminal import Terminal

CONNECT_SECONDS = 5
LOGIN_SECONDS = 15
KEEPALIVE_SECONDS = 15
MAX_JUMPS = 8
# By default sshd starts to drop connections when 10 are logging in, and other workers need their share.
_logging_in: dict[tuple[str, int], threading.Semaphore] = defaultdict(lambda: threading.Semaphore(4))
_known_hosts_lock = threading.Lock()
logging.getLogger("paramiko").setLevel(
    logging.CRITICAL
)  # it logs a traceback for each failure that it raises


class _DroppedError(BackendError):
    """The connection failed in a way that may pass."""


@dataclass(frozen=True)
class Hop:
    host: str
    port: int
    user: str
    options: dict[str, Any] = field(repr=False)
    """What `~/.ssh/config` says of it."""

    def __str__(self) -> str:
        return f"{self.user}@{self.host}:{self.port}"


def route(terminal: Terminal) -> list[Hop]:
    """The jump hosts, then the target. The profile's keys win over `~/.ssh/config`."""
    path = Path("~/.ssh/config").expanduser()
    try:
        config = paramiko.SSHConfig.from_text(path.read_text("utf-8-sig") if path.exists() else "")
        hops = [_hop(config, terminal.ssh_host or "", terminal.ssh_user, terminal.ssh_port)]
        jumps = terminal.ssh_jump_host or hops[0].options.get("proxyjump")
        while jumps and jumps.lower() != "none":
            hops[:0] = [_hop(config, name.strip()) for name in jumps.split(",")]
            jumps = hops[0].options.get("proxyjump")
            if len(hops) > MAX_JUMPS:
                raise ValueError("its jump hosts go round in a circle")
    except (OSError, ValueError, paramiko.SSHException) as error:
        raise BackendError(f"The SSH settings for {terminal.ssh_host} are wrong: {error}") from None
    return hops


def _hop(config: paramiko.SSHConfig, given: str, user: str | None = None, port: int | None = None) -> Hop:
    """`given` is a name or an alias, perhaps as `user@host:port`."""
    named_user, _, address = given.removeprefix("ssh://").rpartition("@")
    parts = urlsplit(f"//[{address}]" if address.count(":") > 1 and "[" not in address else f"//{address}")
    options = config.lookup(address if address.lower() == parts.hostname else parts.hostname or "")
    return Hop(
        options["hostname"],
        port or parts.port or int(options.get("port", 22)),
        user or named_user or options.get("user") or getpass.getuser(),
        dict(options),
    )


def connect(terminal: Terminal, known_hosts: Path) -> list[paramiko.SSHClient]:
    """A client for each hop. The last is the target's."""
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

    return with_retries(attempt, (_DroppedError,))


def transport_of(client: paramiko.SSHClient) -> paramiko.Transport:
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
    keys = _key_files(hop, terminal)
    _load_host_keys(client, hop, known_hosts)
    client.set_missing_host_key_policy(_NewHostKeys(known_hosts, terminal.ssh_host_key_policy == "strict"))
    try:
        with ExitStack() as on_failure, _turn(hop):
            client.connect(
                hop.host,
                hop.port,
                hop.user,
                key_filename=keys,  # type: ignore[arg-type]
                look_for_keys=not keys,
                allow_agent=hop.options.get("identitiesonly", "no").lower() != "yes",
                sock=on_failure.enter_context(_open(hop, jump)),
                banner_timeout=CONNECT_SECONDS,
                timeout=LOGIN_SECONDS,
                auth_timeout=LOGIN_SECONDS,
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
        raise _DroppedError(f"{hop} cannot be reached: {error or type(error).__name__}") from error
    transport_of(client).set_keepalive(int(hop.options.get("serveraliveinterval", KEEPALIVE_SECONDS)))


def _turn(hop: Hop) -> threading.Semaphore:
    with _known_hosts_lock:
        return _logging_in[hop.host, hop.port]


def _open(hop: Hop, jump: paramiko.SSHClient | None) -> Any:
    if jump is not None:
        return transport_of(jump).open_channel(
            "direct-tcpip", (hop.host, hop.port), ("", 0), timeout=LOGIN_SECONDS
        )
    if command := hop.options.get("proxycommand"):
        return paramiko.ProxyCommand(command)
    connection = socket.create_connection((hop.host, hop.port), CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a round trip can take 40 ms
    return connection


def _key_files(hop: Hop, terminal: Terminal) -> list[str]:
    own = [os.path.expanduser(terminal.ssh_key)] if terminal.ssh_key else []
    if own and not os.access(own[0], os.R_OK):
        raise BackendError("The file in terminal.ssh_key is missing, or the worker may not read it")
    return own + [path for path in hop.options.get("identityfile", []) if os.access(path, os.R_OK)]


def _load_host_keys(client: paramiko.SSHClient, hop: Hop, known_hosts: Path) -> None:
    users = hop.options.get("userknownhostsfile", "~/.ssh/known_hosts").split()
    name = hop.host if hop.port == 22 else f"[{hop.host}]:{hop.port}"
    for path in (str(known_hosts), "/etc/ssh/ssh_known_hosts", *users):
        for key in _keys_for(name, Path(path).expanduser()):
            client.get_host_keys().add(name, key.get_name(), key)


def _keys_for(name: str, path: Path) -> list[paramiko.PKey]:
    """Line by line, because paramiko gives up on a whole file that has a line of a kind it does not know."""
    keys = []
    for line in path.read_text("utf-8-sig", "replace").splitlines() if os.access(path, os.R_OK) else []:
        names = line.partition(" ")[0].split(",")
        try:
            if any(
                it == name or (it.startswith("|1|") and paramiko.HostKeys.hash_host(name, it) == it)
                for it in names
            ):
                keys += [entry.key] if (entry := HostKeyEntry.from_line(line)) and entry.key else []
        except (InvalidHostKey, paramiko.SSHException, ValueError, AssertionError):
            continue
    return keys


class _NewHostKeys(paramiko.MissingHostKeyPolicy):
    def __init__(self, known_hosts: Path, is_strict: bool) -> None:
        self._known_hosts = known_hosts
        self._is_strict = is_strict

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if self._is_strict:
            raise BackendError(
                f"The host key of {hostname} is not known, and ssh_host_key_policy is strict. "
                "Add it to the worker's ~/.ssh/known_hosts"
            )
        with _known_hosts_lock:
            # Another connection may have been first.
            known = _keys_for(hostname, self._known_hosts)
            if known and key not in known:
                raise paramiko.BadHostKeyException(hostname, key, known[0])
            if not known:
                with self._known_hosts.open("a", encoding="utf-8") as file:
                    file.write(f"{hostname} {key.get_name()} {key.get_base64()}\n")
