"""The `doctor` command, which checks a fleet and this machine's profiles."""

import json
import os
import sys

import click

from hermes_tasks.cli import options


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
@options.broker_options
@options.worker_files
def doctor(timeout: float, as_json: bool, **given: str | None) -> None:
    """Check the broker, the workers, beat, the store, and each profile's backend, MCP servers and plugins.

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
    os._exit(0 if is_healthy else 1)  # a normal exit would wait for any thread of a check that is stuck
