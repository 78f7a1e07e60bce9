"""The `approve` and `deny` commands, which answer an approval request."""

import click

from hermes_tasks.cli import options

_request_options = options.combine(click.argument("request_id", metavar="ID"), options.broker_options)


@click.command()
@click.option(
    "--session", "for_session", is_flag=True, help="And the like of it, for the rest of its session."
)
@click.option("--always", is_flag=True, help="And the like of it, for its whole profile.")
@_request_options
def approve(request_id: str, for_session: bool, always: bool, broker: str | None, namespace: str) -> None:
    """Let a call that waits for approval run. `status` lists them."""
    if for_session and always:
        raise click.UsageError("Give --session or --always, not both.")
    choice = "once"
    if always:
        choice = "always"
    elif for_session:
        choice = "session"
    _answer(request_id, choice, broker, namespace)


@click.command()
@_request_options
def deny(request_id: str, broker: str | None, namespace: str) -> None:
    """Refuse a call that waits for approval."""
    _answer(request_id, "deny", broker, namespace)


def _answer(request_id: str, choice: str, broker: str | None, namespace: str) -> None:
    from hermes_tasks import Client

    with Client(broker, namespace=namespace) as client:
        if not client.answer(request_id, choice):
            raise click.ClickException("That request has been answered, withdrawn or has expired.")
    click.echo(f"{request_id}: {choice}")
