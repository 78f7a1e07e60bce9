"""Records which places hold each workspace, and reads the work that is waiting at a place.

A workspace's name is the key of its root session. `lua/lib/placement.lua` describes the records.
"""

import json
from typing import Any, NamedTuple

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store

BATCH_SIZE = 500
"""How many workspaces one script handles, so that no script holds Redis up for long."""


class PlaceReporter(Message):
    """The worker that lists a place, and how it reached the place."""

    worker: str
    backend: str
    destination: str
    retention_seconds: float
    """The retention of a workspace that Redis did not know."""


class WorkspaceWork(NamedTuple):
    """What the workers must do at a place. A workspace maps to True for removing, and False for measuring."""

    must_list: bool
    urgent: dict[str, bool]
    """The workspaces that someone is waiting for."""
    other: dict[str, bool]
    """A sample of all the work, which may repeat the urgent work."""


class WorkspaceStore:
    """A worker's access to the records of workspaces."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def report(self, place: str, reporter: PlaceReporter, names: list[str]) -> list[str]:
        """Record all the workspaces that a place holds, and return those that are past their retention."""
        overdue: list[str] = []
        for batch in _split_into_batches(names):
            overdue += self._store.run(
                "report_workspaces", place=place, reporter_json=reporter.model_dump_json(), roots=batch
            )
        self._store.run("end_workspace_listing", place=place, is_complete=True)
        return overdue

    def record_listing_failure(self, place: str) -> None:
        """Let the calls go on that waited for a place's listing. The listing stays due."""
        self._store.run("end_workspace_listing", place=place, is_complete=False)

    def is_overdue(self, name: str) -> bool:
        """Return whether a workspace is past its retention and has no environment."""
        return bool(self._store.run("is_workspace_overdue", root=name))

    def pending_work(self, place: str) -> WorkspaceWork:
        must_list, urgent, other = self._store.run("take_workspace_work", place=place)
        return WorkspaceWork(bool(must_list), _parse_work(urgent), _parse_work(other))

    def pending_removal(self, place: str, name: str) -> str | None:
        """Return None unless a workspace is to be removed at a place.

        If it is, return the id of its last environment, or an empty string if that is unknown.
        """
        with self._store.commands() as commands:
            request = commands.hget(self._store.key("place", place, "work"), name) or ""
        work, _, environment = request.partition(" ")
        return environment if work == "remove" else None

    def record_modified(self, place: str, name: str, modified: float | None) -> None:
        """Record when a copy was last modified: 0 if it is empty, or None if the backend cannot tell."""
        self._store.run("record_workspace_modified", place=place, root=name, modified=modified)

    def record_has_files(self, place: str, name: str, has_files: bool) -> bool:
        """Record how an environment has left a workspace. Return whether it was emptied since its save."""
        return bool(
            self._store.run("record_workspace_has_files", place=place, root=name, has_files=has_files)
        )

    def forget(self, place: str, name: str) -> None:
        """Record that a place no longer holds a workspace."""
        self._store.run("forget_workspace", place=place, root=name)


def find_stranded(store: Store) -> list[dict[str, Any]]:
    """Return the sessions whose files no live worker reaches, each with the worker that last did."""
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        for environment in commands.zrange(store.key("environments"), 0, -1):
            pipeline.hget(store.key("environment", environment), "facts")  # the stored name of the spec
        with_environment = {json.loads(spec)["session"] for spec in pipeline.execute() if spec}
        names = list(with_environment.union(commands.zrange(store.key("workspaces"), 0, -1)))
    rows = [
        json.loads(row)
        for batch in _split_into_batches(names)
        for row in store.run("find_stranded", roots=batch)
    ]
    rows.sort(key=lambda row: (row["session"] is None, row["session"], row["workspace"]))
    return [{name: row[name] for name in ("session", "profile", "worker", "workspace")} for row in rows]


def _split_into_batches(names: list[str]) -> list[list[str]]:
    return [names[start : start + BATCH_SIZE] for start in range(0, len(names), BATCH_SIZE)]


def _parse_work(names_and_work: list[str]) -> dict[str, bool]:
    pairs = zip(names_and_work[::2], names_and_work[1::2], strict=True)
    return {name: work != "measure" for name, work in pairs}
