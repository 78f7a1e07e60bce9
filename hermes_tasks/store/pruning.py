"""Schedules the pruning of a snapshot store, and decides which of its sessions have ended."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store


class Retention(NamedTuple):
    """For how many seconds a profile keeps an unused workspace, and a snapshot that has no name."""

    workspaces: float
    snapshots: float


class PruningReport(Message):
    """What pruning and collection have found wrong with a store."""

    damaged: list[str] = []
    """A message for each of the first objects that are needed and cannot be read."""
    is_blocked: bool = False
    """Whether unused data is kept because one of those objects might need it."""


class PruningStatus(NamedTuple):
    report: PruningReport
    age_seconds: float
    """Since pruning last ran to its end or, if it never has, since it first began."""
    failure: str | None
    """Why the latest attempt did not."""

    @property
    def problems(self) -> list[str]:
        """Sentences for an operator."""
        problems = [f"{message}." for message in self.report.damaged]
        if self.report.is_blocked:
            problems.append(
                "All data that a damaged record or manifest might need is kept, even if it was deleted."
            )
        if self.failure:
            problems.append(f"The store could not be pruned. {self.failure.rstrip('.')}.")
        return problems


class SessionFacts(NamedTuple):
    """What a snapshot store has of a session. A field is None if no record gives it."""

    root: str
    profile: str | None
    generation: int | None
    time: float
    """That of the newest record."""
    retention_seconds: float | None
    has_snapshots: bool


class Review(NamedTuple):
    """What Redis says of a session that a snapshot store has."""

    verdict: Literal["ended", "deleted", "unregistered", "unlisted", "kept"]
    """`unregistered` means that Redis does not know the head, and `unlisted` that it has no summary."""
    deleted_at: float | None
    snapshot_retention_seconds: float | None
    """None if no worker has told Redis of the session's profile."""


def claim(store: Store, store_id: str, lease: str, retentions: Mapping[str, Retention]) -> bool:
    """Publish the retentions of a worker's profiles, and return whether the worker should prune now."""
    rows = [(profile, f"{it.workspaces} {it.snapshots}") for profile, it in retentions.items()]
    return bool(store.run("claim_pruning", store_id=store_id, lease=lease, retentions=rows))


def finish(store: Store, store_id: str, lease: str, outcome: PruningReport | str) -> None:
    """Give up a claim. `outcome` is the report, or the reason why there is none."""
    report, failure = (None, outcome) if isinstance(outcome, str) else (outcome.model_dump_json(), None)
    store.run("finish_pruning", store_id=store_id, lease=lease, report_json=report, failure=failure)


def read_status(store: Store, store_id: str) -> PruningStatus:
    with store.commands() as commands:
        report, completed, failure = commands.hmget(
            store.key("pruning", store_id), "report", "completed", "failure"
        )
        now = commands.time()[0]
    age = max(0, now - int(completed) // 1000) if completed else 0
    return PruningStatus(PruningReport.model_validate_json(report or "{}"), age, failure)


def review_sessions(
    store: Store, store_id: str, sessions: Sequence[SessionFacts], default_retention: float
) -> list[Review]:
    """Return a review of each session, and end those that are past their retention."""
    rows = [
        (
            it.root,
            it.profile or "",
            it.generation or "",
            round(it.time * 1000),
            it.retention_seconds or "",
            "1" if it.has_snapshots else "",
        )
        for it in sessions
    ]
    replies = store.run(
        "review_stored_sessions", store_id=store_id, default_retention=default_retention, sessions=rows
    )
    return [
        Review(verdict, deleted_ms / 1000 or None, None if seconds is None else float(seconds))
        for verdict, deleted_ms, seconds in replies
    ]
