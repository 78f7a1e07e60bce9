"""The records of workspaces. `lua/lib/placement.lua` and `lua/scripts/workspaces.lua` have the rules."""

import json
from typing import Any, NamedTuple

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store

BATCH_SIZE = 500
"""How many workspaces one script looks at, so that none holds Redis up for long."""


class PlaceReporter(Message):
    """How a place was reached, to be stored with each workspace that is found there."""

    worker: str
    backend: str
    destination: str
    retention_seconds: float


class WorkspaceWork(NamedTuple):
    must_list: bool
    urgent: dict[str, bool]
    """The workspaces that someone waits for, each with whether it is to be removed or else measured."""
    other: dict[str, bool]


class WorkspaceStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    def report(self, place: str, reporter: PlaceReporter, names: list[str]) -> list[str]:
        """Records all the workspaces that a place holds, and gives those that are past their retention."""
        overdue: list[str] = []
        for start in range(0, len(names), BATCH_SIZE):
            batch = json.dumps(names[start : start + BATCH_SIZE])
            overdue += self._step("report", place, reporter.model_dump_json(), batch)
        self._step("end_listing", place, "complete")
        return overdue

    def record_listing_failure(self, place: str) -> None:
        self._step("end_listing", place, "failed")

    def is_overdue(self, name: str) -> bool:
        return bool(self._step("is_overdue", name))

    def pending_work(self, place: str) -> WorkspaceWork:
        must_list, *lists = self._step("work", place)
        urgent, other = (
            {name: asked != "measure" for name, asked in zip(it[::2], it[1::2], strict=True)} for it in lists
        )
        return WorkspaceWork(bool(must_list), urgent, other)

    def pending_removal(self, place: str, name: str) -> str | None:
        """If the workspace is to be removed there, gives its last environment's id or an empty text."""
        with self._store.commands() as commands:
            asked = commands.hget(self._store.key("place", place, "work"), name) or ""
        work, _, environment = asked.partition(" ")
        return environment if work == "remove" else None

    def record_modified(self, place: str, name: str, modified: float | None) -> None:
        self._step("measured", place, name, "" if modified is None else repr(modified))

    def record_has_files(self, place: str, name: str, has_files: bool) -> None:
        self._step("note_files", place, name, str(int(has_files)))

    def forget(self, place: str, name: str) -> None:
        self._step("forget", place, name)

    def _step(self, name: str, *arguments: str) -> Any:
        return self._store.run("workspaces", name, *arguments)


def find_stranded(store: Store) -> list[dict[str, Any]]:
    """The sessions whose files no live worker reaches, each with the worker that last did."""
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        for environment in commands.zrange(store.key("environments"), 0, -1):
            pipeline.hget(store.key("environment", environment), "facts")
        with_environment = {json.loads(facts)["session"] for facts in pipeline.execute() if facts}
        names = list(with_environment.union(commands.zrange(store.key("workspaces"), 0, -1)))
    batches = (
        store.run("find_stranded", *names[it : it + BATCH_SIZE]) for it in range(0, len(names), BATCH_SIZE)
    )
    rows = [json.loads(row) for batch in batches for row in batch]
    rows.sort(key=lambda it: (it["session"] is None, it["session"], it["workspace"]))
    return [{name: row[name] for name in ("session", "profile", "worker", "workspace")} for row in rows]
