"""Reads what the first worker of this format needs from the data of an earlier format."""

from hermes_tasks.model.formats import FORMAT
from hermes_tasks.store.connection import Store

PAGE = 5000


def earlier_workers(store: Store) -> dict[str, list[str]]:
    """The names of the workers that have run each profile's calls, unless the broker is migrated already.

    Only the audit has them, since a worker's own record goes when it stops.
    """
    workers: dict[str, set[str]] = {}
    with store.commands() as commands:
        if int(commands.hget(store.key("broker"), "migrated") or 0) >= FORMAT:
            return {}
        for profile in commands.smembers(store.key("audited")):
            after = "-"
            while entries := commands.xrange(store.key("audit", profile), after, "+", PAGE):
                workers.setdefault(profile, set()).update(entry["worker"] for _, entry in entries)
                after = f"({entries[-1][0]}"
    return {profile: sorted(names - {""}) for profile, names in workers.items()}
