"""The `calls`, `logs` and `cancel` commands, which list, follow and stop calls."""

import json
import sys

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import FAILED

_CANCEL_TIMEOUT = 15


@click.command()
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="How many recent ones.")
@options.as_json
@options.broker_options
def calls(limit: int, as_json: bool, broker: str | None, namespace: str) -> None:
    """List the unfinished calls and the latest finished ones, newest first."""
    from hermes_tasks.cli.printing import print_table
    from hermes_tasks.store import fleet_status

    with options.open_store(broker, namespace) as store:
        rows = fleet_status.list_calls(store, limit)
    if as_json:
        click.echo(json.dumps(rows))
    else:
        print_table(rows, "No calls.")


@click.command()
@click.argument("call_id", metavar="ID")
@options.as_json
@options.broker_options
def logs(call_id: str, as_json: bool, broker: str | None, namespace: str) -> None:
    """Show a call's output, follow it to its end, and draw its nested calls as a tree with their timings.

    Ctrl-C leaves it running.
    """
    from hermes_tasks import Client
    from hermes_tasks.cli.call_tree import CallTree
    from hermes_tasks.cli.printing import EventPrinter
    from hermes_tasks.store import fleet_status

    with Client(broker, namespace=namespace) as client, options.open_store(broker, namespace) as store:
        # A nested call's events are stored with those of its program.
        call = client.get_call(call_id.partition(".")[0])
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
@options.broker_options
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
