"""Follows the state of every call for Flower, by reading only what is stored anyway."""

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
_FIELDS = (
    "state is_unaudited operation status task tool profile worker created started finished name root_name"
)


class CallChange(NamedTuple):
    """A call's new state, without its arguments or output. Times are Unix times in seconds."""

    id: str
    status: str
    """`queued`, `running`, or the status of its result."""
    task: str
    tool: str
    profile: str
    created: float
    started: float | None = None
    finished: float | None = None
    worker: str | None = None
    code: str | None = None
    parent_id: str | None = None
    session: str | None = None
    """The id of the root session."""
    child: str | None = None
    """The id of the child session that made the call, if the root did not."""


class CallFeed:
    """Reports calls as they are queued, start and end.

    The ends come from the audit, which has them whatever ended the call. `unfinished` has the calls that an
    earlier feed left unfinished.
    """

    def __init__(self, store: Store, since: datetime, unfinished: Iterable[CallChange] = ()) -> None:
        self._store = store
        self._audit = AuditReader(store, None, since, skip_damaged=True)
        self._unfinished = {it.id: it for it in unfinished}
        self._pending_ends: list[AuditEntry] = []
        """Entries that have been read from the audit and not yet yielded. An outage must not lose them."""

    def read(self) -> Iterator[CallChange]:
        """Yield the changes since the last read. A nested call appears only when it has ended."""
        # The audit is read second, so that it has the end of every call that is no longer in `states`.
        states = fleet_status.unfinished_calls(self._store)
        yield from self._read_ends()
        known = {call_id: it.status for call_id, it in self._unfinished.items()}
        changed = [it for it in states | known if states.get(it) != known.get(it)]
        records = read_records(self._store, "call", changed, _FIELDS)
        for call_id in changed:
            record, before = records.get(call_id), self._unfinished.pop(call_id, None)
            if record is None:
                if before is not None:
                    yield before._replace(status="lost", code="broker_reset", finished=time.time())
            elif before or (record["state"] != "done" and _is_audited(record)):
                # A call that has only just ended is left for the audit, which has more detail.
                if record["state"] == "done" and before and call_id in states:
                    self._unfinished[call_id] = before
                    continue
                change = _change_from_record(call_id, record)
                if record["state"] != "done":
                    self._unfinished[call_id] = change
                if change != before:
                    yield change

    def _read_ends(self) -> Iterator[CallChange]:
        ends = (entry for entry in self._audit.read() if entry["phase"] == "end")
        while True:
            for entry in islice(ends, BATCH_SIZE):  # one by one, since reading may fail halfway
                self._pending_ends.append(entry)
            if not self._pending_ends:
                return
            ids = list({it["parent_id"] or it["id"] for it in self._pending_ends})
            records = read_records(self._store, "call", ids, _FIELDS)
            batch, self._pending_ends = self._pending_ends, []
            for entry in batch:
                self._unfinished.pop(entry["id"], None)
                yield _change_from_audit(entry, records.get(entry["parent_id"] or entry["id"], {}))


def _is_audited(record: dict[str, Any]) -> bool:
    """Return whether an unfinished call will appear in the audit. `lua/lib/finish.lua` has the same rule."""
    if record["format"] == "1":
        return record["operation"] not in _UNAUDITED_IN_FORMAT_1
    return not record["is_unaudited"]


def _change_from_record(call_id: str, record: dict[str, Any]) -> CallChange:
    started = int(record["started"]) / 1000 if record["started"] else None
    finished = int(record["finished"]) / 1000 if record["finished"] else None
    fields = {name: record[name] for name in ("task", "tool", "profile", "worker")}
    fields |= _name_sessions(record["name"], record["root_name"])
    status, created = fleet_status.describe_status(record), int(record["created"]) / 1000
    return CallChange(call_id, status, created=created, started=started, finished=finished, **fields)


def _change_from_audit(entry: AuditEntry, record: dict[str, Any]) -> CallChange:
    """`record` is that of the top-level call. It is empty if it has expired or been deleted."""
    finished = datetime.fromisoformat(entry["time"]).timestamp()
    began = finished - (entry["duration"] or 0)
    return CallChange(
        task=entry["tool"] if entry["tool"] in TASK_NAMES else "call_tool",
        tool=entry["tool"] or "",
        created=int(record["created"]) / 1000 if record and not entry["parent_id"] else began,
        started=began if entry["worker"] else None,
        finished=finished,
        **{name: entry[name] for name in ("id", "status", "profile", "worker", "code", "parent_id")},
        **_name_sessions(entry["session"], record.get("root_name")),
    )


def _name_sessions(caller: str | None, root: str | None) -> dict[str, Any]:
    return {"session": caller} if root is None else {"session": root, "child": caller}
