"""Finding and killing every descendant of this process. It needs Linux; elsewhere there are none to find."""

from __future__ import annotations

import os
import resource
import signal
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Container

LINUX = sys.platform == "linux"
KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> bool:
    if not LINUX:
        return False
    try:
        import ctypes
    except ImportError:  # some minimal images leave it out
        return False
    return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0)


def adopt_orphans() -> bool:
    """Makes this process the parent of its orphaned descendants, so that a double fork escapes nothing."""
    return prctl(PR_SET_CHILD_SUBREAPER, 1)


def list_generations(exclude: Container[int] = (), root: int | None = None) -> list[list[int]]:
    """The children of `root` or of this process, then theirs, and so on, less the trees under `exclude`."""
    if not LINUX:
        return []
    children = _read_children if KERNEL_LISTS_CHILDREN else _scan_children()
    found: list[list[int]] = []
    parents = [root or os.getpid()]
    while True:
        parents = [pid for parent in parents for pid in children(parent) if pid not in exclude]
        if not parents:
            return found
        found.append(parents)


def list_descendants(root: int | None = None) -> list[int]:
    """Parents come before their children."""
    return [pid for pids in list_generations(root=root) for pid in pids]


def read_proc_file(pid: int, name: str) -> bytes:
    """One of a process's files in /proc. It is empty if the process is gone or keeps it private."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(8192)
    return b""


def read_stat(pid: int) -> list[bytes]:
    """The fields of its `stat` file, from the state on."""
    return read_proc_file(pid, "stat").rpartition(b")")[2].split()


def set_soft_limit(kind: int, value: int) -> None:
    """Sets an rlimit of every descendant, as far as its hard limit allows."""
    for pid in list_descendants():
        with suppress(OSError, ValueError):
            hard = resource.prlimit(pid, kind)[1]
            is_allowed = hard == resource.RLIM_INFINITY or 0 <= value <= hard
            resource.prlimit(pid, kind, (value if is_allowed else hard, hard))


def send_signal(pid: int, signum: int) -> bool:
    try:
        os.kill(pid, signum)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_descendants(exclude: Container[int] = ()) -> dict[int, int]:
    """Kills and reaps until none is left that may be killed, and gives each child's wait status."""
    statuses: dict[int, int] = {}
    while True:
        # Parents go first: a shell that saw its child die would go on to its next command.
        killed = [
            [pid for pid in pids if send_signal(pid, signal.SIGKILL)] for pids in list_generations(exclude)
        ]
        if not killed or not killed[0]:
            return statuses
        for pid in killed[0]:
            with suppress(ChildProcessError):
                statuses[pid] = os.waitpid(pid, 0)[1]


def _read_children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                children += map(int, file.read().split())
    return children


def _scan_children() -> Callable[[int], list[int]]:
    by_parent: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            by_parent.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    return lambda pid: by_parent.get(pid, [])
