"""Works out how to reach an SSH host, from a profile's settings and `~/.ssh/config`."""

import getpass
import hashlib
import ipaddress
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramiko

from hermes_tasks.backends.base import BackendError
from hermes_tasks.config.terminal import Terminal

KEEPALIVE_INTERVAL = 15
MAX_JUMPS = 8
RESOLVE_TIMEOUT = 30  # a `Match exec` line may run a slow command
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_KNOWN_HOSTS = {
    "globalknownhostsfile": "/etc/ssh/ssh_known_hosts",
    "userknownhostsfile": "~/.ssh/known_hosts",
}
# `ssh -G` normalizes a host's name or address, but stored place ids use the file's own spelling. This `Match`
# condition never holds, and serves only to make ssh log that spelling.
_SPELLING_PROBE = "originalhost hermes-tasks.invalid"


@dataclass(frozen=True)
class Hop:
    """One host on the way: a jump host or the target."""

    host: str
    port: int
    user: str
    options: dict[str, Any] = field(repr=False)
    """The host's options from `~/.ssh/config`, with lowercase keys."""

    def __str__(self) -> str:
        return f"{self.user}@{self.host}:{self.port}"

    def is_enabled(self, option: str) -> bool:
        return self.options.get(option, "no").lower() in ("yes", "true")

    @property
    def keepalive_seconds(self) -> int:
        parts = re.findall(r"(\d+)([smhdw]?)", self.options.get("serveraliveinterval", "").lower())
        return sum(int(count) * _UNITS[unit] for count, unit in parts) or KEEPALIVE_INTERVAL

    @property
    def host_key_name(self) -> str:
        """The name under which `known_hosts` lists the host's key."""
        name = self.host if self.port == 22 else f"[{self.host}]:{self.port}"
        return str(self.options.get("hostkeyalias", name)).lower()

    @property
    def known_hosts_files(self) -> list[Path]:
        # The paths come unquoted on one line, so split only at a space before the start of a path.
        lines = (self.options.get(option, default) for option, default in _KNOWN_HOSTS.items())
        return [_expand_home(path) for line in lines for path in re.split(r" +(?=[/~])", line)]

    @property
    def agent_socket(self) -> str | None:
        given = self.options.get("identityagent", "SSH_AUTH_SOCK")
        if given == "SSH_AUTH_SOCK" or given.startswith("$"):
            return os.environ.get(given.removeprefix("$"))
        return None if given == "none" else str(_expand_home(given))

    def files(self, option: str) -> list[str]:
        """Return the paths of an option that may be repeated, such as `identityfile`."""
        given = self.options.get(option, [])
        paths = [given] if isinstance(given, str) else given
        return [os.path.expanduser(path) for path in paths if path != "none"]


def route(terminal: Terminal) -> list[Hop]:
    """Return the jump hosts and then the target. The profile's settings override `~/.ssh/config`."""
    try:
        path = Path("~/.ssh/config").expanduser()
        text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
        hops = [_resolve_hop(text, terminal.ssh_host or "", terminal.ssh_user, terminal.ssh_port)]
        jumps = terminal.ssh_jump_host or hops[0].options.get("proxyjump")
        while jumps and jumps.lower() != "none":
            hops[:0] = [_resolve_hop(text, name.strip()) for name in jumps.split(",")]
            jumps = hops[0].options.get("proxyjump")
            if len(hops) > MAX_JUMPS:
                raise ValueError("its jump hosts go round in a circle")
    except (OSError, ValueError, ImportError, paramiko.SSHException) as error:
        raise BackendError(f"The SSH settings for {terminal.ssh_host} are wrong: {error}") from None
    return hops


def _resolve_hop(text: str, given: str, user: str | None = None, port: int | None = None) -> Hop:
    """Look up a host's name or alias, which may be written as `user@host:port`, in the config `text`."""
    named_user, _, address = given.removeprefix("ssh://").rpartition("@")
    parts = urlsplit(f"//[{address}]" if address.count(":") > 1 and "[" not in address else f"//{address}")
    name = address if address.lower() == parts.hostname else parts.hostname or ""
    # OpenSSH refuses to run for a user id that has no account.
    read = _read_with_openssh if shutil.which("ssh") and _account() else _read_with_paramiko
    options = read(text, name, user or named_user, port or parts.port)
    user = options.get("user") or getpass.getuser()
    return Hop(options["hostname"], int(options.get("port", 22)), user, options)


def _read_with_paramiko(text: str, name: str, user: str, port: int | None) -> dict[str, Any]:
    # The first value of an option wins, and `%p` and `%r` in later lines expand to it.
    chosen = "".join(f"{key} {it}\n" for key, it in {"User": user, "Port": port}.items() if it)
    return dict(paramiko.SSHConfig.from_text(chosen + text).lookup(name))


def _read_with_openssh(text: str, name: str, user: str, port: int | None) -> dict[str, Any]:
    # `IdentityFile none` keeps the default keys out of the list, so that they are tried after the agent's.
    defaults = f"Match {_SPELLING_PROBE}\nHost *\nIdentityFile none\n"
    if (account := _account()) and account.pw_name != getpass.getuser():
        defaults += f'User "{getpass.getuser()}"\n'
    chosen = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    printed, log = _run_ssh(f"{text}\n{defaults}", [*chosen, "--", name])

    lines = [(key, value) for key, _, value in (line.partition(" ") for line in printed.splitlines())]
    options: dict[str, Any] = dict(lines)
    tokens = _tokens(name, options)
    for key in ("identityfile", "certificatefile"):
        options[key] = [_expand(os.path.expandvars(value), tokens) for it, value in lines if it == key]
    for key in options.keys() & {"proxycommand", "proxyjump"}:
        options[key] = _expand(options[key], tokens)
    spelled = re.search(rf"{_SPELLING_PROBE}' host (\S+)", log)
    if spelled and _is_same_host(spelled[1], options["hostname"]):
        options["hostname"] = spelled[1]
    return options


def _is_same_host(one: str, other: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(one) == ipaddress.ip_address(other)
    return one.lower() == other.lower()


def _run_ssh(config: str, arguments: list[str]) -> tuple[str, str]:
    """Return the output and the log of `ssh -G`, which prints a host's options without connecting."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(config)
        file.flush()
        # Ignore unknown options, such as UseKeychain, but not a `Host` line hidden by a byte order mark.
        lenient = "IgnoreUnknown=*,!\ufeff*"
        argv = ["ssh", "-G", "-T", "-vv", "-F", file.name, "-o", lenient, *arguments]
        try:
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=RESOLVE_TIMEOUT, check=False
            )
        except subprocess.TimeoutExpired:
            raise ValueError(f"ssh -G did not finish reading them in {RESOLVE_TIMEOUT} s") from None
    log = os.fsdecode(done.stderr).replace(file.name, "~/.ssh/config")
    if done.returncode:
        causes = (line for line in log.splitlines() if not line.startswith(("debug", "OpenSSH_")))
        raise ValueError("; ".join(causes).replace(r"\357\273\277", "a byte order mark before ")[:500])
    return os.fsdecode(done.stdout), log


def _tokens(name: str, options: dict[str, Any]) -> dict[str, str]:
    """Return the values of the `%` tokens of ssh_config(5), which `ssh -G` leaves in some options."""
    machine, host, port, user = socket.gethostname(), options["hostname"], options["port"], options["user"]
    return {
        "%": "%",
        "C": hashlib.sha1(f"{machine}{host}{port}{user}".encode(), usedforsecurity=False).hexdigest(),
        "d": os.path.expanduser("~"),
        "h": host,
        "i": str(os.getuid()),
        "k": options.get("hostkeyalias", name),
        "L": machine.partition(".")[0],
        "l": machine,
        "n": name,
        "p": port,
        "r": user,
        "u": getpass.getuser(),
    }


def _expand(value: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda found: tokens.get(found[1], found[0]), value)


def _account() -> pwd.struct_passwd | None:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid())
    return None


def _expand_home(given: str) -> Path:
    """Expand `~` to `$HOME`. OpenSSH expands it to the account's home, so correct such a path too."""
    path, account = Path(given).expanduser(), _account()
    if account and path.is_relative_to(account.pw_dir):
        moved = Path.home() / path.relative_to(account.pw_dir)
        return moved if os.path.exists(moved) else path
    return path
