"""Draws a call and its nested calls as a tree, with their timings."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from hermes_tasks.common.text import escape_unprintable, shorten
from hermes_tasks.model.events import Event, Finished, NestedFinished, NestedStarted, Started


@dataclass
class _NestedCall:
    tool: str
    summary: str = ""
    began: datetime | None = None
    status: str = "running"
    duration: float | None = None


class CallTree:
    """Collects a call's nested calls from its events. It is false while there are none."""

    def __init__(self) -> None:
        self._began: datetime | None = None
        self._nested: dict[str, _NestedCall] = {}

    def __bool__(self) -> bool:
        return bool(self._nested)

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self._began = event.time
            case NestedStarted():
                self._nested[event.call_id] = _NestedCall(event.tool, event.summary, event.time)
            case NestedFinished():
                self._end(event.call_id, event.tool, event.status, event.duration)
            case Finished():
                # The receipts fill in for events that were dropped while Redis was full.
                for receipt in event.result.calls:
                    self._end(receipt.id, receipt.tool, receipt.status, receipt.duration)
                for nested in self._nested.values():
                    if nested.status == "running":
                        nested.status = "lost"

    def lines(self, call: dict[str, Any]) -> list[str]:
        """Return the tree's lines. `call` is the top-level call's row, as the `calls` command lists it."""
        rows = [
            [
                escape_unprintable(call["tool"]),
                call["status"],
                "",
                _format_duration(call["duration"]),
                f"on {call['worker']}",
            ]
        ]
        numbered = sorted((int(it.rpartition(".")[2]), nested) for it, nested in self._nested.items())
        for number, nested in numbered:
            offset = (nested.began - self._began).total_seconds() if self._began and nested.began else None
            rows.append(
                [
                    f"{'└' if number == numbered[-1][0] else '├'}─ {number} {shorten(nested.tool)}",
                    nested.status,
                    "" if offset is None else f"+{_format_duration(offset)}",
                    _format_duration(nested.duration),
                    shorten(nested.summary),
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for name, status, start, duration, summary in rows:
            timing = f"{start:>{widths[2]}}  {duration:>{widths[3]}}"
            lines.append(f"{name:{widths[0]}}  {status:{widths[1]}}  {timing}  {summary}".rstrip())
        return lines

    def _end(self, call_id: str, tool: str, status: str, duration: float) -> None:
        nested = self._nested.setdefault(call_id, _NestedCall(tool))
        nested.status, nested.duration = status, duration


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
