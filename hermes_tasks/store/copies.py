"""Reads and changes what Redis knows of the copies of workspaces that have no environment."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentRecord
from hermes_tasks.store.workspaces import BATCH_SIZE

WANTED = "wanted"
"""A worker gets the message `<root> wanted <place>` while a call waits for it to save that copy."""


class CopyState(Message):
    """A workspace's copy at one place."""

    root: str
    kind: Literal["in_use", "saved", "unsaved", "stale", "borrowed", "deleted", "overdue", "unrecorded"]
    """It is `unsaved` too while no worker has looked in the store, and may then turn out to be stale."""
    writer: str
    profile: str | None = None
    name: str | None = None
    idle_seconds: float
    has_calls: bool

    @property
    def is_unused(self) -> bool:
        """Whether a temporary guest may work on it."""
        return self.kind in ("saved", "unsaved", "stale")


class CopyRecords:
    """One worker's access to the records of copies. `lease` returns the worker's current lease."""

    def __init__(self, store: Store, lease: Callable[[], str]) -> None:
        self._store = store
        self._lease = lease

    def describe(self, place: str, store_id: str | None, roots: Iterable[str]) -> Iterator[CopyState]:
        """Yield the state of each of these workspaces at a place, except those of warm environments."""
        remaining = iter(roots)
        while batch := list(islice(remaining, BATCH_SIZE)):
            rows = self._store.run("describe_copies", place=place, store_id=store_id or "", roots=batch)
            yield from map(CopyState.model_validate_json, rows)

    def list_all_workspaces(self) -> list[str]:
        with self._store.commands() as commands:
            return [root for root, _ in commands.zscan_iter(self._store.key("workspaces"), count=BATCH_SIZE)]

    def list_environments(self, places: Iterable[str]) -> list[EnvironmentRecord]:
        rows = self._store.run("list_environments_at", lease=self._lease(), places=places)
        return list(map(EnvironmentRecord.model_validate_json, rows))

    def is_served(self, place: str) -> bool:
        """Return whether any worker, even a stopped one, serves a profile at a place."""
        with self._store.commands() as commands:
            profiles = commands.hkeys(self._store.key("offers"))
            workers = [it for name in profiles for it in commands.hvals(self._store.key("seats", name))]
        return any(json.loads(it)["place"] == place for it in workers)

    def claim(self, place: str, root: str, guest_id: str, *, is_renewal: bool) -> str | None:
        """Take or renew the claim on a copy. Return the session's writer, or None without the claim."""
        reply = self._store.run(
            "claim_copy", place=place, root=root, guest_id=guest_id, is_renewal=is_renewal
        )
        return None if reply is None else str(reply)

    def give_up_claim(self, place: str, root: str, guest_id: str) -> None:
        claim_key = self._store.key("place", place, "claim", root)
        self._store.run("renew_lock", lock_key=claim_key, token=guest_id, ttl_ms=0)

    def record_saved(self, place: str, root: str, writer: str) -> None:
        """Record that the head has all the files of the live copy."""
        self._store.run("record_copy_saved", place=place, root=root, writer=writer)

    def stop_awaiting(self, place: str, root: str) -> None:
        """Have a session's calls go on without waiting for its copy at a place to be saved."""
        self._store.run("stop_awaiting_copy", place=place, root=root)
