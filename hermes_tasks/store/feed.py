"""Each call's changes of state, read from what is stored anyway, so that watching costs a call nothing."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from hermes_tasks.broker.messages import TASK_NAMES
from hermes_tasks.store import fleet_status
from hermes_tasks.store.audit import AuditEntry, AuditReader
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

BATCH_SIZE = 500
_UNAUDITED_IN_FORMAT_1 = ("info", "close", "close_children")
_FIELDS = "state is_unaudited operation status task tool profile worker created started finished"


class CallChange(NamedTuple):
    """It has nothing of a call's arguments or output. Times are in seconds."""

    id: str
    status: str
    """`queued`, `running`, or a result's."""
    task: str
    tool: str
    profile: str
    created: float
    started: float | None = None
    finished: float | None = None
    worker: str | None = None
    code: str | None = None
    parent_id: str | None = None


class CallFeed:
    """Ends come from the audit trail, which the script that ends a call writes, whatever the cause."""

    def __init__(self, store: Store, since: datetime, unfinished: Iterable[CallChange] = ()) -> None:
        self._store = store
        self._trail = AuditReader(store, None, since, skip_damaged=True)
        self._unfinished = {it.id: it for it in unfinished}
        self._ends: list[AuditEntry] = []
        """Read from the trail and not yet given, which an outage must not lose."""

    def read(self) -> Iterator[CallChange]:
        """What has changed since the last reading. A nested call is given only once it has ended."""
        # In this order, a call that has left the unfinished ones has its end in the part of the trail read.
        states = fleet_status.unfinished_calls(self._store)
        yield from self._ended()
        known = {call_id: it.status for call_id, it in self._unfinished.items()}
        moved = [it for it in states | known if states.get(it) != known.get(it)]
        records = read_records(self._store, "call", moved, _FIELDS)
        for call_id in moved:
            record, before = records.get(call_id), self._unfinished.pop(call_id, None)
            if record is None:
                if before is not None:
                    yield before._replace(status="lost", code="broker_reset", finished=time.time())
            elif before or (record["state"] != "done" and _is_audited(record)):
                # One that has only just ended is left for the trail, which knows more.
                if record["state"] == "done" and before and call_id in states:
                    self._unfinished[call_id] = before
                    continue
                change = _from_record(call_id, record)
                if record["state"] != "done":
                    self._unfinished[call_id] = change
                if change != before:
                    yield change

    def _ended(self) -> Iterator[CallChange]:
        ends = (entry for entry in self._trail.read() if entry["phase"] == "end")
        while True:
            for entry in islice(ends, BATCH_SIZE):
                self._ends.append(entry)
            if not self._ends:
                return
            ids = [it["id"] for it in self._ends if not it["parent_id"]]
            records = read_records(self._store, "call", ids, _FIELDS)
            batch, self._ends = self._ends, []
            for entry in batch:
                self._unfinished.pop(entry["id"], None)
                yield _from_trail(entry, records.get(entry["id"], {}))


def _is_audited(record: dict[str, Any]) -> bool:
    """Return whether an unfinished call will appear in the audit. `lua/lib/finish.lua` has the same rule."""
    if record["format"] == "1":
        return record["operation"] not in _UNAUDITED_IN_FORMAT_1
    return not record["is_unaudited"]


def _from_record(call_id: str, record: dict[str, Any]) -> CallChange:
    started, finished = (record[it] and int(record[it]) / 1000 for it in ("started", "finished"))
    facts = {name: record[name] for name in ("task", "tool", "profile", "worker")}
    status, created = record["status"] or record["state"], int(record["created"]) / 1000
    return CallChange(call_id, status, created=created, started=started, finished=finished, **facts)


def _from_trail(entry: AuditEntry, record: dict[str, Any]) -> CallChange:
    finished = datetime.fromisoformat(entry["time"]).timestamp()
    began = finished - (entry["duration"] or 0)
    return CallChange(
        task=entry["tool"] if entry["tool"] in TASK_NAMES else "call_tool",
        tool=entry["tool"] or "",
        created=int(record["created"]) / 1000 if record else began,
        started=began if entry["worker"] else None,
        finished=finished,
        **{name: entry[name] for name in ("id", "status", "profile", "worker", "code", "parent_id")},
    )
