"""A session's limits on memory, processes and disk, in the forms that the guest and `doctor` need."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hermes_tasks.backends import cgroups
from hermes_tasks.config.terminal import Terminal

MIB = 1024 * 1024


def for_guest(
    terminal: Terminal, *, in_cgroup: Iterable[str], scratch: Iterable[str] = (), borrowed: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the guest's `limits` setting. It enforces each limit whose controller is not `in_cgroup`.

    The disk quota counts everything in the workspace and in the `scratch` folders, and what the session adds
    to the `borrowed` folders.
    """
    namespaces = {}
    with suppress(OSError):
        namespaces = {kind: os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "user")}
    return {
        "memory": terminal.container_memory * MIB,
        "processes": terminal.process_limit,
        "disk": terminal.container_disk * MIB,
        "in_cgroup": list(in_cgroup),
        "scratch": list(scratch),
        "borrowed": list(borrowed),
        "worker_namespaces": namespaces,
    }


def describe(terminal: Terminal) -> str:
    """Describe the limits of a sandbox that this process would start, and what would enforce them."""
    controllers = {name for parent in cgroups.find_writable() for name in parent.controllers}
    polled = "polling, since root ignores the rlimit" if os.getuid() == 0 else "an rlimit and polling"
    memory = "a cgroup" if "memory" in controllers else "an rlimit and polling"
    processes = "a cgroup" if "pids" in controllers else polled
    parts = (
        (terminal.container_memory, f"MiB of memory (by {memory})", "memory"),
        (terminal.process_limit, f"processes (by {processes})", "processes"),
        (terminal.container_disk, "MiB of disk", "disk"),
    )
    phrases = [f"{limit:,} {unit}" if limit else f"unlimited {name}" for limit, unit, name in parts]
    return f"A session has {phrases[0]}, {phrases[1]} and {phrases[2]}."
