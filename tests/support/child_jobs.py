"""Finding a worker's fork servers and their children, and reading the worker's peak memory."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from support.machine import is_alive


def peak_megabytes(worker):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())[1]) / 1000


def fork_servers(pid):
    found = []
    for process in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if "offload.forkserver" in " ".join(process.cmdline()):
                found.append(process)
    return found


def child_jobs(worker):
    return [it for server in fork_servers(worker.process.pid) for it in server.children() if is_alive(it)]
