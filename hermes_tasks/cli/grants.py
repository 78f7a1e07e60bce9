"""The `grants` and `withdraw` commands, which list and withdraw standing approvals."""

import json

import click

from hermes_tasks.cli import options


@click.command()
@options.as_json
@options.broker_options
def grants(as_json: bool, broker: str | None, namespace: str) -> None:
    """List what has been approved for a session or for good."""
    from hermes_tasks import Client
    from hermes_tasks.cli.printing import print_table

    with Client(broker, namespace=namespace) as client:
        rows = [grant.model_dump(mode="json") for grant in client.grants()]
    if as_json:
        click.echo(json.dumps(rows))
    else:
        print_table(rows, "No grants.")


@click.command()
@click.argument("grant_id", metavar="ID")
@options.broker_options
def withdraw(grant_id: str, broker: str | None, namespace: str) -> None:
    """Withdraw a grant, so that its calls are asked about again."""
    from hermes_tasks import Client

    with Client(broker, namespace=namespace) as client:
        if not client.withdraw(grant_id):
            raise click.BadParameter("There is no such grant. `grants` lists them.", param_hint="ID")
    click.echo(f"{grant_id}: withdrawn")
