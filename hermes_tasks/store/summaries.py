"""Lists root sessions, and records their usage. `lua/lib/summaries.lua` describes what is stored."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from hermes_tasks.common.text import replace_surrogates
from hermes_tasks.model.formats import OlderWorkersError
from hermes_tasks.model.sessions import SessionInfo, Usage
from hermes_tasks.store.connection import Store
from hermes_tasks.store.labels import encode_labels
from hermes_tasks.store.sessions import session_key

PAGE_SIZE = 100
"""The most sessions that one script handles, so that calls wait only briefly for it."""


class SessionPage(NamedTuple):
    sessions: list[SessionInfo]
    """It may be empty even though more pages follow."""
    cursor: str | None
    """Where the next page starts, or None after the last."""


class SessionIdentity(NamedTuple):
    """What a root's head must keep, so that the session can be listed after Redis has lost it."""

    profile: str
    id: str
    labels: dict[str, str]


class FoundSession(NamedTuple):
    """A root session that Redis may have no summary of. Times are Unix seconds."""

    root: str
    profile: str
    id: str
    labels: Mapping[str, str]
    last_used: float
    kept_until: float = 0
    """The end of its retention. It is used only if Redis has none for the workspace."""


def list_sessions(store: Store, profile: str | None, labels_json: str, cursor: str | None) -> SessionPage:
    """Return the next page of the sessions that have the profile and all the labels, newest first."""
    cursor, rows = store.run(
        "list_sessions", profile=profile, labels=labels_json, cursor=cursor, limit=PAGE_SIZE
    )
    sessions = [
        SessionInfo.model_construct(  # validation would refuse an id with a lone surrogate
            id=json.loads(id_json),
            profile=its_profile,
            labels=json.loads(labels or "{}"),
            last_used=datetime.fromtimestamp(int(used) / 1000, UTC),
            is_live=bool(is_live),
            usage=Usage(calls=calls, cpu_seconds=int(cpu_ms) / 1000, stored_bytes=stored_bytes),
        )
        for id_json, its_profile, labels, used, is_live, calls, cpu_ms, stored_bytes in rows
    ]
    return SessionPage(sessions, cursor)


def read_identity(store: Store, root: str) -> SessionIdentity | None:
    """Return a root's profile, whole id and labels, or None if it has no summary."""
    with store.commands() as commands:
        profile, id_json, labels = commands.hmget(store.key("summary", root), "profile", "id", "labels")
    if profile is None:
        return None
    return SessionIdentity(profile, replace_surrogates(json.loads(id_json)), json.loads(labels or "{}"))


def register_sessions(store: Store, found: Iterable[FoundSession]) -> None:
    """Have sessions listed, unless they have been deleted or have expired. This is safe to repeat.

    A session whose id is not exactly the one that it was opened with is left out, because opening or deleting
    that id would reach another session.
    """
    rows = (
        (
            it.root,
            it.profile,
            json.dumps(it.id),
            encode_labels(it.labels) if it.labels else "",
            int(it.last_used * 1000),
            int(it.kept_until * 1000),
        )
        for it in found
        if session_key(store, it.profile, it.id) == it.root
    )
    while page := list(islice(rows, PAGE_SIZE)):
        if store.run("register_sessions", found=page) == "older":
            raise OlderWorkersError


def add_stored_bytes(store: Store, root: str, byte_count: int) -> None:
    """Add what a save or a snapshot has written to a root's usage."""
    store.run("record_stored_bytes", root=root, byte_count=byte_count, replaces=False)


def set_stored_bytes(store: Store, root: str, byte_count: int) -> None:
    """Replace the stored bytes in a root's usage with a total that has been counted in the store."""
    store.run("record_stored_bytes", root=root, byte_count=byte_count, replaces=True)


def record_cpu_time(store: Store, environment_id: str, total_ms: int) -> None:
    """Add what is new in an environment's total CPU time to its session's usage. This is safe to repeat."""
    store.run("record_cpu_time", environment_id=environment_id, total_ms=total_ms)
