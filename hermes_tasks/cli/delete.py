"""The `delete` command, which removes a session and its files."""

import click

from hermes_tasks.cli import options
from hermes_tasks.model.errors import HermesTasksError


@click.command()
@click.argument("session")
@options.profile
@options.broker_options
def delete(session: str, profile: str, broker: str | None, namespace: str) -> None:
    """Close a session, and remove its files and results everywhere. This cannot be undone.

    Its id then starts afresh, even if its files were out of reach.
    """
    from hermes_tasks import Client
    from hermes_tasks.client import internal
    from hermes_tasks.common.text import shorten

    with Client(broker, namespace=namespace) as client:
        deleted = internal.delete_session_by_id(client, profile, session)
    if not deleted.was_known:
        later = " If a store that is out of reach has it, it is deleted there later."
        message = f"The profile '{shorten(profile)}' has no session '{shorten(session)}'."
        raise HermesTasksError(message + later * deleted.has_files_left)
    later = (
        " A worker or store that is away or busy has yet to remove its files."
        if deleted.has_files_left
        else ""
    )
    click.echo(f"Deleted '{shorten(session)}'.{later}")
