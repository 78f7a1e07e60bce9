"""Reads the audit trail. `lua/lib/audit.lua` writes it."""

import heapq
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from hermes_tasks.model.errors import StoreError
from hermes_tasks.model.formats import FORMAT, NewerFormatError
from hermes_tasks.store.connection import Store

PAGE_SIZE = 500
AuditEntry = dict[str, Any]


class AuditReader:
    """Reads the audit of one profile, or of all profiles merged by time.

    Each `read` continues where the last one stopped. With `skip_damaged`, a profile whose audit cannot be
    read is left out instead of raising `StoreError`.
    """

    def __init__(
        self, store: Store, profile: str | None, since: datetime | None, *, skip_damaged: bool = False
    ) -> None:
        self._skip_damaged = skip_damaged
        self._store = store
        self._profile = profile
        self._start = str(max(0, int(since.timestamp() * 1000))) if since else "-"
        self._cursors: dict[str, str] = {}

    def read(self) -> Iterator[AuditEntry]:
        with self._store.commands() as commands:
            profiles = sorted(commands.smembers(self._store.key("audited")))
        wanted = [it for it in profiles if self._profile in (None, it)]
        for profile, cursor, entry in heapq.merge(
            *map(self._read_profile, wanted), key=lambda it: it[2]["time"]
        ):
            self._cursors[profile] = f"({cursor}"  # in XRANGE, "(" excludes the entry itself
            yield entry

    def _read_profile(self, profile: str) -> Iterator[tuple[str, str, AuditEntry]]:
        start = self._cursors.get(profile, self._start)
        while True:
            try:
                with self._store.commands() as commands:
                    page = commands.xrange(self._store.key("audit", profile), start, "+", PAGE_SIZE)
            except StoreError:
                if self._skip_damaged:
                    return
                raise
            yield from ((profile, cursor, _parse_entry(profile, cursor, stored)) for cursor, stored in page)
            if len(page) < PAGE_SIZE:
                return
            start = f"({page[-1][0]}"


def _parse_entry(profile: str, cursor: str, stored: dict[str, str]) -> AuditEntry:
    if int(stored_format := stored.pop("format")) > FORMAT:
        raise NewerFormatError(f"The audit entry {cursor}", stored_format)
    time = datetime.fromtimestamp(int(cursor.partition("-")[0]) / 1000, UTC)
    parent, is_nested, _ = stored["id"].partition(".")
    return {
        "time": time.isoformat(timespec="milliseconds"),
        "profile": profile,
        **{name: value or None for name, value in stored.items()},
        "parent_id": parent if is_nested else None,
        "duration": float(stored["duration"]) if stored["duration"] else None,
    }
