"""The way to an SSH host, from a profile's keys and `~/.ssh/config`."""

import getpass
import glob
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramiko

from hermes_tasks.backends.base import BackendError
from hermes_tasks.config.terminal import Terminal

KEEPALIVE_SECONDS = 15
MAX_JUMPS = 8
MAX_INCLUDE_DEPTH = 8
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True)
class Hop:
    host: str
    port: int
    user: str
    options: dict[str, Any] = field(repr=False)
    """What the file says of it."""

    def __str__(self) -> str:
        return f"{self.user}@{self.host}:{self.port}"

    def says_yes(self, option: str) -> bool:
        return self.options.get(option, "no").lower() in ("yes", "true")

    @property
    def keepalive_seconds(self) -> int:
        parts = re.findall(r"(\d+)([smhdw]?)", self.options.get("serveraliveinterval", "").lower())
        return sum(int(count) * _UNITS[unit] for count, unit in parts) or KEEPALIVE_SECONDS


def route(terminal: Terminal) -> list[Hop]:
    """The jump hosts, then the target. The profile's keys win over the file."""
    try:
        text = _read(Path("~/.ssh/config").expanduser())
        hops = [_hop(text, terminal.ssh_host or "", terminal.ssh_user, terminal.ssh_port)]
        jumps = terminal.ssh_jump_host or hops[0].options.get("proxyjump")
        while jumps and jumps.lower() != "none":
            hops[:0] = [_hop(text, name.strip()) for name in jumps.split(",")]
            jumps = hops[0].options.get("proxyjump")
            if len(hops) > MAX_JUMPS:
                raise ValueError("its jump hosts go round in a circle")
    except (OSError, ValueError, ImportError, paramiko.SSHException) as error:
        raise BackendError(f"The SSH settings for {terminal.ssh_host} are wrong: {error}") from None
    return hops


def _read(path: Path, depth: int = 0) -> str:
    """The file in a form that paramiko reads, which knows neither `Include` nor `Match final all`."""
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} includes itself")
    lines, block = [], "Host *"
    for line in path.read_text("utf-8-sig").splitlines() if path.is_file() else []:
        line = re.sub(r"(?i)^\s*match\s+final\s+all\s*$", "Match all", line)
        if re.match(r"(?i)\s*(host|match)[\s=]", line):
            block = line
        if included := re.match(r"(?i)\s*include[\s=]+(.*)", line):
            patterns = (
                Path("~/.ssh").expanduser() / Path(it).expanduser() for it in shlex.split(included[1])
            )
            for name in (name for pattern in patterns for name in sorted(glob.glob(str(pattern)))):
                lines += [_read(Path(name), depth + 1), block]
        else:
            lines.append(line)
    return "\n".join(lines)


def _hop(text: str, given: str, user: str | None = None, port: int | None = None) -> Hop:
    """`given` is a name or an alias, perhaps as `user@host:port`."""
    named_user, _, address = given.removeprefix("ssh://").rpartition("@")
    parts = urlsplit(f"//[{address}]" if address.count(":") > 1 and "[" not in address else f"//{address}")
    # Put first, where they win, and where `%p` and `%r` in later lines stand for them.
    chosen = {"User": user or named_user, "Port": port or parts.port}
    config = paramiko.SSHConfig.from_text("".join(f"{key} {it}\n" for key, it in chosen.items() if it) + text)
    options = config.lookup(address if address.lower() == parts.hostname else parts.hostname or "")
    user = options.get("user") or getpass.getuser()
    return Hop(options["hostname"], int(options.get("port", 22)), user, dict(options))
