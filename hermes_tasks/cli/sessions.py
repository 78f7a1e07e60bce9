"""The `sessions` command, which lists sessions with their labels and usage."""

import json
from typing import TYPE_CHECKING, Any

import click

from hermes_tasks.cli import options

if TYPE_CHECKING:
    from hermes_tasks.model.sessions import SessionInfo


def _parse_labels(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in given:
        name, has_value, value = text.partition("=")
        if not has_value:
            raise click.BadParameter("Give a name and a value, as in user=u17.")
        if labels.setdefault(name, value) != value:
            raise click.BadParameter("A session has only one value for each name.")
    return labels


@click.command()
@click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    callback=_parse_labels,
    help="Only sessions with this label. If repeated, with all of them.",
)
@click.option("--profile", metavar="NAME", help="Only this profile's sessions.")
@options.as_json
@options.broker_options
def sessions(
    labels: dict[str, str], profile: str | None, as_json: bool, broker: str | None, namespace: str
) -> None:
    """List open and closed sessions, newest first, with their labels and usage."""
    from hermes_tasks import Client
    from hermes_tasks.cli.printing import print_table

    with Client(broker, namespace=namespace) as client:
        found = client.sessions(profile=profile, labels=labels)
        if as_json:
            click.echo(
                json.dumps([it.model_dump() | {"last_used": it.last_used.isoformat()} for it in found])
            )
        else:
            print_table(list(map(_to_row, found)), "No sessions.")


def _to_row(info: "SessionInfo") -> dict[str, Any]:
    return {
        "id": info.id,
        "profile": info.profile,
        "last_used": info.last_used.isoformat(timespec="seconds"),
        "live": info.is_live,
        **info.usage.model_dump(),
        "labels": [f"{name}={value}" for name, value in info.labels.items()] or None,
    }
