"""The `drain` command, which empties a worker's disk so that its machine can go."""

import math
import secrets
import sys
import time
from functools import partial
from typing import TYPE_CHECKING

import click

from hermes_tasks.cli import options
from hermes_tasks.model.errors import HermesTasksError

if TYPE_CHECKING:
    from hermes_tasks.store.connection import Store
    from hermes_tasks.store.drains import DrainReport, LiveWorker

_POLL_INTERVAL = 0.2
_PRINT_INTERVAL = 1


@click.command()
@click.argument("worker")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long running calls and background processes get. By default, the pool's grace_seconds.",
)
@options.broker_options
def drain(worker: str, timeout: float | None, broker: str | None, namespace: str) -> None:
    """Save a worker's workspaces to the store and hand its sessions over, so that its disk can go.

    WORKER is its name in `status`, or the name of a host that has one worker. The exit code is 0 only if
    nothing is left. A drained worker takes no calls until it is restarted.
    """
    from hermes_tasks.store import drains

    if timeout is not None and not math.isfinite(timeout):
        raise click.BadParameter("it must be a number of seconds", param_hint="--timeout")
    with options.open_store(broker, namespace) as store:
        found = _choose_worker(drains.list_live_workers(store), worker)
        click.echo(f"Draining {found.name}.")
        try:
            report = _follow(store, found, timeout)
        except KeyboardInterrupt:
            click.echo("The drain goes on. Run this command again to follow it.", err=True)
            raise
    if report.released:
        click.echo(f"Workspaces saved and removed: {report.released}.")
    for line in report.notes:
        click.echo(line)
    if not report.problems:
        click.echo(f"{found.name} is drained, and its disk can go.")
        return
    for line in report.problems:
        click.echo(line, err=True)
    service = " It stays in service." if report.state == "abandoned" else ""
    click.echo(f"hermes-tasks: The disk of {found.name} is still needed.{service}", err=True)
    sys.exit(1)


def _choose_worker(workers: list["LiveWorker"], given: str) -> "LiveWorker":
    from hermes_tasks.common.text import shorten

    found = [it for it in workers if it.name == given] or [it for it in workers if it.host == given]
    if len(found) == 1:
        return found[0]
    listed = shorten(", ".join(sorted(f"{it.name} on {it.host}" for it in found or workers)), 1000)
    if found:
        raise HermesTasksError(f"'{shorten(given)}' could mean any of these workers: {listed}.")
    raise HermesTasksError(
        f"No live worker is named '{shorten(given)}'. If it has stopped, start it again on its state folder, "
        f"since only it can save what is there. The live workers are: {listed or 'none'}."
    )


def _follow(store: "Store", worker: "LiveWorker", timeout: float | None) -> "DrainReport":
    """Ask for a drain, print its progress, and return its last report."""
    from hermes_tasks.common.timings import TIMINGS
    from hermes_tasks.store import drains
    from hermes_tasks.store.connection import retry_while_unavailable

    request_id, printed, printed_at = secrets.token_hex(8), "", -math.inf
    silent_polls = 0
    # A worker that has lost its lease, as in an outage of Redis, soon has another.
    while silent_polls * _POLL_INTERVAL < 2 * TIMINGS.lease:
        workers = retry_while_unavailable(partial(drains.list_live_workers, store), lambda: True)
        report = next((it.report for it in workers if it.queue == worker.queue), None)
        if report is None or request_id not in report.requests:
            silent_polls += 1
            send = partial(drains.request, store, worker.queue, request_id, timeout)
            retry_while_unavailable(send, lambda: True)
        elif report.state != "running":
            return report
        else:
            silent_polls, line = 0, _describe_progress(report)
            has_begun = report.workspaces or report.environments or report.calls or report.unmoved
            if has_begun and line != printed and time.monotonic() - printed_at >= _PRINT_INTERVAL:
                click.echo(line + (f" They get {report.seconds_left} s more." if _is_waiting(report) else ""))
                printed, printed_at = line, time.monotonic()
        time.sleep(_POLL_INTERVAL)
    problem = "The worker has stopped, or does not answer. Start it again, and repeat this command."
    return drains.DrainReport(requests=[], state="finished", problems=[problem])


def _is_waiting(report: "DrainReport") -> bool:
    return bool(report.seconds_left and (report.calls or report.environments_with_jobs))


def _describe_progress(report: "DrainReport") -> str:
    line = (
        f"Workspaces: {report.released} saved, {report.workspaces} left. Environments: {report.environments}."
    )
    if report.unmoved:
        line += f" Sessions still in the default store: {report.unmoved}."
    if report.calls or report.environments_with_jobs:
        line += f" Running calls: {report.calls}. Sessions with background processes: "
        line += f"{report.environments_with_jobs}."
    return line
