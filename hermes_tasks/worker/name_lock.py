"""A worker's name, which it holds by a lock in the state folder for as long as it lives."""

import fcntl
import itertools
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.errors import ConfigError


@dataclass(frozen=True)
class WorkerNameLock:
    name: str
    worker_id: str
    folder: Path

    @classmethod
    def acquire(cls, state: StateFolder, namespace: str, name: str | None) -> "WorkerNameLock":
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
                return cls(candidate, f"{state.id}/{candidate}", state.folder("workers", namespace))
        raise ConfigError(f"A worker named {name} is already running from {state.path}. Give another name.")

    def record_queue(self, queue: str, alive: Mapping[str, str]) -> None:
        """Writes this run's queue into the folder, and looks for those of the live workers, given by seat.

        A copy of a state folder has the same id and other files, so its workers must not pass for one place.
        """
        place = self.worker_id.partition("/")[0]
        for seat, their_queue in alive.items():
            their_place, _, name = seat.partition("/")
            if their_place == place and their_queue not in self._queues_of(name):
                raise ConfigError(
                    f"The worker {name} runs from another copy of this state folder. Delete the file "
                    f"{self.folder.parents[1] / 'id'}, which makes this one a place of its own."
                )
        # The last run's stays, since its lease may not have lapsed. The file is also the lock, and must stay.
        lines = [*self._queues_of(self.name)[-1:], queue]
        with open(self.folder / self.name, "r+", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
            file.truncate()

    def _queues_of(self, name: str) -> list[str]:
        try:
            return (self.folder / name).read_text(encoding="utf-8").split()
        except FileNotFoundError:
            return []
