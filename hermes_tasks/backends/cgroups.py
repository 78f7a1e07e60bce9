"""Limits a sandbox's memory and processes with a cgroup below the worker's own, on cgroup v1 or v2.

The limits are set on `hermes-tasks-<id>`, and the processes are in its child `session`. A process that mounts
the cgroup file system in its own namespaces sees only that child, so it cannot change the limits.
"""

import errno
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

CONTROLLERS = ("memory", "pids")
WORKER_LEAF = "hermes-tasks-worker"
"""On v2, a cgroup whose children have limits may hold no processes, so the worker moves to this child."""
REMOVAL_TIMEOUT = 5
MIN_ABANDONED_AGE = 60
_NAME = re.compile(r"hermes-tasks-[0-9a-f]{32}")


@dataclass(frozen=True)
class ParentCgroup:
    """A cgroup in which the worker may create children."""

    path: Path
    controllers: tuple[str, ...]
    is_v2: bool


class Cgroup:
    """One environment's cgroup. On v1 it has a folder for each controller."""

    def __init__(self, environment: str, parents: list[Path]) -> None:
        self.folders = [parent / f"hermes-tasks-{environment}" for parent in parents]

    def create(self, parents: list[ParentCgroup], *, memory: int, processes: int) -> None:
        """Create the cgroup and set its limits. `memory` is in bytes, and 0 means no limit."""
        for parent, folder in zip(parents, self.folders, strict=True):
            folder.mkdir()
            if "memory" in parent.controllers and memory:
                _limit_memory(folder, memory, is_v2=parent.is_v2)
            if "pids" in parent.controllers and processes:
                _write(folder / "pids.max", processes)
            (folder / "session").mkdir()

    def add(self, pid: int) -> None:
        """Move a process and its descendants in. Parents are moved first, so that no fork is missed."""
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            for folder in self.folders:
                _write(folder / "session/cgroup.procs", pid)
            for child in _children(pid):
                self.add(child)

    def event_files(self) -> list[Path]:
        """Return the files that count out-of-memory kills and refused forks."""
        names = ("memory.events", "session/memory.oom_control", "session/pids.events")
        found = [folder / name for folder in self.folders for name in names]
        found += [it / "pids.events" for it in self.folders if (it / "cgroup.controllers").exists()]
        return [path for path in found if path.exists()]

    def memory_kills(self) -> int:
        for path in self.event_files():
            with suppress(OSError):
                if found := re.search(rb"^oom_kill (\d+)", path.read_bytes(), re.M):
                    return int(found[1])
        return 0

    def remove(self) -> None:
        """Kill the processes and remove the cgroup. If any survive, `remove_abandoned` removes it later."""
        deadline = time.monotonic() + REMOVAL_TIMEOUT
        for folder in self.folders:
            while not _remove_if_empty(folder) and time.monotonic() < deadline:
                _kill_all(folder)
                time.sleep(0.005)


@cache
def prepare_parents() -> list[ParentCgroup]:
    """Return the cgroups in which to create children. On v2 this may move the worker to `WORKER_LEAF`."""
    usable = [parent for parent in find_writable() if not parent.is_v2 or _enable_controllers(parent)]
    remove_abandoned(usable)
    return usable


def find_writable(proc: Path = Path("/proc/self")) -> list[ParentCgroup]:
    """Return the cgroups that `prepare_parents` would try, without changing anything."""
    try:
        lines = [line.split(":", 2) for line in (proc / "cgroup").read_text("utf-8").splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text("utf-8", "replace").splitlines()]
    except OSError:
        return []
    found: dict[tuple[str, ...], ParentCgroup] = {}
    for _, names, own in lines:
        for _, _, _, root, target, *_, kind, _, options in (it for it in mounts if "cgroup" in it[-3]):
            is_v2 = kind == "cgroup2"
            is_its_mount = not names if is_v2 else set(names.split(",")) <= set(options.split(","))
            if not (is_its_mount and Path(own).is_relative_to(root)) or ".." in Path(own).parts:
                continue
            path = Path(target) / Path(own).relative_to(root)
            with suppress(OSError):
                if is_v2 and path.name == WORKER_LEAF:
                    path = path.parent
                offered = _read_words(path / "cgroup.controllers") if is_v2 else names.split(",")
                controllers = tuple(it for it in CONTROLLERS if it in offered)
                if controllers and os.access(path, os.W_OK) and (not is_v2 or _can_be_emptied(path)):
                    found[controllers] = ParentCgroup(path, controllers, is_v2)
    return list(found.values())


def remove_abandoned(within: list[ParentCgroup]) -> None:
    """Remove the empty cgroups of guests that exited while no worker was running."""
    for parent in within:
        for folder in parent.path.glob("hermes-tasks-*"):
            with suppress(OSError):
                if _NAME.fullmatch(folder.name) and time.time() - folder.stat().st_mtime > MIN_ABANDONED_AGE:
                    _remove_if_empty(folder)


def _can_be_emptied(path: Path) -> bool:
    """Return whether the worker may move all of a v2 cgroup's processes into a child."""
    pids = set(map(int, _read_words(path / "cgroup.procs")))
    if not pids or not (path / "cgroup.type").exists():  # the root cgroup may keep its processes
        return True
    if path.suffix == ".service":  # systemd could not start the next worker in it
        return False
    for mark in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(path, mark) == b"1"
    return pids <= {os.getpid(), *(it.pid for it in psutil.Process().children(recursive=True))}


def _enable_controllers(parent: ParentCgroup) -> bool:
    for _ in range(5):  # a process may fork while the others are moved
        try:
            if (parent.path / "cgroup.type").exists():
                for pid in _read_words(parent.path / "cgroup.procs"):
                    (parent.path / WORKER_LEAF).mkdir(exist_ok=True)
                    with suppress(ProcessLookupError):
                        _write(parent.path / WORKER_LEAF / "cgroup.procs", pid)
            _write(parent.path / "cgroup.subtree_control", " ".join(f"+{it}" for it in parent.controllers))
        except OSError as error:
            if error.errno != errno.EBUSY:
                break
        else:
            return True
    return False


def _limit_memory(folder: Path, memory: int, *, is_v2: bool) -> None:
    _write(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes"), memory)
    # Which of these exist depends on the kernel's version and on whether it accounts for swap.
    optional = {"use_hierarchy": 1, "memsw.limit_in_bytes": memory, "swappiness": 0}
    for name, value in ({"swap.max": 0} if is_v2 else optional).items():
        with suppress(OSError):
            _write(folder / f"memory.{name}", value)


def _children(pid: int) -> list[int]:
    try:
        return list(map(int, _read_words(Path(f"/proc/{pid}/task/{pid}/children"))))
    except FileNotFoundError:  # psutil is only the fallback, because it reads every process
        return [child.pid for child in psutil.Process(pid).children()]


def _with_descendants(folder: Path) -> list[Path]:
    """Return a folder and all folders below it, with parents before their children."""
    found = [folder]
    for path in found:
        with suppress(OSError), os.scandir(path) as entries:
            found += [Path(entry.path) for entry in entries if entry.is_dir()]
    return found


def _kill_all(folder: Path) -> None:
    with suppress(OSError):
        _write(folder / "cgroup.kill", 1)
        return
    with suppress(OSError):
        _write(folder / "pids.max", 0)  # so that nothing forks faster than it is killed
    for path in _with_descendants(folder):
        with suppress(OSError):
            # A process of another pid namespace is listed as 0, and killing 0 kills the worker.
            for pid in filter(None, map(int, _read_words(path / "cgroup.procs"))):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _remove_if_empty(folder: Path) -> bool:
    for path in reversed(_with_descendants(folder)):
        with suppress(OSError):
            path.rmdir()
    return not folder.exists()


def _read_words(path: Path) -> list[str]:
    return path.read_text("ascii").split()


def _write(path: Path, value: object) -> None:
    with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
        file.write(str(value).encode())
