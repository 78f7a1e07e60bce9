"""A worker's name, which it holds by a lock in the state folder for as long as it lives."""

import fcntl
import itertools
import os
import re
import socket
from dataclasses import dataclass

from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.errors import ConfigError


@dataclass(frozen=True)
class Seat:
    name: str
    id: str

    @classmethod
    def take(cls, state: StateFolder, namespace: str, name: str | None) -> "Seat":
        """Without a name it takes the first free one, so a restarted worker gets its own back."""
        if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,99}", name):
            raise ConfigError(f"The worker's name {name!r} must be letters, digits, '_', '.', '@' or '-'.")
        host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])
        first = f"{host}-{state.id[:4]}"
        names = [name] if name else itertools.chain([first], (f"{first}-{n}" for n in itertools.count(2)))
        for candidate in names:
            lock = os.open(state.folder("workers", namespace) / candidate, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
            else:
                return cls(candidate, f"{state.id}/{candidate}")
        raise ConfigError(f"A worker named {name} is already running from {state.path}. Give another name.")
