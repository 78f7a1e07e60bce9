"""The processes that a worker's fork servers have running."""

from contextlib import suppress

import psutil

from support.machine import is_alive


def fork_servers(pid):
    found = []
    for process in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [process] * ("offload.forkserver" in " ".join(process.cmdline()))
    return found


def child_jobs(worker):
    return [it for server in fork_servers(worker.process.pid) for it in server.children() if is_alive(it)]
