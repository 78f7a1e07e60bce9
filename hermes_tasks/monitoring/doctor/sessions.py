"""Checks for stranded sessions, whose files no live worker can reach."""

from collections.abc import Iterator

from hermes_tasks.common.text import shorten
from hermes_tasks.monitoring.doctor.findings import STRANDED_FIX, CheckResult
from hermes_tasks.store import workspaces
from hermes_tasks.store.connection import Store

MAX_LISTED = 10


def check_stranded(store: Store) -> Iterator[CheckResult]:
    rows = workspaces.find_stranded(store)
    for row in rows[:MAX_LISTED]:
        if row["session"] is None:
            which = f"The session of the workspace {row['workspace']}"
        else:
            which = f"The session '{shorten(row['session'])}' of the profile {row['profile']}"
        where = f", which were last seen on {row['worker']}" if row["worker"] else ""
        yield CheckResult(
            "warning", f"{which} is stranded: no live worker reaches its files{where}.", STRANDED_FIX
        )
    if len(rows) > MAX_LISTED:
        message = f"{len(rows):,} sessions are stranded in all."
        yield CheckResult("warning", message, "`hermes-tasks status` lists them.")
