"""Makes `sudo` take its password from the guest's memory, or else fail instead of waiting for one."""

from __future__ import annotations

import os
import socket
import struct
import sys
from contextlib import suppress

from .loop import READ, EventLoop
from .shell_state import which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Without a terminal, sudo fails at once by itself. The mark keeps the function from being carried over.
_NEVER_ASK = 'sudo() { : __hermes_mark; command sudo -n "$@"; }; '
_WRAPPER = """#!/bin/sh
for word; do
  case $word in --stdin | -S* | -[!-]*S*) exec {sudo} "$@" ;; -*) ;; *) break ;; esac
done
SUDO_ASKPASS={askpass} exec {sudo} -A "$@"
"""
_ASKPASS = """#!/bin/sh
cd {home} && exec {python} -I -S -c 'import os, socket
guest = socket.socket(socket.AF_UNIX)
guest.connect("password")
os.write(1, guest.makefile("rb").read())'
"""


def configure(loop: EventLoop, settings: dict[str, Any], variables: dict[str, str]) -> str:
    """May change `variables`. Gives what to run before a command that has a terminal."""
    real = which("sudo", variables.get("PATH", ""))
    if real is None:
        return ""
    if settings["sudo_password"] is None:
        return _NEVER_ASK
    from shlex import quote

    home = settings["home"]
    paths = {"sudo": real, "askpass": f"{home}/sudo-askpass", "home": home, "python": sys.executable}
    for name, script in (("sudo", _WRAPPER), ("sudo-askpass", _ASKPASS)):
        with open(os.open(f"{home}/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
            file.write(script.format(**{key: quote(path) for key, path in paths.items()}))
    variables["PATH"] = f"{home}:{variables['PATH']}"
    _AskpassServer(loop, home, settings["sudo_password"])
    return ""


class _AskpassServer:
    def __init__(self, loop: EventLoop, home: str, password: str) -> None:
        self._password = password.encode() + b"\n"
        self._last_sudo_pid: int | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        os.chdir(home)  # a socket's whole path might be too long
        self._listener.bind("password")
        os.chdir("/")
        self._listener.listen()
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), READ, self._accept)

    def _accept(self) -> None:
        with suppress(OSError, AttributeError), self._listener.accept()[0] as helper:
            credentials = helper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            sudo_pid = int(_read_status(struct.unpack("3i", credentials)[0])["PPid"])
            status = _read_status(sudo_pid)
            # Only a real sudo, and only once: sending a wrong password again could lock the account.
            if (
                status["Name"].startswith("sudo")
                and status["Uid"].split()[1] == "0"
                and sudo_pid != self._last_sudo_pid
            ):
                self._last_sudo_pid = sudo_pid
                helper.sendall(self._password)


def _read_status(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
