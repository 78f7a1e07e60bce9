"""The `up` command, which runs a whole fleet on this machine."""

import shlex
from contextlib import closing, suppress

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import interrupt_on_signals
from hermes_tasks.model.address import DEFAULT_NAMESPACE, URL_VARIABLE, BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError

_PORT = click.IntRange(0, 65535)


@click.command()
@click.option("--workers", type=click.IntRange(1, 64), default=1, show_default=True, help="How many.")
@click.option(
    "--port",
    type=_PORT,
    metavar="PORT",
    help="The broker's. By default, the last run's. With 0, another if that is taken.",
)
@click.option(
    "--flower-port",
    type=_PORT,
    metavar="PORT",
    envvar="FLOWER_PORT",
    help="By default the last run's, and at first 5555 if that is free. With 0, no preference for 5555.",
)
@options.broker_options
@options.worker_files
def up(
    workers: int,
    port: int | None,
    flower_port: int | None,
    broker: str | None,
    namespace: str,
    config: str | None,
    state_dir: str | None,
    store: str | None,
) -> None:
    """Run a broker, workers, beat and Flower on this machine, until Ctrl-C.

    The state folder keeps the sessions' files, the grants, the audit, the broker's URL and Flower's login for
    the next run. The broker listens on loopback. A URL in HERMES_TASKS_BROKER_URL sets its port and password.
    """
    from hermes_tasks.embedded.up import UpOptions, UpStack
    from hermes_tasks.monitoring import flower

    fleet = UpStack(
        UpOptions(broker, namespace, port, flower_port, workers, config, state_dir, store),
        has_flower=flower.is_installed(),
        new_flower_login=flower.generate_login(),
        warn=_warn,
    )
    interrupt_on_signals()
    with closing(fleet.start()) as stack, suppress(KeyboardInterrupt):
        fleet.save_addresses()
        summary = {
            "Broker": str(fleet.address),
            "Workers": f"{', '.join(fleet.worker_names)}, with beat, serving {', '.join(fleet.profiles)}",
            "Flower": stack.statuses.get("flower", flower.MISSING),
            "Files": str(fleet.state.path),
        }
        if fleet.store:
            summary["Store"] = fleet.store
        lines = [f"{name:9}{text}" for name, text in summary.items()]
        click.echo("\n".join([*lines, *_connection_advice(fleet.address)]))
        while status := stack.read_status():
            click.echo(" ".join(["Started again:", *status.values()]))
        raise BrokerUnavailableError("The broker, a worker or Flower has stopped, and so has the rest.")


def _warn(message: str) -> None:
    click.echo(message, err=True)


def _connection_advice(address: BrokerAddress) -> list[str]:
    variables = {URL_VARIABLE: address.url}
    if address.namespace != DEFAULT_NAMESPACE:
        variables["HERMES_TASKS_NAMESPACE"] = address.namespace
    return [
        "\nTo connect a gateway, such as Hermes Agent with the plugin hermes-tasks, start it after:\n",
        *(f"  export {name}={shlex.quote(value)}" for name, value in variables.items()),
        "\nHermes Agent prefers a value in its own .env file, so change any that is there.",
        "\nhermes-tasks is ready. Ctrl-C stops it.",
    ]
