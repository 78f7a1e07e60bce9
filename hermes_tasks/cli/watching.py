"""`up`, `flower` and `doctor`: bringing a fleet up, and seeing that it is well."""

import json
import os
import sys

import click

from hermes_tasks.cli import options
from hermes_tasks.model.errors import ConfigError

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
@options.deployment
@options.worker_files
def up(
    workers: int,
    port: int | None,
    flower_port: int | None,
    broker: str | None,
    namespace: str,
    config: str | None,
    state_dir: str | None,
) -> None:
    """Run a broker, workers, beat and Flower on this machine, until Ctrl-C.

    The state folder keeps the sessions' files, the grants, the audit, the broker's URL and Flower's login for
    the next run. The broker listens on loopback. A URL in HERMES_TASKS_BROKER_URL sets its port and password.
    """
    from hermes_tasks.cli import stack

    stack.run(stack.UpOptions(broker, namespace, port, flower_port, workers, config, state_dir))


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", metavar="[FLOWER'S OPTIONS]", nargs=-1, type=click.UNPROCESSED)
@options.deployment
def flower(arguments: tuple[str, ...], broker: str | None, namespace: str) -> None:
    """Run Flower, a web page that shows the calls and workers and can cancel a call.

    It takes Flower's own options, such as --port, --address and --basic_auth, and its FLOWER_* variables.
    If no login is set, it generates one and prints it.
    """
    from hermes_tasks.model.address import BrokerAddress
    from hermes_tasks.monitoring.flower import MISSING, generate_login, is_installed

    if not is_installed():
        raise ConfigError(MISSING)
    from hermes_tasks.monitoring.flower.server import serve
    from hermes_tasks.monitoring.flower.settings import configure

    address = BrokerAddress.parse(broker, namespace)
    login = generate_login()
    settings = configure(arguments, login)
    serve(address, settings, login, lambda text: click.echo(f"Flower is ready at {text}", err=True))


@click.command()
@click.option("--pool", metavar="FILE", help="Check only the profiles that this pool serves.")
@click.option("--profile", metavar="NAME", envvar="HERMES_TASKS_PROFILE", help="Check only this profile.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, 3600),
    metavar="SECONDS",
    default=20,
    show_default=True,
    help="A check that takes longer is a fault.",
)
@options.as_json
@options.deployment
@options.worker_files
def doctor(timeout: float, as_json: bool, **given: str | None) -> None:
    """Check the broker, the workers, beat, and each profile's backend, MCP servers and plugins.

    Run it where a worker runs, with that worker's options. It exits with 1 if it finds a fault.
    """
    from hermes_tasks.cli.printing import print_findings
    from hermes_tasks.monitoring.doctor.runner import run_checks

    findings = run_checks(timeout, **given)
    is_healthy = all(it.status != "fault" for it in findings)
    if as_json:
        click.echo(json.dumps({"ok": is_healthy, "checks": [it._asdict() for it in findings]}))
    else:
        print_findings(findings)
    sys.stdout.flush()
    os._exit(0 if is_healthy else 1)  # an ordinary exit would wait for a library's thread that is stuck
