"""Prints events, tables and findings for a person to read."""

import json
from collections.abc import Sequence
from typing import Any

import click

from hermes_tasks.common.text import shorten
from hermes_tasks.model.events import (
    ApprovalAnswered,
    ApprovalRequested,
    Event,
    Finished,
    NestedFinished,
    NestedStarted,
    Output,
    Progress,
)
from hermes_tasks.model.result import DROPPED_NOTICE, Result, is_output_dropped
from hermes_tasks.monitoring.doctor.findings import STRANDED_FIX, CheckResult
from hermes_tasks.store.archive import GAP_NOTICE

_LONG_FIELDS = ("text", "reason", "refused", "store_id", "problems", "unmoved")
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


class EventPrinter:
    """Prints a call's events. Only the call's own output goes to standard output, and notes go to stderr."""

    def __init__(self, *, is_prompting: bool = False, shows_nested: bool = True) -> None:
        self._shows_nested = shows_nested
        self._is_prompting = is_prompting
        self._streamed = False
        self._stream_was_cut = False
        self._line_is_open = False

    def show(self, event: Event) -> None:
        match event:
            case Output():
                self._streamed, self._line_is_open = True, not event.text.endswith("\n")
                click.echo(event.text, nl=False, err=event.stream == "stderr", color=True)
            case NestedStarted() if self._shows_nested:
                self._print_note(f"[{_nested_call_number(event)}] {event.tool} {event.summary}")
            case NestedFinished() if self._shows_nested:
                self._print_note(
                    f"[{_nested_call_number(event)}] {event.status} in {event.duration * 1000:.0f} ms"
                )
            case ApprovalRequested() if not self._is_prompting:
                self._print_note(f"Request {event.request_id} asks approval for {event.request.text}")
            case ApprovalAnswered():
                by = f", by {event.approver}" if event.approver else ""
                self._print_note(f"Approval: {event.choice}{by}")
            case Progress():
                # Once its output has begun, the call itself reports progress only to say that live output
                # stops. A nested call, whose id has a dot, may report progress at any time.
                if self._streamed and "." not in event.call_id:
                    self._stream_was_cut = True
                self._print_note(event.message)
            case Finished():
                self._print_result(event.result)

    def _print_result(self, result: Result) -> None:
        """Print the part of the result that the events have not shown, and then its notices and error."""
        value = result.value if isinstance(result.value, dict) else {}
        if is_output_dropped(result):
            code = f", with the exit code {value['exit_code']}" if "exit_code" in value else ""
            self._print_note(f"hermes-tasks: {DROPPED_NOTICE} The status is {result.status}{code}.")
            return
        has_gap = GAP_NOTICE in result.notices
        has_process_output = "output" in value and "exit_code" in value and "session_id" not in value
        if self._stream_was_cut and has_process_output:
            # The start has been printed live, so print only what follows the truncation marker.
            click.echo(value["output"].rpartition("omitted] ...\n\n")[2].removesuffix("\n"))
        elif has_gap and has_process_output and not self._streamed:
            click.echo(value["output"].removesuffix("\n"))
        elif not has_process_output and result.status == "ok":
            # For `run_code`, print only the returned value, since its log has been printed live.
            is_run_code = isinstance(value.get("calls"), int) and "result" in value
            shown = value["result"] if is_run_code else result.value
            if shown is not None:
                click.echo(
                    shown if isinstance(shown, str) else json.dumps(shown, indent=2, ensure_ascii=False)
                )
        if has_gap or not has_process_output or result.status != "ok" or not value.get("stdout_truncated"):
            for notice in result.notices:
                self._print_note(notice)
        for proposal in result.proposals:
            self._print_note(f"Proposed as {proposal.id}, and not run: {proposal.text}")
        if result.error is not None:
            self._print_note(f"hermes-tasks: {result.error.message}")

    def _print_note(self, text: str) -> None:
        start = "\n" if self._line_is_open else ""
        self._line_is_open = False
        click.secho(start + "\n".join(shorten(line, 2000) for line in text.split("\n")), dim=True, err=True)


def _nested_call_number(event: Event) -> str:
    return event.call_id.rpartition(".")[2]


def print_status(sections: dict[str, Any]) -> None:
    for number, (title, rows) in enumerate(sections.items()):
        if number:
            click.echo()
        click.secho(title.capitalize(), bold=True)
        print_table(
            [{name: it for name, it in row.items() if name not in _LONG_FIELDS} for row in rows], "None."
        )
    if sections["stranded"]:
        click.echo(f"\n{STRANDED_FIX}")
    for store in (it for it in sections["stores"] if it["reason"]):
        click.echo(f"\nThe store of {store['worker']} is {store['state']}. {shorten(store['reason'], 1000)}.")
    for store in (it for it in sections["stores"] if it["unmoved"]):
        click.echo(
            f"\n{store['worker']} has yet to move {store['unmoved']:,} sessions from its default store."
        )
    for problem in dict.fromkeys(it for store in sections["stores"] for it in store["problems"]):
        click.echo(f"\n{shorten(problem, 1000)}")
    for request in sections["approvals"]:
        click.echo(f"\n{request['id']}: {request['text']}")
    for source in sections["sources"]:
        which = f"{source['toolset']} of {source['profile']} on {source['worker']}"
        if source["reason"]:
            click.echo(f"\n{which} is down. {source['reason']}")
        for tool, reason in source["refused"].items():
            click.echo(f"\n{which}: the tool {tool} is refused. {reason}")


def print_findings(findings: Sequence[CheckResult]) -> None:
    width = max(len(it.check) for it in findings)
    for it in findings:
        text = it.message + (f"\nFix: {it.fix}" if it.fix else "")
        status = click.style(f"{it.status:7}", fg=_COLOURS[it.status])
        click.echo(f"{status}  {it.check:{width}}  " + text.replace("\n", "\n" + " " * (width + 11)))


def print_table(rows: Sequence[dict[str, Any]], if_empty: str) -> None:
    if not rows:
        click.echo(if_empty)
        return
    cells = [
        [name.upper() for name in rows[0]],
        *([_format_cell(value) for value in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "-"
    return shorten(",".join(value) if isinstance(value, list) else str(value), 60)
