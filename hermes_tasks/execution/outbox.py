"""Buffers a call's events and audit entries until Redis has them."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from hermes_tasks.common.text import replace_surrogates
from hermes_tasks.store.archive import encode_output_event
from hermes_tasks.store.calls import Report
from hermes_tasks.store.packing import STREAMS

AUDIT = "audit"
MAX_ITEM_CHARS = 64 * 1024
MAX_WAITING_EVENTS = 2000
MAX_EVENTS = 50_000
MAX_PROGRESS_BYTES = 1024 * 1024
MAX_PACKED_OUTPUT_CHARS = 256 * 1024
"""Up to this much output is compressed together with the result, which mostly repeats it."""
MAX_BATCH_ITEMS = 200
MAX_BATCH_CHARS = 256 * 1024


@dataclass(slots=True)
class OutboxItem:
    """An event or an audit entry. `kind` is `audit`, the name of an output stream, or an event's type."""

    number: int
    kind: str
    text: str
    """The text of an output event. For any other kind it is JSON."""
    start: int = 0
    """The offset of an output event's text in its stream."""

    def report(self) -> Report:
        if self.kind not in STREAMS:
            return Report(self.number, self.kind, self.text)
        return Report(self.number, self.kind, encode_output_event(self.start, self.text, with_text=True))


class OutboxRemainder(NamedTuple):
    """What is left in the outbox when the call ends. It is stored together with the result."""

    reports: list[Report]
    output: dict[str, list[str]]
    has_all_output: bool


class Outbox:
    """A queue of reports in their original order, which merges adjacent output of the same stream.

    It limits the number of events and the size of progress events. The producer of output must limit its
    size. It is not thread-safe.
    """

    def __init__(self) -> None:
        self._inherited_lengths: dict[str, int] = {}
        self.waiting_audit_entries = 0
        self._waiting: deque[OutboxItem] = deque()
        self._count = 0
        self._last_sealed = 0
        """The number of the last item that may have reached Redis. Output is merged only into later items."""
        self._events = 0
        self._progress_bytes = 0
        self._lengths = dict.fromkeys(STREAMS, 0)
        self._sent_output: list[OutboxItem] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def skip_output(self, lengths: dict[str, int]) -> None:
        """Drop the first characters of each stream, which an earlier worker has stored."""
        self._inherited_lengths = {name: length for name, length in lengths.items() if length}

    @property
    def last_number(self) -> int:
        return self._count

    def has_item_up_to(self, number: int) -> bool:
        """Return whether an item with this number or a lower one is still waiting."""
        return bool(self._waiting) and self._waiting[0].number <= number

    def add_audit_entry(self, entry: dict[str, Any]) -> None:
        self.waiting_audit_entries += 1
        self._append(AUDIT, json.dumps(entry))

    def add_event(self, kind: str, fields: dict[str, Any]) -> bool:
        """Add an event. Return False if it was dropped, wholly or partly, for lack of room."""
        if kind == "output":
            stream, text = fields["stream"], fields["text"]
            if (known := self._inherited_lengths.get(stream, 0) - self._lengths[stream]) > 0:
                self._lengths[stream] += min(known, len(text))
                text = text[known:]
            pieces = (text[start : start + MAX_ITEM_CHARS] for start in range(0, len(text), MAX_ITEM_CHARS))
            return all(self._add_output(stream, piece) for piece in pieces)
        data = replace_surrogates(json.dumps(fields, ensure_ascii=False))
        self._progress_bytes += len(data.encode())
        return self._progress_bytes <= MAX_PROGRESS_BYTES and self._append_event(kind, data)

    def batch(self) -> list[OutboxItem]:
        """Return the oldest items. They stay until `remove` is called, so a failed write can be repeated."""
        items, size = [], 0
        for item in islice(self._waiting, MAX_BATCH_ITEMS):
            items.append(item)
            self._last_sealed = max(self._last_sealed, item.number)
            if (size := size + len(item.text)) >= MAX_BATCH_CHARS:
                break
        return items

    def remove(self, batch: list[OutboxItem]) -> None:
        for item in batch:
            self._waiting.popleft()
            if item.kind == AUDIT:
                self.waiting_audit_entries -= 1
            if item.kind in STREAMS and self._packs_all_output:
                self._sent_output.append(item)

    def remainder(self) -> OutboxRemainder:
        """Return what has not been sent. Its reports refer to their text by position in `output`."""
        output = _by_stream(self._sent_output if self._packs_all_output else ())
        lengths = {name: sum(map(len, pieces)) for name, pieces in output.items()}
        reports = []
        for item in self._waiting:
            if item.kind in STREAMS:
                data = encode_output_event(lengths[item.kind], item.text, with_text=False)
                reports.append(Report(item.number, item.kind, data))
                output[item.kind].append(item.text)
                lengths[item.kind] += len(item.text)
            else:
                reports.append(item.report())
        return OutboxRemainder(reports, output, self._packs_all_output)

    @property
    def _packs_all_output(self) -> bool:
        return not self._inherited_lengths and sum(self._lengths.values()) <= MAX_PACKED_OUTPUT_CHARS

    def _add_output(self, stream: str, text: str) -> bool:
        last = self._waiting[-1] if self._waiting else None
        if (
            last
            and last.kind == stream
            and last.number > self._last_sealed
            and len(last.text) < MAX_ITEM_CHARS
        ):
            last.text += text
        elif not self._append_event(stream, text, self._lengths[stream]):
            return False
        self._lengths[stream] += len(text)
        return True

    def _append_event(self, kind: str, text: str, start: int = 0) -> bool:
        if (
            self._events >= MAX_EVENTS
            or len(self._waiting) - self.waiting_audit_entries >= MAX_WAITING_EVENTS
        ):
            return False
        self._events += 1
        self._append(kind, text, start)
        return True

    def _append(self, kind: str, text: str, start: int = 0) -> None:
        self._count += 1
        self._waiting.append(OutboxItem(self._count, kind, text, start))


def _by_stream(items: Sequence[OutboxItem]) -> dict[str, list[str]]:
    return {name: [it.text for it in items if it.kind == name] for name in STREAMS}
