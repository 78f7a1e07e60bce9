"""Reading events and results. Each read that finds nothing leaves a channel on which to ring the reader."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from hermes_tasks.model.events import EVENT_TYPES, Event, Finished, Unknown
from hermes_tasks.model.result import Result
from hermes_tasks.store.archive import read_archive, read_entry
from hermes_tasks.store.connection import Store

FIRST_CURSOR = "0-0"


@dataclass(frozen=True)
class EventPage:
    state: Literal["unfinished", "done", "gone"]
    events: list[Event]
    seconds_left: float | None = None
    """Until a queued call's deadline."""
    result: Result | None = None


def result_topic(store: Store, call_id: str) -> str:
    return store.key("call", call_id)


def call_topic(store: Store, call_id: str) -> str:
    return store.key("call", call_id, "events")


def session_topic(store: Store, session: str) -> str:
    return store.key("session", session, "events")


def read_result(store: Store, call_id: str, channel: str) -> EventPage:
    return _reading(call_id, None, *store.run("read_result", call_id, channel, is_binary=True))


def read_call_events(store: Store, call_id: str, channel: str, after: str) -> EventPage:
    return _reading(call_id, after, *store.run("read_call_events", call_id, channel, after, is_binary=True))


def read_session_events(store: Store, session: str, token: str, channel: str, after: str) -> EventPage:
    reply = store.run("read_session_events", session, token, channel, after, is_binary=True)
    return _reading("", after, *reply)


def _reading(
    call_id: str,
    after: str | None,
    state: Any,
    entries: Any = (),
    left: int | None = None,
    stored: bytes | None = None,
    has_gap: object = None,
) -> EventPage:
    """Without `after`, only the result is wanted."""
    found = [read_entry(cursor, kind, data) for cursor, (_, kind, _, data) in entries]
    if stored is not None:
        found += read_archive(stored, after, has_gap=bool(has_gap))
    events = [_event(call_id, *it) for it in found]
    result = events[-1].result if events and isinstance(events[-1], Finished) else None
    return EventPage(state.decode(), events, None if left is None else left / 1000, result)


def _event(call_id: str, cursor: str, kind: str, facts: dict[str, Any]) -> Event:
    time = datetime.fromtimestamp(int(cursor.partition("-")[0]) / 1000, UTC)
    facts = {"call_id": call_id, **facts, "type": kind, "time": time, "cursor": cursor}
    return EVENT_TYPES.get(kind, Unknown)(**facts)
