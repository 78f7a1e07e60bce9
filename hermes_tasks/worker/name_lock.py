"""Gives each worker on a state folder a name of its own."""

import fcntl
import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.errors import ConfigError


@dataclass(frozen=True)
class WorkerNameLock:
    """A worker's name, held by a lock on a file in the state folder until the process exits."""

    name: str
    worker_id: str
    """The state folder's id and the name. It stays the same when the worker restarts."""
    folder: Path

    @classmethod
    def acquire(cls, state: StateFolder, namespace: str, name: str | None) -> "WorkerNameLock":
        """Lock `name`, or else the first free default name, so that a restarted worker gets its name back."""
        if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,99}", name):
            raise ConfigError(f"The worker's name {name!r} must be letters, digits, '_', '.', '@' or '-'.")
        folder = state.folder("workers", namespace)
        for candidate in [name] if name else _default_names(state):
            descriptor = os.open(folder / candidate, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
            else:
                return cls(candidate, f"{state.id}/{candidate}", folder)
        raise ConfigError(f"A worker named {name} is already running from {state.path}. Give another name.")

    def record_queue(self, queue: str, live_queues: Mapping[str, str]) -> None:
        """Write this run's queue into the lock file, after checking that the state folder is not a copy.

        A copy has the same id as the original but other files, so the two must not count as one place.
        `live_queues` has the queue of each live worker, by worker id. If a worker has this folder's id and
        its queue is not recorded here, it runs from another copy.
        """
        state_id = self.worker_id.partition("/")[0]
        for worker_id, other_queue in live_queues.items():
            other_state_id, _, name = worker_id.partition("/")
            if other_state_id == state_id and other_queue not in self._read_queues(name):
                raise ConfigError(
                    f"The worker {name} runs from another copy of this state folder. Delete the file "
                    f"{self.folder.parents[1] / 'id'}, which makes this one a place of its own."
                )
        # Keep the previous run's queue, because its lease may not have expired yet. Write in place, because
        # the lock is on this file.
        lines = [*self._read_queues(self.name)[-1:], queue]
        with open(self.folder / self.name, "r+", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
            file.truncate()

    def _read_queues(self, name: str) -> list[str]:
        try:
            return (self.folder / name).read_text(encoding="utf-8").split()
        except FileNotFoundError:
            return []


def _default_names(state: StateFolder) -> Iterator[str]:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])
    first = f"{host}-{state.id[:4]}"
    yield first
    for number in itertools.count(2):
        yield f"{first}-{number}"
