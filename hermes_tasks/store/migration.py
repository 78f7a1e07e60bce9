"""The steps of the migration from an earlier format that read too much for one script.

`lua/lib/migration.lua` completes it. Until then, each worker that tries to join repeats these steps.
"""

from collections.abc import Iterator

from hermes_tasks.model.formats import FORMAT
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records
from hermes_tasks.store.sessions import session_key
from hermes_tasks.store.summaries import FoundSession, register_sessions

PAGE_SIZE = 5000


def prepare_migration(store: Store) -> dict[str, list[str]]:
    """Index the stored sessions, and return the names of the workers that have run each profile's calls.

    Only the audit has the names of stopped workers and the ids of closed sessions. After the migration, this
    does nothing.
    """
    workers: dict[str, set[str]] = {}
    last_used: dict[tuple[str, str], float] = {}
    with store.commands() as commands:
        if int(commands.hget(store.key("broker"), "migrated") or 0) >= FORMAT:
            return {}
        now = commands.time()[0]
        for profile in commands.smembers(store.key("audited")):
            after = "-"
            while entries := commands.xrange(store.key("audit", profile), after, "+", PAGE_SIZE):
                for cursor, entry in entries:
                    workers.setdefault(profile, set()).add(entry["worker"])
                    last_used[profile, entry["session"]] = int(cursor.partition("-")[0]) / 1000
                after = f"({entries[-1][0]}"
    for profile_and_id in _find_open_sessions(store):
        last_used.setdefault(profile_and_id, now)
    # The audit also names children. Redis leaves those out, since no root exists under their ids.
    found = (
        FoundSession(session_key(store, profile, name), profile, name, {}, time)
        for (profile, name), time in last_used.items()
    )
    register_sessions(store, found)
    return {profile: sorted(names - {""}) for profile, names in workers.items()}


def _find_open_sessions(store: Store) -> Iterator[tuple[str, str]]:
    """Yield the profile and id of each open root that has a workspace or a queued call."""

    def read_sessions(roots: list[str]) -> Iterator[tuple[str, str]]:
        records = read_records(store, "session", roots, "profile name")
        return ((it["profile"], it["name"]) for it in records.values())

    for roots in _read_members(store, "workspaces"):
        yield from read_sessions(roots)
    for call_ids in _read_members(store, "queued"):
        calls = read_records(store, "call", call_ids, "session")
        yield from read_sessions([it["session"] for it in calls.values()])


def _read_members(store: Store, name: str) -> Iterator[list[str]]:
    """Yield the members of a sorted set in pages. None is missed if the set changes meanwhile."""
    cursor = None
    while cursor != 0:
        with store.commands() as commands:
            cursor, page = commands.zscan(store.key(name), cursor or 0, count=PAGE_SIZE)
        yield [member for member, _ in page]
