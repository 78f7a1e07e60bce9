"""A call and those nested in it, drawn as a tree with their timings."""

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
                for receipt in event.result.calls:  # events are dropped while the broker is full
                    self._end(receipt.id, receipt.tool, receipt.status, receipt.duration)
                for nested in self._nested.values():
                    nested.status = "lost" if nested.status == "running" else nested.status

    def lines(self, call: dict[str, Any]) -> list[str]:
        """`call` is its row in the overview. Each nested call shows when it began, and how long it took."""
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
        name, status, start, span, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return [
            f"{a:{name}}  {b:{status}}  {c:>{start}}  {d:>{span}}  {e}".rstrip() for a, b, c, d, e in rows
        ]

    def _end(self, call_id: str, tool: str, status: str, duration: float) -> None:
        nested = self._nested.setdefault(call_id, _NestedCall(tool))
        nested.status, nested.duration = status, duration


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
