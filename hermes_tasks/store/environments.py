"""Reads and changes the records of environments. `lua/lib/environments.lua` describes their life cycle."""

import json
from collections.abc import Callable, Iterable
from typing import Literal

from pydantic import ValidationError

from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store, log_store_error
from hermes_tasks.store.limits import limit_error

MAX_CORES = 256
"""Assumed for an environment whose number of cores is not known."""


class EnvironmentSpec(Message):
    """What is decided when an environment is created.

    It is stored as JSON, under these field names. It has none of the backend's settings, since any of them
    may hold a secret.
    """

    id: str
    session: str
    """The root session's key. `token` and `name` are that session's too."""
    token: str
    name: str
    profile: str
    backend: str
    place: str
    fingerprint: str
    """A digest of the settings that it was created with."""
    persistent: bool
    lifetime_seconds: float
    max_age_seconds: float
    retention_seconds: float
    borrowed: str | None
    """A digest of the existing folder that it uses instead of a workspace of its own."""
    max_cores: float = MAX_CORES
    """It bounds the CPU time that is added to the session's usage."""

    @property
    def has_own_workspace(self) -> bool:
        return self.persistent and self.borrowed is None


class Checkout(Message):
    """What a new environment has been given from the snapshot store. Times are Unix seconds."""

    store: str | None = None
    """The store's id. It is None if the worker has never reached the store."""
    has_read_store: bool = False
    is_portable: bool = False
    """Whether the session has no files but those in a shared store."""
    is_head_known: bool = False
    """Whether Redis knew that the session has a head."""
    has_restored_files: bool = False
    """Whether the workspace came from the store."""
    missing_since: float | None = None
    """The time of the save that the workspace came from, if calls ran after it. 0 if there was none."""
    shells: Literal["kept", "older", "pending", "reset"] = "reset"
    """What has become of the shells, and of an ephemeral home. They are `pending` while the store is down."""
    has_other_cwd: bool = False
    """Whether saved shells were left out, because the session now works in another folder."""
    notices: list[str] = []

    @property
    def has_pending_head(self) -> bool:
        return self.shells == "pending" and self.is_head_known


class EnvironmentRecord(EnvironmentSpec):
    """An environment's spec and its present state, as one worker sees it."""

    holder: str
    """The lease of the worker that last attached to it."""
    age_seconds: float
    is_current: bool
    """Whether its session's record points at it."""
    is_held: bool
    """Whether the holder's lease still exists."""
    is_ours: bool
    """Whether the worker that asked may act on it. `lua/lib/ownership.lua` has the rule."""
    secret: str
    """The session's secret. It is empty if the session has been closed."""
    reason: str = "lost"
    """Why the session's previous environment ended."""
    files_kept: bool
    """Whether it has the same files as the session's previous environment."""
    had_files: bool
    """Whether its workspace held any files when an environment last ended there."""
    has_processes: bool
    """Whether background processes are running in it."""
    has_awaiting_calls: bool
    """Whether a call that asked for approval in it, and was handed back, has yet to end."""
    has_orphaned_calls: bool
    """Whether a call that has lost its first worker still needs it."""
    has_moved: bool
    """Whether its session has left a workspace behind at another place."""
    checkout: Checkout | None = None
    """None if it keeps nothing."""


class SessionStatus(Message):
    """What a worker needs to know of a root session before it creates or attaches to its environment."""

    is_open: bool
    is_ours: bool
    """Whether the worker that asked owns the session."""
    was_deleted: bool
    """Whether a session of this name has been deleted, and so may have left files that are to be removed."""
    cwd: str | None = None
    image: str | None = None
    environment: EnvironmentRecord | None = None


class EnvironmentStore:
    """One worker's access to the records of environments. `lease` returns the worker's current lease."""

    def __init__(self, store: Store, lease: Callable[[], str]) -> None:
        self.lease = lease
        self._store = store

    def read_session(self, key: str, token: str) -> SessionStatus:
        reply = self._store.run("read_session_status", lease=self.lease(), root=key, token=token)
        return SessionStatus.model_validate_json(reply)

    def read(self, environment: str) -> EnvironmentRecord | None:
        return _parse_record(
            self._store.run("read_environment", lease=self.lease(), environment_id=environment)
        )

    def reserve(self, spec: EnvironmentSpec, destination: str) -> int:
        """Write the record of an environment that is about to be created, and return a fencing token.

        Raise `CallFailedError` if the profile is at its limit, or if the session's files are elsewhere.
        """
        outcome, *details = self._store.run(
            "reserve_environment",
            lease=self.lease(),
            spec_json=spec.model_dump_json(),
            destination=destination,
        )
        if outcome == "elsewhere":
            raise call_error("workspace_unreachable", started=False)
        if outcome == "overloaded":
            raise limit_error(json.loads(details[0]))
        return int(details[0])

    def activate(
        self, environment: str, destination: str, checkout: Checkout | None = None
    ) -> EnvironmentRecord | None:
        """Make a new environment its session's current one.

        If the session has been closed or has another owner by now, the record's `is_current` is false.
        """
        reply = self._store.run(
            "activate_environment",
            lease=self.lease(),
            environment_id=environment,
            destination=destination,
            checkout_json=checkout and checkout.model_dump_json(exclude_defaults=True),
        )
        return _parse_record(reply)

    def update_checkout(self, environment: str, checkout: Checkout) -> None:
        checkout_json = checkout.model_dump_json(exclude_defaults=True)
        self._store.run("update_checkout", environment_id=environment, checkout_json=checkout_json)

    def hold(self, environment: str, next_check_in: float, expires_in: float | None = None) -> int | None:
        """Become the environment's holder, and schedule its next check.

        Return a fencing token, or None if this worker may not act on the environment.
        """
        fencing_token = self._store.run(
            "hold_environment",
            lease=self.lease(),
            environment_id=environment,
            next_check_in=next_check_in,
            expires_in=expires_in,
        )
        return None if fencing_token is None else int(fencing_token)

    def retire(self, environment: str, reason: str) -> EnvironmentRecord | None:
        """Take an environment away from its session. Return None if this worker may not act on it."""
        reply = self._store.run(
            "retire_environment", lease=self.lease(), environment_id=environment, reason=reason
        )
        return _parse_record(reply)

    def remove(self, environment: str) -> None:
        """Remove the record of an environment that no longer exists."""
        self._store.run("remove_environment", lease=self.lease(), environment_id=environment)

    def may_replace_guest(self, code_digest: str) -> bool:
        """Return whether this worker's guest code supersedes the code with that digest."""
        return bool(self._store.run("may_replace_guest", lease=self.lease(), code_digest=code_digest))

    def list_due(self, places: Iterable[str]) -> list[EnvironmentRecord]:
        """Return the environments that are due for a check, and that this worker holds or could take over.

        A damaged record is logged and left out. It expires by itself.
        """
        found = []
        for text in self._store.run("list_due_environments", lease=self.lease(), places=places):
            try:
                found.append(EnvironmentRecord.model_validate_json(text))
            except ValidationError:
                log_store_error(f"The record of the environment {json.loads(text).get('id')} is damaged.")
        return found

    def find_orphans(self, environments: list[str]) -> list[str]:
        """Return those of the environments that have no record and are in no warm pool."""
        with self._store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
            for environment in environments:
                pipeline.exists(self._store.key("environment", environment), self._warm_key(environment))
            return [it for it, exists in zip(environments, pipeline.execute(), strict=True) if not exists]

    def mark_warm(self, environments: list[str], ready_count: int) -> None:
        """Keep the sweep away from the environments in this worker's warm pool. The marks must be renewed."""
        self._store.run(
            "mark_warm_environments",
            lease=self.lease(),
            ready_count=ready_count,
            environment_ids=environments,
        )

    def unmark_warm(self, environment: str) -> None:
        with self._store.commands() as commands:
            commands.delete(self._warm_key(environment))

    def try_start_scan(self, place: str, interval: float) -> bool:
        """Return whether this worker is to scan a place for orphans. One worker does so in each interval."""
        lock_key = self._store.key("scan", place)
        return bool(
            self._store.run("acquire_lock", lock_key=lock_key, token="1", ttl_ms=int(interval * 1000))
        )

    def _warm_key(self, environment: str) -> str:
        return self._store.key("spare", environment)  # the stored name for a warm environment


def _parse_record(text: str | None) -> EnvironmentRecord | None:
    return None if text is None else EnvironmentRecord.model_validate_json(text)
