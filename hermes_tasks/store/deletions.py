"""Follows the log of deleted sessions for a snapshot store. `lua/lib/deletions.lua` describes the log."""

from typing import NamedTuple

from hermes_tasks.store.connection import Store


class LoggedDeletion(NamedTuple):
    """An entry of the log."""

    id: str
    root: str
    time: float
    stores: list[str]
    """The ids of the stores that were known to have something of the session."""
    only_if_found: bool
    """Whether Redis did not know the session. It then counts as deleted only if a store has it."""


def take(store: Store, lease: str, store_id: str) -> list[LoggedDeletion]:
    """Return the next deletions that a snapshot store must be told of. Call `finish` afterwards."""
    return [
        LoggedDeletion(entry_id, root, int(time) / 1000, stores.split(), bool(only_if_found))
        for entry_id, fields in store.run("take_deletions", lease=lease, store=store_id)
        for root, time, stores, only_if_found in [fields[1::2]]
    ]


def finish(store: Store, store_id: str, last_id: str | None, found: list[LoggedDeletion]) -> None:
    """Record that a snapshot store knows of all deletions up to one, and which unknown sessions it had."""
    sessions = [(it.root, round(it.time * 1000)) for it in found]
    store.run("finish_deletions", store=store_id, last=last_id, found=sessions)


def read_time(store: Store, root: str) -> float | None:
    """Return when a root was last deleted, if Redis remembers that."""
    with store.commands() as commands:
        milliseconds = commands.get(store.key("deleted", root))
    return None if milliseconds is None else int(milliseconds) / 1000
