"""The records of environments. `lua/scripts/environments.lua` has the rules."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import ValidationError

from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store, log_store_error
from hermes_tasks.store.limits import limit_error


class EnvironmentSpec(Message):
    """What is fixed when an environment is made. No setting is among them, since any may hold a secret."""

    id: str
    session: str
    token: str
    name: str
    profile: str
    backend: str
    place: str
    fingerprint: str
    persistent: bool
    lifetime_seconds: float
    max_age_seconds: float
    retention_seconds: float
    borrowed: str | None
    """A digest of the folder that it has in place of a workspace of its own."""

    @property
    def has_own_workspace(self) -> bool:
        return self.persistent and self.borrowed is None


class EnvironmentRecord(EnvironmentSpec):
    holder: str
    """The lease of the worker that last attached to it."""
    age_seconds: float
    is_current: bool
    is_held: bool
    """Whether that worker is still there."""
    is_ours: bool
    """Whether the worker that asked may act on it."""
    secret: str
    reason: str = "lost"
    """Why its session's previous one ended."""
    files_kept: bool
    had_files: bool
    """Whether its workspace held any when an environment last ended there."""
    has_processes: bool
    has_moved: bool
    """Whether its session has left a workspace behind at another place."""


class SessionStatus(Message):
    is_open: bool
    is_ours: bool
    was_deleted: bool
    cwd: str | None = None
    image: str | None = None
    environment: EnvironmentRecord | None = None


class EnvironmentStore:
    def __init__(self, store: Store, lease: Callable[[], str]) -> None:
        self.lease = lease
        self._store = store

    def read_session(self, key: str, token: str) -> SessionStatus:
        return SessionStatus.model_validate_json(self._step("session", key, token))

    def read(self, environment: str) -> EnvironmentRecord | None:
        return _record(self._step("read", environment))

    def reserve(self, facts: EnvironmentSpec, destination: str) -> int:
        """Gives a fence."""
        reply = json.loads(self._step("reserve", facts.model_dump_json(), destination))
        if "is_elsewhere" in reply:
            raise call_error("workspace_unreachable", started=False)
        if "overload" in reply:
            raise limit_error(reply["overload"])
        return int(reply["fence"])

    def activate(self, environment: str, destination: str) -> EnvironmentRecord | None:
        """Makes it its session's, unless that is closed or another worker's by now: see `is_current`."""
        return _record(self._step("activate", environment, destination))

    def hold(self, environment: str, look_again_in: float, expires_in: float | None = None) -> int | None:
        """Gives a fence, unless it is not this worker's to hold."""
        fence = self._step(
            "hold", environment, *(str(it) for it in (look_again_in, expires_in) if it is not None)
        )
        return None if fence is None else int(fence)

    def retire(self, environment: str, reason: str) -> EnvironmentRecord | None:
        """Gives None if it is not this worker's to retire."""
        return _record(self._step("retire", environment, reason))

    def remove(self, environment: str) -> None:
        self._step("remove", environment)

    def list_due(self, places: Iterable[str]) -> list[EnvironmentRecord]:
        """Leaves out a record that is damaged, which expires by itself."""
        found = []
        for text in self._step("due", *places):
            try:
                found.append(EnvironmentRecord.model_validate_json(text))
            except ValidationError:
                log_store_error(f"The record of the environment {json.loads(text).get('id')} is damaged.")
        return found

    def find_orphans(self, environments: list[str]) -> list[str]:
        with self._store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
            for environment in environments:
                pipeline.exists(*(self._store.key(it, environment) for it in ("environment", "spare")))
            return [it for it, exists in zip(environments, pipeline.execute(), strict=True) if not exists]

    def mark_warm(self, environments: list[str], ready: int) -> None:
        self._step("claim_spares", str(ready), *environments)

    def unmark_warm(self, environment: str) -> None:
        with self._store.commands() as commands:
            commands.delete(self._store.key("spare", environment))

    def try_start_scan(self, place: str, seconds: float) -> bool:
        """Of all the workers that reach a place, one in so many seconds."""
        return bool(self._store.run("acquire_lock", self._store.key("scan", place), 1, int(seconds * 1000)))

    def _step(self, name: str, *arguments: str) -> Any:
        return self._store.run("environments", name, self.lease(), *arguments)


def _record(text: str | None) -> EnvironmentRecord | None:
    return None if text is None else EnvironmentRecord.model_validate_json(text)
