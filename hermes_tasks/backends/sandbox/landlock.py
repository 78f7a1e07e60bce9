"""Builds the command for a Landlock sandbox, which sees the machine's file tree but can open only a part."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.sandbox import landlock_launcher as launcher
from hermes_tasks.backends.sandbox.folders import SandboxFolders
from hermes_tasks.backends.sandbox.view import SandboxView

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "nvidia*", "dri", "kfd")
# Python's multiprocessing needs it. Without the right to list it, a session finds only its own files.
_SHARED_MEMORY = "/dev/shm"
_INSTALL = "Install bubblewrap on the worker's machine"


def unavailable_reason() -> str | None:
    """Return why Landlock cannot be used here, or None if it can."""
    if not (abi := launcher.abi()):
        return "the kernel has no Landlock"
    if abi < launcher.UNIX_SOCKET_ABI and launcher.machine() is None:
        return "this kernel's Landlock is too old for this kind of processor"
    return None


def limitations() -> list[str]:
    """Return the ways in which this kernel's Landlock falls short of bubblewrap."""
    by_version = {
        launcher.RENAME_ABI: "A file cannot be renamed into another folder.",
        launcher.SIGNAL_ABI: "A session can send signals to the worker and to other sessions.",
        launcher.UNIX_SOCKET_ABI: "A session cannot listen on a Unix socket or connect to one.",
    }
    return [
        "A session has $TMPDIR in place of /tmp.",
        "It sees the command lines of all processes, shares /dev/shm and the user's terminals, and can "
        "change the modes and times of the user's files.",
        *(gap for version, gap in by_version.items() if launcher.abi() < version),
    ]


def command(view: SandboxView, folders: SandboxFolders, *, network: bool) -> list[str]:
    """Write the sandbox's rules to a file, and return the command to put before the guest's."""
    if not network:
        raise BackendError(f"Landlock cannot switch the network off. {_INSTALL}, or unset confine_network")
    work = Path(folders.work).resolve()
    if inside := next((it for it in view.private if it.is_relative_to(work) and it.exists()), None):
        raise BackendError(
            f"Landlock cannot hide the worker's own {inside} inside the session's folder {work}. {_INSTALL}, "
            "move it out of that folder, or set terminal.confine: false for no sandbox"
        )
    hidden = [str(it) for it in view.hidden if it.exists()]
    rules = {
        "read": [part for path in (*view.readable, "/proc") for part in _split_around_hidden(path, hidden)],
        "write": [folders.work, str(folders.home), str(folders.tmp)],
        "device": [path for name in _DEVICES for path in glob(f"/dev/{name}")],
        "shared": list(_split_around_hidden(_SHARED_MEMORY, hidden)),
    }
    config = {"rules": rules, "abi": launcher.abi(), "override": folders.needs_override(view.readable)}
    # Use a file, because a folder that is listed entry by entry can be too long for one argument.
    file = folders.guest / "landlock.json"
    file.write_text(json.dumps(config), encoding="ascii")
    return [os.path.realpath(sys.executable), "-I", "-S", launcher.__file__, str(file)]


def variables(folders: SandboxFolders) -> dict[str, str]:
    """Return the variables that point at the session's temporary folder, and create the symlink they use.

    The symlink keeps the path short enough for a Unix socket.
    """
    link = _tmp_link(folders.guest)
    link.symlink_to(folders.tmp)
    # Java reads neither HOME nor TMPDIR.
    java = f'-Djava.io.tmpdir="{link}" -Duser.home="{folders.home}"'
    return {"TMPDIR": str(link), "JAVA_TOOL_OPTIONS": java}


def clean_up(guest: Path) -> None:
    with suppress(OSError):
        _tmp_link(guest).unlink()


def _tmp_link(guest: Path) -> Path:
    return Path(tempfile.gettempdir(), f"hermes-tmp-{guest.name[:16]}")


def _split_around_hidden(path: str, hidden: list[str]) -> Iterator[str]:
    """Yield paths that cover `path` except for the hidden files. A rule cannot exclude part of a folder."""
    real = os.path.realpath(path)
    if real in hidden:
        return
    if not any(it.startswith(f"{real}/") for it in hidden):
        yield real
        return
    with suppress(OSError), os.scandir(real) as entries:
        for entry in entries:
            if not entry.is_symlink():
                yield from _split_around_hidden(entry.path, hidden)
