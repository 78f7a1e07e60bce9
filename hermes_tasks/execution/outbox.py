"""A call's events and audit entries that Redis does not have yet, in order and in bounded memory."""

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
PIECE_CHARS = 64 * 1024
MAX_WAITING_EVENTS = 2000
MAX_EVENTS = 50_000
MAX_PROGRESS_BYTES = 1024 * 1024
FOLDED_CHARS = 256 * 1024
"""Up to this much output is packed together with the result, which mostly repeats it."""
BATCH_ITEMS = 200
BATCH_CHARS = 256 * 1024


@dataclass(slots=True)
class Item:
    number: int
    kind: str
    text: str
    """Output, or else JSON."""
    start: int = 0
    """The place of output in its stream."""

    def report(self) -> Report:
        data = (
            encode_output_event(self.start, self.text, with_text=True) if self.kind in STREAMS else self.text
        )
        return Report(self.number, self.kind, data)


class Remainder(NamedTuple):
    """What goes to Redis with the result."""

    reports: list[Report]
    output: dict[str, list[str]]
    has_all_output: bool


class Outbox:
    """It is not thread-safe. Whoever makes the output limits its size."""

    def __init__(self) -> None:
        self.waiting_entries = 0
        self._waiting: deque[Item] = deque()
        self._count = 0
        self._sealed = 0
        """The last number that may have reached Redis. Nothing is merged into those."""
        self._events = 0
        self._progress_bytes = 0
        self._lengths = dict.fromkeys(STREAMS, 0)
        self._sent_output: list[Item] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add_entry(self, entry: dict[str, Any]) -> None:
        self.waiting_entries += 1
        self._append(AUDIT, json.dumps(entry))

    def add_event(self, kind: str, facts: dict[str, Any]) -> bool:
        """Says whether there was room for it."""
        if kind == "output":
            text = facts["text"]
            pieces = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
            return all(self._add_output(facts["stream"], piece) for piece in pieces)
        data = replace_surrogates(json.dumps(facts, ensure_ascii=False))
        self._progress_bytes += len(data.encode())
        return self._progress_bytes <= MAX_PROGRESS_BYTES and self._append_event(kind, data)

    def batch(self) -> list[Item]:
        """Returns the oldest items. They stay until `remove` is called, so a failed write can be repeated."""
        items, size = [], 0
        for item in islice(self._waiting, BATCH_ITEMS):
            items.append(item)
            self._sealed = max(self._sealed, item.number)
            if (size := size + len(item.text)) >= BATCH_CHARS:
                break
        return items

    def remove(self, batch: list[Item]) -> None:
        for item in batch:
            self._waiting.popleft()
            self.waiting_entries -= item.kind == AUDIT
            if item.kind in STREAMS and self._is_folded:
                self._sent_output.append(item)

    def remainder(self) -> Remainder:
        """The reports have no output of their own, only its place in what is packed with the result."""
        output = _by_stream(self._sent_output if self._is_folded else ())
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
        return Remainder(reports, output, self._is_folded)

    @property
    def _is_folded(self) -> bool:
        return sum(self._lengths.values()) <= FOLDED_CHARS

    def _add_output(self, stream: str, text: str) -> bool:
        last = self._waiting[-1] if self._waiting else None
        if last and last.kind == stream and last.number > self._sealed and len(last.text) < PIECE_CHARS:
            last.text += text
        elif not self._append_event(stream, text, self._lengths[stream]):
            return False
        self._lengths[stream] += len(text)
        return True

    def _append_event(self, kind: str, text: str, start: int = 0) -> bool:
        if self._events >= MAX_EVENTS or len(self._waiting) - self.waiting_entries >= MAX_WAITING_EVENTS:
            return False
        self._events += 1
        self._append(kind, text, start)
        return True

    def _append(self, kind: str, text: str, start: int = 0) -> None:
        self._count += 1
        self._waiting.append(Item(self._count, kind, text, start))


def _by_stream(items: Sequence[Item]) -> dict[str, list[str]]:
    return {name: [it.text for it in items if it.kind == name] for name in STREAMS}
