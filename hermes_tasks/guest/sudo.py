"""Gives `sudo` the configured password or, if there is none, makes it fail instead of prompting."""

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

# Only needed with a terminal, since sudo otherwise fails by itself. `__hermes_mark` keeps the function out of
# the saved state.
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
    """Set up sudo, and return the bash code to run before a command that has a terminal.

    If there is a password, this puts a `sudo` wrapper first on the PATH in `variables`.
    """
    home = settings["home"]
    search_path = variables.get("PATH", "").replace(f"{home}:", "", 1)  # a replaced guest has put it there
    real = which("sudo", search_path)
    if real is None:
        return ""
    if settings["sudo_password"] is None:
        return _NEVER_ASK
    from shlex import quote

    paths = {"sudo": real, "askpass": f"{home}/sudo-askpass", "home": home, "python": sys.executable}
    for name, script in (("sudo", _WRAPPER), ("sudo-askpass", _ASKPASS)):
        with open(os.open(f"{home}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "w") as file:
            file.write(script.format(**{key: quote(path) for key, path in paths.items()}))
    variables["PATH"] = f"{home}:{search_path}"
    _AskpassServer(loop, home, settings["sudo_password"])
    return ""


class _AskpassServer:
    """Serves the password to sudo's askpass helper on a Unix socket, so that it is never written to disk."""

    def __init__(self, loop: EventLoop, home: str, password: str) -> None:
        self._password = password.encode() + b"\n"
        self._last_sudo_pid: int | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        os.chdir(home)  # a socket's absolute path could exceed the limit on its length
        with suppress(FileNotFoundError):
            os.unlink("password")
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
            # Reply only to the helper of a real sudo, and only once. Repeating a wrong password could lock
            # the account.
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
