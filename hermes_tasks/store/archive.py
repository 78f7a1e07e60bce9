"""The stored form of a call's events and of its result. `lua/lib/archive.lua` has the layout."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from hermes_tasks.common.encoded import result_chunks
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import DROPPED_NOTICE, CallError, Result, is_output_dropped
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.packing import STREAMS, pack, pack_result, unpack, unpack_result

GAP_NOTICE = "Some live events were lost, because there was no room for them. This result is complete."
MAX_MESSAGE_BYTES = 64 * 1024
StoredEvent = tuple[str, str, dict[str, Any]]
"""A cursor, a type, and the event's other fields."""
_STREAM_NAMED = {b"1": "stdout", b"2": "stderr"}


class Archive(NamedTuple):
    status: str
    outline: str
    """What is left of the result if its output is dropped."""
    packed: bytes
    message: bytes
    """The result as it is published to waiters, or nothing if it is too large for that."""
    has_all_output: bool


def build_archive(
    result: Result, output: Mapping[str, Sequence[str]] | None = None, *, has_all_output: bool = False
) -> Archive:
    """`output` has the pieces of each stream that the call's last events refer to."""
    chunks = result_chunks(result)
    first = list(islice(chunks, 2))
    message = first[0] if len(first) == 1 and len(first[0]) <= MAX_MESSAGE_BYTES else b""
    packed = pack_result(chain(first, chunks), output or {})
    return Archive(result.status, _outline(result), packed, message, has_all_output)


def encode_output_event(start: int, text: str, *, with_text: bool) -> bytes:
    """Returns an output event's data. `start` is its place in its stream, in characters."""
    return b"%d %d " % (start, len(text)) + (pack(text.encode()) if with_text else b"")


def read_entry(cursor: bytes, kind: bytes, data: bytes) -> StoredEvent:
    """Reads an entry of a stream. In format 1, the last one holds the result."""
    name = kind.decode()
    facts: dict[str, Any]
    if name in STREAMS:
        name, facts = "output", {"stream": name, "text": unpack(data.split(b" ", 2)[2]).decode()}
    elif name == "finished":
        facts = {"result": Result.model_validate_json(data)}
    elif name == "ended":
        name, facts = "finished", {"result": _ended(**json.loads(data))}
    else:
        facts = json.loads(data)
    return cursor.decode(), name, facts


def read_archive(stored: bytes, after: str | None, *, has_gap: bool) -> list[StoredEvent]:
    """Returns the events after a cursor, or without one only the last."""
    head, _, packed = stored.partition(b"\n\n")
    first, *lines = head.removesuffix(b"\n").split(b"\n")
    cursor, _, text = first.decode().partition(" ")
    outline, events = json.loads(text), []
    if not packed:
        result = _ended(**outline["ended"]) if "ended" in outline else _dropped(**outline)
    else:
        data, output = unpack_result(packed)
        result = Result.model_validate_json(data)
        events = [] if after is None else list(_events(lines, output))
    if has_gap and not is_output_dropped(result) and GAP_NOTICE not in result.notices:
        result = result.model_copy(update={"notices": [GAP_NOTICE, *result.notices]})
    events.append((cursor, "finished", {"result": result}))
    start = _position(after or "0-0")
    return [it for it in events if _position(it[0]) > start]


def _events(lines: list[bytes], output: dict[str, str]) -> Iterator[StoredEvent]:
    time, ends = 0, dict.fromkeys(STREAMS, 0)
    for line in lines:
        place, kind, data = line.split(b" ", 2)
        delay, _, sequence = place.partition(b"-")
        time += int(delay)
        cursor = f"{time}-{int(sequence or 0)}"
        if stream := _STREAM_NAMED.get(kind):
            length, _, given = data.partition(b"@")
            start = int(given or ends[stream])
            ends[stream] = start + int(length)
            yield cursor, "output", {"stream": stream, "text": output[stream][start : ends[stream]]}
        else:
            yield cursor, kind.decode(), json.loads(data)


def _position(cursor: str) -> tuple[int, ...]:
    return tuple(map(int, cursor.split("-")))


def _outline(result: Result) -> str:
    facts: dict[str, Any] = {"status": result.status, "worker": result.worker}
    if isinstance(result.value, dict) and type(code := result.value.get("exit_code")) is int:
        facts["exit_code"] = code if abs(code) < 2**31 else -1
    if result.error:
        facts["code"] = result.error.code
        if isinstance(started := result.error.details.get("started"), bool):
            facts["started"] = started
        if result.error.code in ("cancelled", "timeout") and "reason" in result.error.details:
            facts["reason"] = str(result.error.details["reason"])[:32]
    return json.dumps(facts, separators=(",", ":"))


def _dropped(
    status: Any, worker: str | None, exit_code: int | None = None, code: Any = None, **details: Any
) -> Result:
    value: dict[str, Any] = {"output_dropped": True, "error" if code else "message": DROPPED_NOTICE}
    return Result(
        status=status,
        value=value if exit_code is None else value | {"exit_code": exit_code},
        error=CallError(code=code, message=DROPPED_NOTICE, details=details) if code else None,
        notices=[DROPPED_NOTICE],
        worker=worker,
    )


def _ended(reason: str, worker: str | None, details: Any = None) -> Result:
    if reason == "overloaded":
        return limit_error(details).result()
    # After a reset, that no worker is on record proves nothing.
    result = call_error(reason, started=worker is not None or reason == "broker_reset").result()
    return result.model_copy(update={"worker": worker})
