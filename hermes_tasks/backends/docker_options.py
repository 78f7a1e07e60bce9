"""Translates a profile's settings into the Docker SDK's options for a hardened container."""

import os
import posixpath
import re
from typing import Any

from docker.types import Mount
from docker.utils import parse_bytes

from hermes_tasks.backends import limits
from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.bundle import CONTAINER_WORKSPACE
from hermes_tasks.backends.cgroups import CONTROLLERS
from hermes_tasks.common.text import shorten
from hermes_tasks.config import docker_args
from hermes_tasks.config.terminal import Terminal

NUMERIC_USER_HOME = "/tmp/home"
"""The guest creates it. Only /tmp is sure to be writable, but temporary files are no part of a home."""
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:@-]*(/\w[\w.:@-]*)*")
# What package managers and su need. Without KILL, a timeout could not end another user's process.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
_HARDENED = {
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
    "init": False,  # the guest has its own init, which notices if a command sends the guest SIGSTOP
    "shm_size": 1 << 30,  # only what is used takes memory, and it counts against the container's limit
    "tmpfs": {"/tmp": "rw,exec,nosuid,nodev,size=512m,mode=1777"},
    # The container stops when its guest exits, and is then removed even if no worker is left.
    "auto_remove": True,
    "healthcheck": {"test": ["NONE"]},
    "working_dir": "/",
}


def container_options(terminal: Terminal, labels: dict[str, str], volume: str | None) -> dict[str, Any]:
    """Return an environment's options. Without `volume`, the workspace is removed with the container."""
    if not _IMAGE.fullmatch(terminal.docker_image):
        raise BackendError(f"'{shorten(terminal.docker_image)}' is not the name of an image")
    host_user = f"{os.getuid()}:{os.getgid()}" if terminal.docker_run_as_host_user else None
    base = {
        **_HARDENED,
        "cap_add": _capabilities(terminal),
        "image": terminal.docker_image,
        "nano_cpus": int(terminal.container_cpu * 1e9),
        "mem_limit": terminal.container_memory * 1024 * 1024,
        "pids_limit": terminal.process_limit or -1,
        "user": terminal.docker_user or host_user,
        "volumes": list(map(docker_args.parse_volume, terminal.docker_volumes)),
        "device_requests": [docker_args.parse_gpus(terminal.docker_gpus)] if terminal.docker_gpus else [],
    }
    options = docker_args.to_sdk_options(docker_args.parse_flags(terminal.docker_extra_args), base)
    options["labels"] = options.get("labels", {}) | labels
    options["memswap_limit"] = options["mem_limit"]  # the default allows as much swap as memory
    options["mounts"] = _workspace_mounts(terminal, labels, volume)
    if not terminal.has_network:
        options["network_mode"] = "none"
    variables = {}
    if (options["user"] or "0")[0] in "123456789":  # an unknown numeric user would get / as home
        variables["HOME"] = NUMERIC_USER_HOME
    options["environment"] = variables  # `--env` goes through the guest, like the profile's other variables
    return options


def reader_options(terminal: Terminal, volume: str) -> dict[str, Any]:
    """Return the options of a container that can read one volume as root, and nothing else of the host."""
    usual = container_options(terminal, {}, volume)
    kept = {"image", "platform", "runtime", "mem_limit", "pids_limit"}
    return {
        **_HARDENED,
        **{name: usual[name] for name in usual.keys() & kept},
        "cap_add": ["DAC_OVERRIDE"],
        "user": "0",
        "read_only": True,
        "network_mode": "none",
        "mounts": [Mount(CONTAINER_WORKSPACE, volume, "volume", read_only=True, no_copy=True)],
    }


def guest_limits(terminal: Terminal) -> dict[str, Any]:
    """Return the guest's `limits` setting. Docker enforces memory and processes, and the guest the disk.

    The disk quota also counts what the session adds to the container's layer and to writable mounts.
    """
    options = container_options(terminal, {}, None)
    borrowed = ["/", *(posixpath.normpath(it.target) for it in terminal.docker_mounts if not it.is_read_only)]
    return limits.for_guest(terminal, in_cgroup=CONTROLLERS, borrowed=borrowed) | {
        "memory": parse_bytes(options["mem_limit"]),
        "processes": max(0, options["pids_limit"]),
    }


def workspace_mount_source(terminal: Terminal) -> str | None:
    """Return what the profile mounts at `/workspace` in place of the session's own volume, if anything."""
    extra = terminal.docker_extra_options
    for source, target, *_ in (it.split(":") for it in [*terminal.docker_volumes, *extra.get("volumes", [])]):
        if target.rstrip("/") == CONTAINER_WORKSPACE:
            return str(source)
    return terminal.cwd if terminal.docker_mount_cwd_to_workspace else None


def _capabilities(terminal: Terminal) -> list[str]:
    """Return the capabilities to add. Docker keeps one that is both added and dropped, so omit those."""
    dropped = {it.upper().removeprefix("CAP_") for it in terminal.docker_extra_options.get("cap_drop", [])}
    return [name for name in _CAPABILITIES if name not in dropped]


def _workspace_mounts(terminal: Terminal, labels: dict[str, str], volume: str | None) -> list[Mount]:
    borrowed = workspace_mount_source(terminal)
    if borrowed is None:
        return [Mount(CONTAINER_WORKSPACE, volume, "volume", labels=labels)]
    if terminal.docker_mount_cwd_to_workspace and borrowed == terminal.cwd:
        return [Mount(CONTAINER_WORKSPACE, os.path.abspath(os.path.expanduser(borrowed)), "bind")]
    return []  # it is among the profile's volumes
