"""Reads a call's result, and the events of a call or a session.

Each read takes the client's channel. If there is nothing to read yet, Redis publishes the matching topic on
that channel, once, when there is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from hermes_tasks.model.events import EVENT_TYPES, Event, Finished, Unknown
from hermes_tasks.model.result import Result
from hermes_tasks.store.archive import read_archive, read_entry
from hermes_tasks.store.connection import Store

FIRST_CURSOR = "0-0"


@dataclass(frozen=True)
class EventPage:
    """The events that one read returned, and whether more can come."""

    state: Literal["unfinished", "done", "gone"]
    events: list[Event]
    seconds_left: float | None = None
    """The time until a queued call's deadline."""
    result: Result | None = None


class _Reply(NamedTuple):
    """The reply of the three scripts that read events. They leave out trailing items that do not apply."""

    state: Any
    stream_entries: Sequence[Any] = ()
    milliseconds_left: int | None = None
    archive: bytes | None = None
    has_gap: bytes | None = None


def result_topic(store: Store, call_id: str) -> str:
    return store.key("call", call_id)


def call_topic(store: Store, call_id: str) -> str:
    return store.key("call", call_id, "events")


def session_topic(store: Store, session: str) -> str:
    return store.key("session", session, "events")


def read_result(store: Store, call_id: str, channel: str) -> EventPage:
    reply = store.run("read_result", call_id=call_id, channel=channel, is_binary=True)
    return _parse_page(_Reply(*reply), call_id, after=None)


def read_call_events(store: Store, call_id: str, channel: str, after: str) -> EventPage:
    reply = store.run("read_call_events", call_id=call_id, channel=channel, after=after, is_binary=True)
    return _parse_page(_Reply(*reply), call_id, after)


def read_session_events(store: Store, session: str, token: str, channel: str, after: str) -> EventPage:
    reply = store.run(
        "read_session_events", session_key=session, token=token, channel=channel, after=after, is_binary=True
    )
    return _parse_page(_Reply(*reply), "", after)


def _parse_page(reply: _Reply, call_id: str, after: str | None) -> EventPage:
    """Without `after`, only the result is read from the archive."""
    stored = [read_entry(cursor, kind, data) for cursor, (_, kind, _, data) in reply.stream_entries]
    if reply.archive is not None:
        stored += read_archive(reply.archive, after, has_gap=bool(reply.has_gap))
    events = [_build_event(call_id, *event) for event in stored]
    result = events[-1].result if events and isinstance(events[-1], Finished) else None
    seconds_left = None if reply.milliseconds_left is None else reply.milliseconds_left / 1000
    return EventPage(reply.state.decode(), events, seconds_left, result)


def _build_event(call_id: str, cursor: str, kind: str, fields: dict[str, Any]) -> Event:
    time = datetime.fromtimestamp(int(cursor.partition("-")[0]) / 1000, UTC)
    fields = {"call_id": call_id, **fields, "type": kind, "time": time, "cursor": cursor}
    return EVENT_TYPES.get(kind, Unknown)(**fields)
