"""What the tests need of this machine, and what they have left on it."""

import gc
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.waiting import eventually

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "hermes_tasks"]
ENVIRONMENT_ID = f"test-{os.getpid()}"
"""For a guest that a test starts itself. It names a cgroup, which parallel tests must not share."""


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must run every test.")
    pytest.skip(f"{what} is missing.")


def need(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or missing(program)


def need_root(what):
    if os.getuid() != 0:
        missing(f"Root, for {what},")


@contextmanager
def open_folder():
    """A temporary folder that any user can enter, and in which a socket's path fits."""
    with tempfile.TemporaryDirectory(prefix="ht-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants():
    """Return this process's live descendants. It adopts orphans, so none can escape the set."""
    return {process for process in psutil.Process().children(recursive=True) if is_alive(process)}


def reap_orphans():
    """Reap adopted zombies, which slow every scan of processes. Those that a `Popen` owns are left."""
    dead = {it.pid for it in psutil.Process().children() if not is_alive(it)}
    if len(dead) > 20:
        for pid in dead - {getattr(it, "pid", 0) for it in gc.get_objects() if type(it) is subprocess.Popen}:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def guest_of(sleeper):
    """Return the guest process that runs `sleeper`: the parent of the command's subreaper."""
    (command,) = eventually(sleeper.processes)
    return command.parent().parent()


def stdio_proxies():
    """Return the stdio proxies that descend from this process. A guest on an SSH host is a fork of one."""
    found = set()
    for process in descendants():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            is_python = words and "python" in words[0] and '"proxy@"' in words[-1]
            # Unlike a guest and its forks, a proxy is still connected to the worker.
            if is_python and not os.readlink(f"/proc/{process.pid}/fd/1").startswith("/"):
                found.add(process)
    return found


def end_guests(pid_files):
    """Kill the guests that these pid files name, but only if they descend from this process."""
    pids = set()
    for path in pid_files:
        with suppress(OSError, ValueError):
            pids.add(int(path.read_text()))
    by_parent = {}
    for process in descendants():
        with suppress(psutil.Error):
            by_parent.setdefault(process.ppid(), []).append(process)
    doomed = [process for family in by_parent.values() for process in family if process.pid in pids]
    for process in doomed:
        doomed += by_parent.get(process.pid, [])
        with suppress(psutil.Error):
            process.kill()


class Sleeper:
    """A `sleep` command with a unique duration, by which a test finds its processes on this machine."""

    def __init__(self):
        self.seconds = f"300.{uuid.uuid4().int % 10**12}"

    def __str__(self):
        return f"sleep {self.seconds}"

    def processes(self):
        return [
            it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"] == ["sleep", self.seconds]
        ]

    def count(self):
        return len(self.processes())


def oldest_python():
    versions = Path(os.environ.get("PYENV_ROOT", "~/.pyenv"), "versions").expanduser()
    return next(versions.glob("3.8*/bin/python"), None) or shutil.which("python3.8")
