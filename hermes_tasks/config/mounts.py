"""Decides whether a mount lets a command change its host."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

# These are matched by name, because the Docker host may be another machine and a service may start later.
_SOCKET_FOLDERS = ("/run", "/var/run", "/dev", "/proc", "/tmp/.X11-unix")
_SOCKET_NAME = re.compile(r"[._-]sock(et)?s?$")


class Mount(NamedTuple):
    """A volume, folder or device that is mounted into a container."""

    source: str
    target: str
    is_read_only: bool

    @classmethod
    def from_volume(cls, volume: str) -> "Mount":
        source, target, *options = volume.split(":")
        return cls(source, target, is_read_only="ro" in ",".join(options).split(","))

    @classmethod
    def from_device(cls, device: str) -> "Mount":
        paths = device.split(":")[:2]
        return cls(paths[0], paths[-1], is_read_only=False)

    @property
    def can_change_host(self) -> bool:
        is_named_volume = not self.source.startswith("/")
        return not self.is_read_only or (not is_named_volume and may_hold_socket(self.source))


@lru_cache(maxsize=256)
def may_hold_socket(source: str) -> bool:
    """Return whether a path is a socket, a pipe or a device, or a folder that may contain sockets.

    A read-only mount does not stop a command from writing to any of those.
    """
    written = os.path.abspath(os.path.expanduser(source))
    real = Path(os.path.realpath(written))
    if os.path.isfile(real):
        return False
    if _SOCKET_NAME.search(written) or (os.path.exists(real) and not os.path.isdir(real)):
        return True
    return any(
        path.is_relative_to(folder) or Path(folder).is_relative_to(path)
        for path in (Path(written), real)
        for folder in _SOCKET_FOLDERS
    ) or any(socket.is_relative_to(real) for socket in _bound_sockets())


def _bound_sockets() -> set[Path]:
    with suppress(OSError):
        table = os.fsdecode(Path("/proc/net/unix").read_bytes())
        return {Path(os.path.realpath(path)) for path in set(re.findall(r"(?m)^[^/@\n]* (/.*)$", table))}
    return set()
