"""The `upload` and `download` commands, which copy files to and from a session."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import exit_code, interrupt_on_signals

_copy_options = options.combine(
    click.argument("source"),
    click.argument("destination", required=False),
    click.option("--session", metavar="ID", required=True, help="The session, which is left open."),
    options.profile,
    options.broker_options,
)


@click.command()
@_copy_options
def upload(source: str, destination: str | None, **settings: Any) -> None:
    """Copy a file or a folder into a session's environment, and print the copy's path.

    It goes inside a DESTINATION that is a folder or ends in '/', and otherwise takes that name. The default
    is the session's directory.
    """
    _copy("upload", source, destination, **settings)


@click.command()
@_copy_options
@click.option(
    "--trust-links", is_flag=True, help="Also keep symbolic links that lead to this machine's own files."
)
def download(source: str, destination: str | None, **settings: Any) -> None:
    """Copy a file or a folder out of a session's environment, and print the copy's path.

    It goes inside a DESTINATION that is a folder or ends in '/', and otherwise takes that name. The default
    is the current folder.
    """
    _copy("download", source, destination, **settings)


def _copy(
    direction: str,
    source: str,
    destination: str | None,
    *,
    session: str,
    profile: str,
    broker: str | None,
    namespace: str,
    **copy_options: Any,
) -> None:
    from hermes_tasks import Client, TransferError
    from hermes_tasks.cli.approval_prompt import ApprovalPrompt
    from hermes_tasks.common.text import shorten

    interrupt_on_signals()
    try:
        with Client(broker, namespace=namespace) as client, _progress_bar() as progress:
            opened = client.session(session, profile=profile, on_approval=ApprovalPrompt(client))
            transfer = getattr(opened, direction)(source, destination, progress=progress, **copy_options)
    except TransferError as error:
        click.echo(f"hermes-tasks: {error}", err=True)
        sys.exit(1 if error.result is None else exit_code(error.result, is_process=False))
    click.echo(shorten(transfer.path, 4096))


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `progress` callback that draws a bar, or None if standard error is not a terminal."""
    bar: Any = None

    def show(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            bar = stack.enter_context(
                click.progressbar(length=1, file=sys.stderr, item_show_func=lambda it: it)
            )
        bar.length = total or 1
        bar.update(
            (done if total else 1) - bar.pos, f"{_format_size(done, total)} of {_format_size(total, total)}"
        )
        if done == total:
            stack.close()

    with ExitStack() as stack:
        yield show if sys.stderr.isatty() else None


def _format_size(count: int, total: int) -> str:
    return f"{count / 1e6:,.1f} MB" if total >= 1e6 else f"{count:,} B"
