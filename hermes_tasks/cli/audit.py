"""The `audit` command, which prints and filters the audit trail."""

import json
import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from hermes_tasks.cli import options
from hermes_tasks.common.timings import TIMINGS

if TYPE_CHECKING:
    from hermes_tasks.store.audit import AuditEntry, AuditReader

_POLL_INTERVAL = 0.25
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _parse_time(_context: object, _option: object, text: str | None) -> datetime | None:
    """Parse `--since`, which is an age such as `2h` or an ISO date and time."""
    if text and (ago := re.fullmatch(r"(\d{1,5}) ?([smhd])", text)):
        return datetime.now().astimezone() - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
    try:
        return datetime.fromisoformat(text).astimezone() if text else None
    except (ValueError, OverflowError):
        raise click.BadParameter("Write it as 15m, 2h, 7d or 2026-01-31T09:00.") from None


@click.command()
@click.option("--profile", metavar="NAME", envvar="HERMES_TASKS_PROFILE", help="Only this profile's.")
@click.option("--session", metavar="ID", help="Only this session's.")
@click.option("--call", metavar="ID", help="Only this call and those nested in it.")
@click.option("--tool", metavar="GLOB", help="Only these tools.")
@click.option("--decision", type=click.Choice(["allow", "ask", "approve", "propose", "deny"]))
@click.option(
    "--status", type=click.Choice(["ok", "error", "denied", "proposed", "cancelled", "timeout", "lost"])
)
@click.option("--since", metavar="WHEN", callback=_parse_time, help="Such as 2h, or 2026-01-31T09:00.")
@click.option("--follow", "-f", is_flag=True, help="Go on showing new entries.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@options.broker_options
def audit(
    profile: str | None,
    since: datetime | None,
    follow: bool,
    as_json: bool,
    broker: str | None,
    namespace: str,
    **filters: Any,
) -> None:
    """Show each call's start and end, oldest first."""
    from hermes_tasks.store.audit import AuditReader

    with options.open_store(broker, namespace) as store:
        reader = AuditReader(store, profile, since)
        for entry in _follow(reader) if follow else reader.read():
            if _matches(entry, **filters):
                click.echo(json.dumps(entry) if as_json else _format_entry(entry))


def _follow(reader: "AuditReader") -> Iterator["AuditEntry"]:
    """Yield entries as they are written. After one successful read, tolerate a short outage of Redis."""
    from hermes_tasks.model.errors import BrokerUnavailableError

    deadline = 0.0
    while True:
        try:
            yield from reader.read()
            deadline = time.monotonic() + TIMINGS.outage_timeout
        except BrokerUnavailableError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_INTERVAL)


def _matches(
    entry: "AuditEntry", call: str | None, tool: str | None, session: str | None, **exact: str | None
) -> bool:
    from hermes_tasks.common.text import shorten

    return (
        (call is None or call in (entry["id"], entry["parent_id"]))
        and (tool is None or fnmatchcase(entry["tool"] or "", tool))
        and (session is None or shorten(session, 200) == (entry["session"] or ""))
        and all(wanted in (None, entry[name]) for name, wanted in exact.items())
    )


def _format_entry(entry: "AuditEntry") -> str:
    words = [entry["time"], entry["id"], f"{entry['profile']}/{entry['session']}", entry["phase"]]
    words += [entry["tool"], entry["decision"]]
    if entry["approver"]:
        words.append(f"by {entry['approver']}")
    words.append(entry["code"] or entry["status"])
    if entry["phase"] == "end":
        words.append(f"{entry['duration'] or 0:.3f}s")
    words.append(entry["summary"])
    return " ".join(filter(None, words))
