"""The commands `snapshot`, `snapshots`, `changes`, `restore` and `fork`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import USAGE_ERROR, exit_code, interrupt_on_signals

if TYPE_CHECKING:
    from hermes_tasks import Session, Snapshot

_common_options = options.combine(
    click.option("--session", metavar="ID", required=True, help="The session, open or closed."),
    options.profile,
    options.as_json,
    options.broker_options,
)


@click.command()
@click.argument("name", required=False)
@_common_options
def snapshot(name: str | None, as_json: bool, **settings: Any) -> None:
    """Take a snapshot of a session's files, and print its id.

    With a NAME, it is kept for as long as the session.
    """
    with _open_session(**settings) as session:
        try:
            taken = session.snapshot(name)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="NAME") from None
    click.echo(json.dumps(_to_json(taken)) if as_json else taken.id)


@click.command()
@_common_options
def snapshots(as_json: bool, **settings: Any) -> None:
    """List a session's snapshots, oldest first."""
    from hermes_tasks.cli.printing import print_table

    with _open_session(**settings) as session:
        found = session.snapshots()
    if as_json:
        click.echo(json.dumps(list(map(_to_json, found))))
        return
    rows = [
        {"id": it.id, "time": it.time.isoformat(timespec="seconds"), "size": it.size, "name": it.name}
        for it in found
    ]
    print_table(rows, "No snapshots.")


@click.command()
@click.argument("snapshot")
@_common_options
def changes(snapshot: str, as_json: bool, **settings: Any) -> None:
    """List the paths that were added (A), modified (M) or deleted (D) since SNAPSHOT, an id or a name."""
    from hermes_tasks.common.text import escape_unprintable

    with _open_session(**settings) as session:
        found = session.changes(snapshot)
    if as_json:
        click.echo(json.dumps(vars(found)))
        return
    for path, kind in sorted((path, kind) for kind, paths in vars(found).items() for path in paths):
        click.echo(f"{kind[0].upper()} {escape_unprintable(path)}")


@click.command()
@click.argument("snapshot")
@_common_options
def restore(snapshot: str, as_json: bool, **settings: Any) -> None:
    """Put a session's files back to SNAPSHOT, an id or a name.

    What it replaces is kept as a new snapshot, whose id is printed. Restore that one to undo this.
    """
    with _open_session(**settings) as session:
        undo = session.restore(snapshot)
    click.echo(json.dumps(_to_json(undo)) if as_json else undo.id)
    if not as_json:
        click.secho(f"Restored. To undo that, restore {undo.id}.", dim=True, err=True)


@click.command()
@click.argument("name")
@click.option("--snapshot", metavar="ID_OR_NAME", help="Start from this instead of the present files.")
@_common_options
def fork(name: str, snapshot: str | None, as_json: bool, **settings: Any) -> None:
    """Create the session NAME with a copy of a session's files, and print its id."""
    from hermes_tasks.client import internal
    from hermes_tasks.common.text import escape_unprintable

    with _open_session(**settings) as session:
        new = session.fork(name, snapshot)
        if internal.close_if_provisional(session):  # a closed session has no scope to pass on
            new.close()
    click.echo(json.dumps({"id": new.id, "profile": new.profile}) if as_json else escape_unprintable(new.id))


@contextmanager
def _open_session(session: str, profile: str, broker: str | None, namespace: str) -> Iterator["Session"]:
    """Yield an existing session, and leave it open or closed as it was. Exit if an operation on it fails."""
    from hermes_tasks import BrokerUnavailableError, Client, SnapshotError
    from hermes_tasks.client import internal

    interrupt_on_signals()
    try:
        with Client(broker, namespace=namespace) as client:
            opened = internal.open_provisionally(client, profile, session)
            try:
                yield opened
            finally:
                with suppress(BrokerUnavailableError):  # its next opening still sets its scope
                    internal.close_if_provisional(opened)
    except SnapshotError as error:
        click.echo(f"hermes-tasks: {error}", err=True)
        is_wrong_id = error.result.error and error.result.error.code == "invalid_arguments"
        sys.exit(USAGE_ERROR if is_wrong_id else exit_code(error.result, is_process=False))


def _to_json(snapshot: "Snapshot") -> dict[str, Any]:
    return vars(snapshot) | {"time": snapshot.time.isoformat()}
