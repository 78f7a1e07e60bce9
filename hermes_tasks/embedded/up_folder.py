"""The part of the state folder in which `up` keeps its locks, its addresses and Redis's files."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from hermes_tasks.config.state import StateFolder
from hermes_tasks.embedded.stack import STOP_TIMEOUT
from hermes_tasks.model.errors import ConfigError

Port = Annotated[int, Field(ge=1, le=65535)]


class Addresses(BaseModel):
    """The ports and credentials that `up` reuses from one run to the next."""

    port: Port
    password: str = Field(pattern=r"^[^/?#]+$")
    """The broker's password, percent-encoded as in a URL."""
    flower_port: Port | None
    flower_login: str = Field(pattern=r"^[!-9;-~]+:[ -~]+$")


class UpFolder:
    """The folder `up` inside a state folder. Only one `up` can use it at a time."""

    def __init__(self, state: StateFolder, warn: Callable[[str], object]) -> None:
        """Lock the folder until this process ends, and wait until the last run's broker has stopped."""
        state.make_private()
        self._state = state
        self.path = state.folder("up")
        self._file = self.path / "addresses.json"
        self._lock_out_others()
        self.broker_lock = self._wait_for_broker(warn)
        """A lock that the supervisor and Redis inherit, since they briefly outlive a killed `up`."""

    def load(self) -> Addresses | None:
        """Return the last run's addresses, or None on the first run."""
        try:
            return Addresses.model_validate_json(self._file.read_text("utf-8-sig"))
        except FileNotFoundError:
            return None
        except (ValidationError, UnicodeDecodeError):
            raise ConfigError(
                f"{self._file} is damaged. Restore it, or delete it: `up` then gets a new URL and a new "
                "login for Flower, and keeps everything else."
            ) from None

    def save(self, addresses: Addresses) -> None:
        draft = self._file.with_suffix(".new")
        with open(draft, "w", encoding="utf-8", opener=_open_private) as file:
            file.write(addresses.model_dump_json(indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file)
        # The state folder's id identifies its workspaces, so it must survive a power cut too.
        for path in (self.path, self._state.path / "id", self._state.path):
            _sync(path)

    def _lock_out_others(self) -> None:
        lock = _open_private(self.path / "lock", os.O_RDWR | os.O_CREAT)
        if not _try_lock(lock):
            pid = os.read(lock, 20).decode(errors="replace").strip()
            raise ConfigError(
                f"Another `up` is already running on the state folder {self._state.path}, as process "
                f"{pid or 'unknown'}. Stop it, or give this one another --state-dir."
            )
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())

    def _wait_for_broker(self, warn: Callable[[str], object]) -> int:
        lock = _open_private(self.path / "broker.lock", os.O_RDWR | os.O_CREAT)
        deadline = time.monotonic() + STOP_TIMEOUT
        if not _try_lock(lock):
            warn("Waiting for the last run's workers and broker to stop.")
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise ConfigError(f"The last run's Redis still uses {self.path}. Stop it, and try again.")
            time.sleep(0.05)
        return lock


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
