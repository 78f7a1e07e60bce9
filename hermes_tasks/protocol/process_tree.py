"""Finds, inspects and kills the descendants of a process. Outside Linux, no descendants are found."""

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
    """Call prctl(2), and return whether it succeeded."""
    if not LINUX:
        return False
    try:
        import ctypes
    except ImportError:  # some minimal images have no ctypes
        return False
    return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0)


def adopt_orphans() -> bool:
    """Make this process a subreaper, which inherits its orphaned descendants. Return whether that worked."""
    return prctl(PR_SET_CHILD_SUBREAPER, 1)


def list_generations(exclude: Container[int] = (), root: int | None = None) -> list[list[int]]:
    """Return the children of `root`, then their children, and so on.

    `root` defaults to this process. The processes in `exclude` are left out, and so are their descendants.
    """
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
    """Return the descendants of `root` or of this process, with parents before their children."""
    return [pid for pids in list_generations(root=root) for pid in pids]


def read_proc_file(pid: int, name: str) -> bytes:
    """Return the start of `/proc/<pid>/<name>`, or no bytes if the process is gone or hides the file."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(8192)
    return b""


def read_stat(pid: int) -> list[bytes]:
    """Return the fields of `/proc/<pid>/stat`, starting with the state."""
    return read_proc_file(pid, "stat").rpartition(b")")[2].split()


def set_soft_limit(kind: int, value: int) -> None:
    """Set a soft rlimit on every descendant, up to the descendant's hard limit."""
    for pid in list_descendants():
        with suppress(OSError, ValueError):
            hard = resource.prlimit(pid, kind)[1]
            is_allowed = hard == resource.RLIM_INFINITY or 0 <= value <= hard
            resource.prlimit(pid, kind, (value if is_allowed else hard, hard))


def send_signal(pid: int, signum: int) -> bool:
    """Send a signal, and return False if the process is gone or may not be signalled."""
    try:
        os.kill(pid, signum)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_descendants(exclude: Container[int] = ()) -> dict[int, int]:
    """Kill and reap descendants until none is left that can be killed. Return each child's wait status."""
    statuses: dict[int, int] = {}
    while True:
        # Kill parents first, or a shell would see its child die and run its next command.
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
    """Return a function that lists a process's children, for kernels without a `children` file."""
    by_parent: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            by_parent.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    return lambda pid: by_parent.get(pid, [])
