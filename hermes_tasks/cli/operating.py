"""`status`, `calls`, `logs`, `cancel` and `delete`: looking at a fleet, and stepping in."""

import json
import sys
import time

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import FAILED
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError

_CANCEL_TIMEOUT = 15
_WATCH_INTERVAL = 1


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Show it anew each second, until Ctrl-C.")
@options.as_json
@options.deployment
def status(watch: bool, as_json: bool, broker: str | None, namespace: str) -> None:
    """Show the workers, queues, environments, approvals, tool sources and stranded sessions."""
    from hermes_tasks.cli.printing import print_status
    from hermes_tasks.store import fleet_status, workspaces

    def show() -> None:
        sections = fleet_status.status(store) | {"stranded": workspaces.find_stranded(store)}
        if as_json:
            click.echo(json.dumps(sections))
            return
        if watch:
            click.clear()
            click.secho(f"{store.address}, {namespace}, {time.strftime('%X')}\n", dim=True)
        print_status(sections)

    with options.store(broker, namespace) as store:
        show()
        while watch:
            time.sleep(_WATCH_INTERVAL)
            try:
                show()
            except BrokerUnavailableError as error:
                click.echo(f"hermes-tasks: {error}", err=True)


@click.command()
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="How many recent ones.")
@options.as_json
@options.deployment
def calls(limit: int, as_json: bool, broker: str | None, namespace: str) -> None:
    """List the unfinished calls and the latest finished ones, newest first."""
    from hermes_tasks.cli.printing import print_table
    from hermes_tasks.store import fleet_status

    with options.store(broker, namespace) as store:
        rows = fleet_status.list_calls(store, limit)
    if as_json:
        click.echo(json.dumps(rows))
    else:
        print_table(rows, "No calls.")


@click.command()
@click.argument("call_id", metavar="ID")
@options.as_json
@options.deployment
def logs(call_id: str, as_json: bool, broker: str | None, namespace: str) -> None:
    """Show a call's output, follow it to its end, and draw its nested calls as a tree with their timings.

    Ctrl-C leaves it running.
    """
    from hermes_tasks import Client
    from hermes_tasks.cli.call_tree import CallTree
    from hermes_tasks.cli.printing import EventPrinter
    from hermes_tasks.store import fleet_status

    with Client(broker, namespace=namespace) as client, options.store(broker, namespace) as store:
        call = client.get_call(call_id.partition(".")[0])  # a nested call's events are its program's
        if as_json:
            for event in call.events():
                click.echo(event.model_dump_json())
            return
        printer, tree = EventPrinter(shows_nested=call.id in fleet_status.unfinished_calls(store)), CallTree()
        try:
            for event in call.events():
                printer.show(event)
                tree.add(event)
        finally:
            for row in fleet_status.describe_calls(store, [call.id]) if tree else ():
                click.echo("\n".join(["", *tree.lines(row)]))


@click.command()
@click.argument("call_id", metavar="ID")
@options.as_json
@options.deployment
def cancel(call_id: str, as_json: bool, broker: str | None, namespace: str) -> None:
    """Cancel a call, and wait until it has stopped."""
    from hermes_tasks import Client

    with Client(broker, namespace=namespace) as client:
        call = client.get_call(call_id)
        was_unfinished = call.cancel()
        try:
            final = call.result(_CANCEL_TIMEOUT).status
        except TimeoutError:
            click.echo("hermes-tasks: The call is marked, but its worker has not yet stopped it.", err=True)
            sys.exit(FAILED)
    if as_json:
        click.echo(json.dumps({"id": call.id, "status": final}))
    else:
        click.echo(f"{call.id}: {final}" + ("" if was_unfinished else " (it had already ended)"))


@click.command()
@click.argument("session")
@options.profile
@options.deployment
def delete(session: str, profile: str, broker: str | None, namespace: str) -> None:
    """Close a session, and remove its files and results everywhere. This cannot be undone.

    Its id then starts afresh, even if its files were out of reach.
    """
    from hermes_tasks import Client
    from hermes_tasks.client import internal
    from hermes_tasks.common.text import shorten

    with Client(broker, namespace=namespace) as client:
        deleted = internal.delete_session_by_id(client, profile, session)
    if not deleted.was_known:
        raise HermesTasksError(f"The profile '{shorten(profile)}' has no session '{shorten(session)}'.")
    later = " A worker that is away or busy has yet to remove its files." if deleted.has_files_left else ""
    click.echo(f"Deleted '{shorten(session)}'.{later}")
