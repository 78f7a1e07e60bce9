"""The `hermes-tasks` program. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Any

import click

from hermes_tasks.cli import (
    approve,
    audit,
    calls,
    check,
    delete,
    doctor,
    drain,
    flower,
    grants,
    mcp,
    proposals,
    run,
    sessions,
    shell,
    snapshots,
    status,
    up,
    upload,
    worker,
)
from hermes_tasks.cli.exits import INTERRUPTED, exit_code_for_error
from hermes_tasks.cli.process_title import hide_secret_options
from hermes_tasks.model.errors import HermesTasksError


class _Group(click.Group):
    """Turns our exceptions into a one-line message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        hide_secret_options()
        try:
            return super().invoke(ctx)
        except HermesTasksError as error:
            click.echo(f"hermes-tasks: {error}", err=True)
            ctx.exit(exit_code_for_error(error))
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[
        run.run,
        run.call,
        worker.worker,
        worker.beat,
        up.up,
        flower.flower,
        doctor.doctor,
        status.status,
        drain.drain,
        calls.calls,
        calls.logs,
        calls.cancel,
        sessions.sessions,
        delete.delete,
        approve.approve,
        approve.deny,
        grants.grants,
        grants.withdraw,
        proposals.proposals,
        proposals.apply,
        audit.audit,
        check.check,
        shell.shell,
        upload.upload,
        upload.download,
        snapshots.snapshot,
        snapshots.snapshots,
        snapshots.changes,
        snapshots.restore,
        snapshots.fork,
        mcp.mcp,
    ],
)
@click.version_option(package_name="hermes-tasks")
def main() -> None:
    """Run an agent's tool calls and programs on Celery workers."""
