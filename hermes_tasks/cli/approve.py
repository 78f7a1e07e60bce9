"""`approve`, `deny`, `grants` and `withdraw`."""

import json

import click

from hermes_tasks.cli import options

_request = options.combine(click.argument("request_id", metavar="ID"), options.deployment)


@click.command()
@click.option(
    "--session", "for_session", is_flag=True, help="And the like of it, for the rest of its session."
)
@click.option("--always", is_flag=True, help="And the like of it, for its whole profile.")
@_request
def approve(request_id: str, for_session: bool, always: bool, broker: str | None, namespace: str) -> None:
    """Let a call that waits for approval run. `status` lists them."""
    if for_session and always:
        raise click.UsageError("Give --session or --always, not both.")
    _answer(request_id, "always" if always else "session" if for_session else "once", broker, namespace)


@click.command()
@_request
def deny(request_id: str, broker: str | None, namespace: str) -> None:
    """Refuse a call that waits for approval."""
    _answer(request_id, "deny", broker, namespace)


def _answer(request_id: str, choice: str, broker: str | None, namespace: str) -> None:
    from hermes_tasks import Client

    with Client(broker, namespace=namespace) as client:
        if not client.answer(request_id, choice):
            raise click.ClickException("That request has been answered, withdrawn or has expired.")
    click.echo(f"{request_id}: {choice}")


@click.command()
@options.as_json
@options.deployment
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
@options.deployment
def withdraw(grant_id: str, broker: str | None, namespace: str) -> None:
    """Withdraw a grant, so that its calls are asked about again."""
    from hermes_tasks import Client

    with Client(broker, namespace=namespace) as client:
        if not client.withdraw(grant_id):
            raise click.BadParameter("There is no such grant. `grants` lists them.", param_hint="ID")
    click.echo(f"{grant_id}: withdrawn")
