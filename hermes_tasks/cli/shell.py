"""The `shell` command, which opens a terminal in a session."""

import os
import signal
import sys
from typing import TYPE_CHECKING

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import exit_code, interrupt_on_signals

if TYPE_CHECKING:
    from hermes_tasks.model.result import Result


@click.command()
@click.option("--session", metavar="ID", required=True, help="A session that is open. It is left open.")
@options.profile
@options.broker_options
def shell(session: str, profile: str, broker: str | None, namespace: str) -> None:
    """Open a shell in a session, with the files, the directory and the variables that its agent sees.

    Enter and then '~.' disconnects. If standard input is not a terminal, it is run as a script.
    """
    from hermes_tasks import Client
    from hermes_tasks.cli.shell_connection import ShellConnection

    # The connection to Redis would get the number of a closed stream, and be read or written in its place.
    if None in (sys.stdin, sys.stdout, sys.stderr):
        raise click.UsageError("Standard input, output and error must be open.")
    _interrupt_once()
    with Client(broker, namespace=namespace) as client:
        result = ShellConnection(client, profile, session, is_interactive=os.isatty(0)).run()
    _print_outcome(result)
    sys.exit(exit_code(result, is_process=True))


def _interrupt_once() -> None:
    """Have the first stop signal interrupt. A second must not keep the terminal from being restored."""
    interrupt_on_signals()
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    caught = [it for it in stop_signals if signal.getsignal(it) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for signum in caught:
            signal.signal(signum, lambda *_: None)
        raise KeyboardInterrupt

    for signum in caught:
        signal.signal(signum, interrupt)


def _print_outcome(result: "Result") -> None:
    from hermes_tasks.common.text import shorten

    for notice in result.notices:
        click.secho(shorten(notice, 2000), dim=True, err=True)
    if result.error is not None:
        click.echo(f"hermes-tasks: {shorten(result.error.message, 2000)}", err=True)
