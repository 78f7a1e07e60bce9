"""Reads what `lua/lib/migration.lua` needs to know about the workers of an earlier format."""

from hermes_tasks.model.formats import FORMAT
from hermes_tasks.store.connection import Store

PAGE_SIZE = 5000


def earlier_workers(store: Store) -> dict[str, list[str]]:
    """Return the names of the workers that have run each profile's calls, or nothing after the migration.

    Only the audit has these names, since a worker's own record is deleted when it stops.
    """
    workers: dict[str, set[str]] = {}
    with store.commands() as commands:
        if int(commands.hget(store.key("broker"), "migrated") or 0) >= FORMAT:
            return {}
        for profile in commands.smembers(store.key("audited")):
            after = "-"
            while entries := commands.xrange(store.key("audit", profile), after, "+", PAGE_SIZE):
                workers.setdefault(profile, set()).update(entry["worker"] for _, entry in entries)
                after = f"({entries[-1][0]}"
    return {profile: sorted(names - {""}) for profile, names in workers.items()}
