"""The `flower` command, which runs Celery's web monitor for a fleet."""

import click

from hermes_tasks.cli import options
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import ConfigError


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", metavar="[FLOWER'S OPTIONS]", nargs=-1, type=click.UNPROCESSED)
@options.broker_options
def flower(arguments: tuple[str, ...], broker: str | None, namespace: str) -> None:
    """Run Flower, a web page that shows the calls and workers and can cancel a call.

    It takes Flower's own options, such as --port, --address and --basic_auth, and its FLOWER_* variables.
    If no login is set, it generates one and prints it.
    """
    from hermes_tasks.monitoring.flower import MISSING, generate_login, is_installed

    if not is_installed():
        raise ConfigError(MISSING)
    from hermes_tasks.monitoring.flower.server import serve
    from hermes_tasks.monitoring.flower.settings import configure

    address = BrokerAddress.parse(broker, namespace)
    login = generate_login()
    settings = configure(arguments, login)
    serve(address, settings, login, lambda text: click.echo(f"Flower is ready at {text}", err=True))
