"""Encodes a call's result and events for Redis, and decodes them. `lua/lib/archive.lua` has the layout."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from hermes_tasks.common.encoded import result_chunks
from hermes_tasks.model.reasons import call_error, refusal_error
from hermes_tasks.model.result import DROPPED_NOTICE, CallError, Result, is_output_dropped
from hermes_tasks.store.approvals import HandBack
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.packing import STREAMS, pack, pack_result, unpack, unpack_result

GAP_NOTICE = "Some live events were lost, because there was no room for them. This result is complete."
MAX_MESSAGE_BYTES = 64 * 1024
"""A result up to this size is published to its waiters, which saves them a read."""
StoredEvent = tuple[str, str, dict[str, Any]]
"""A cursor, a type, and the event's other fields."""
_STREAM_BY_KIND = {b"1": "stdout", b"2": "stderr"}


class Archive(NamedTuple):
    """A result in the form in which it is sent to Redis."""

    status: str
    outline: str
    """The few fields, as JSON, that are kept if the result's output is dropped."""
    packed: bytes
    message: bytes
    """The result as it is published to waiters. It is empty if the result is too large for that."""
    has_all_output: bool
    """Whether `packed` has all of the live output, so that the call's stream can be deleted."""


def build_archive(
    result: Result, output: Mapping[str, Sequence[str]] | None = None, *, has_all_output: bool = False
) -> Archive:
    """Pack a result. `output` has the pieces of stdout and stderr that the archived events refer to."""
    chunks = result_chunks(result)
    first = list(islice(chunks, 2))
    message = first[0] if len(first) == 1 and len(first[0]) <= MAX_MESSAGE_BYTES else b""
    packed = pack_result(chain(first, chunks), output or {})
    return Archive(result.status, _build_outline(result), packed, message, has_all_output)


def encode_output_event(start: int, text: str, *, with_text: bool) -> bytes:
    """Return an output event's data. `start` is the text's offset in its stream, in characters.

    An event that comes with the result needs no text, since the archive has that.
    """
    return b"%d %d " % (start, len(text)) + (pack(text.encode()) if with_text else b"")


def read_entry(cursor: bytes, kind: bytes, data: bytes) -> StoredEvent:
    """Decode a stream entry. The last entry has the result if the call is of format 1, or was aborted."""
    name = kind.decode()
    fields: dict[str, Any]
    if name in STREAMS:
        name, fields = "output", {"stream": name, "text": unpack(data.split(b" ", 2)[2]).decode()}
    elif name == "finished":
        fields = {"result": Result.model_validate_json(data)}
    elif name == "ended":
        name, fields = "finished", {"result": _build_ended_result(**json.loads(data))}
    else:
        fields = json.loads(data)
    return cursor.decode(), name, fields


def read_archive(stored: bytes, after: str | None, *, has_gap: bool) -> list[StoredEvent]:
    """Return an archive's events after a cursor. Without a cursor, return only the `finished` event."""
    head, _, packed = stored.partition(b"\n\n")
    first, *lines = head.removesuffix(b"\n").split(b"\n")
    cursor, _, text = first.decode().partition(" ")
    outline, events = json.loads(text), []
    if packed:
        data, output = unpack_result(packed)
        result = Result.model_validate_json(data)
        events = [] if after is None else list(_parse_events(lines, output))
    elif "ended" in outline:
        result = _build_ended_result(**outline["ended"])
    else:
        result = _build_dropped_result(**outline)
    if has_gap and not is_output_dropped(result) and GAP_NOTICE not in result.notices:
        result = result.model_copy(update={"notices": [GAP_NOTICE, *result.notices]})
    events.append((cursor, "finished", {"result": result}))
    start = _parse_cursor(after or "0-0")
    return [it for it in events if _parse_cursor(it[0]) > start]


def _parse_events(lines: list[bytes], output: dict[str, str]) -> Iterator[StoredEvent]:
    time, ends = 0, dict.fromkeys(STREAMS, 0)
    for line in lines:
        position, kind, data = line.split(b" ", 2)
        delay, _, sequence = position.partition(b"-")
        time += int(delay)
        cursor = f"{time}-{int(sequence or 0)}"
        if stream := _STREAM_BY_KIND.get(kind):
            length, _, explicit_start = data.partition(b"@")
            start = int(explicit_start or ends[stream])
            ends[stream] = start + int(length)
            yield cursor, "output", {"stream": stream, "text": output[stream][start : ends[stream]]}
        else:
            yield cursor, kind.decode(), json.loads(data)


def _parse_cursor(cursor: str) -> tuple[int, ...]:
    return tuple(map(int, cursor.split("-")))


def _build_outline(result: Result) -> str:
    fields: dict[str, Any] = {"status": result.status, "worker": result.worker}
    if isinstance(result.value, dict) and type(code := result.value.get("exit_code")) is int:
        fields["exit_code"] = code if abs(code) < 2**31 else -1
    if result.error:
        fields["code"] = result.error.code
        if isinstance(started := result.error.details.get("started"), bool):
            fields["started"] = started
        if result.error.code in ("cancelled", "timeout") and "reason" in result.error.details:
            fields["reason"] = str(result.error.details["reason"])[:32]
    return json.dumps(fields, separators=(",", ":"))


def _build_dropped_result(
    status: Any, worker: str | None, exit_code: int | None = None, code: Any = None, **details: Any
) -> Result:
    """Return the result of a call whose output has been dropped. The parameters are its outline's fields."""
    value: dict[str, Any] = {"output_dropped": True, "error" if code else "message": DROPPED_NOTICE}
    return Result(
        status=status,
        value=value if exit_code is None else value | {"exit_code": exit_code},
        error=CallError(code=code, message=DROPPED_NOTICE, details=details) if code else None,
        notices=[DROPPED_NOTICE],
        worker=worker,
    )


def _build_ended_result(
    reason: str, worker: str | None, details: Any = None, handed_back: str = ""
) -> Result:
    """Return the result of a call that a script ended. The parameters are the fields that it stored."""
    if reason == "overloaded":
        return limit_error(details).result()
    if handed_back:
        return _build_handed_back_result(reason, worker, HandBack.model_validate_json(handed_back))
    # After a reset the call may have started even though no worker is on record, since its claim may be lost.
    result = call_error(reason, started=worker is not None or reason == "broker_reset").result()
    return result.model_copy(update={"worker": worker})


def _build_handed_back_result(reason: Any, worker: str | None, call: HandBack) -> Result:
    """Return the result that a worker would have given a call that was ended while it awaited approval."""
    if reason in ("approval_denied", "approval_timeout"):
        result = refusal_error(reason, call.reasons).result(call.failure_value | call.denial_value)
    else:
        result = call_error(reason, started=reason == "broker_reset").result(call.failure_value)
    return result.model_copy(update={"worker": worker, "notices": call.notices})
