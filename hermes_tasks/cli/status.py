"""The `status` command, which shows the state of a fleet."""

import json
import time

import click

from hermes_tasks.cli import options
from hermes_tasks.model.errors import BrokerUnavailableError

_WATCH_INTERVAL = 1


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Show it anew each second, until Ctrl-C.")
@options.as_json
@options.broker_options
def status(watch: bool, as_json: bool, broker: str | None, namespace: str) -> None:
    """Show the workers, stores, queues, environments, approvals, tool sources and stranded sessions."""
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

    with options.open_store(broker, namespace) as store:
        show()
        while watch:
            time.sleep(_WATCH_INTERVAL)
            try:
                show()
            except BrokerUnavailableError as error:
                click.echo(f"hermes-tasks: {error}", err=True)
