"""A sandbox made by Landlock: the session sees the machine's file tree, and can open only its part of it."""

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
    """Says why Landlock cannot be used here, if it cannot."""
    if not (abi := launcher.abi()):
        return "the kernel has no Landlock"
    if abi < launcher.UNIX_SOCKET_ABI and launcher.machine() is None:
        return "this kernel's Landlock is too old for this kind of processor"
    return None


def limitations() -> list[str]:
    """Returns what bubblewrap would enforce or allow, and this kernel's Landlock does not."""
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
    # In a file, since a folder that is given entry by entry can be too much for one argument.
    (file := folders.guest / "landlock.json").write_text(json.dumps(config), encoding="ascii")
    return [os.path.realpath(sys.executable), "-I", "-S", launcher.__file__, str(file)]


def variables(folders: SandboxFolders) -> dict[str, str]:
    """Makes a short link to the session's temporary folder, since a socket's path must be short."""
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
    """A rule covers all that is below its folder, so a folder with a hidden file is given entry by entry."""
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
