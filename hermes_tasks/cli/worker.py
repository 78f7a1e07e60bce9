"""The `worker` and `beat` commands, which run a service in the foreground."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import exit_code_for_error
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError

logger = logging.getLogger(__name__)
log_format = click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    envvar="HERMES_TASKS_LOG_FORMAT",
    show_envvar=True,
    help="With json, each line is an object, and a worker logs every call's start and end.",
)


@click.command()
@click.option("--pool", metavar="FILE", help="Which backends and profiles to serve. By default, all.")
@click.option("--name", metavar="NAME", help="Its name. By default, one made from the host's.")
@click.option(
    "--monitor",
    metavar="[HOST:]PORT",
    envvar="HERMES_TASKS_MONITOR",
    show_envvar=True,
    help="Serve /metrics, /healthz and /readyz there. Without a host, on loopback.",
)
@log_format
@options.broker_options
@options.worker_files
def worker(
    pool: str | None,
    name: str | None,
    monitor: str | None,
    log_format: str,
    broker: str | None,
    namespace: str,
    config: str | None,
    state_dir: str | None,
    store: str | None,
) -> None:
    """Run a worker until it is told to stop.

    SIGTERM or Ctrl-C lets the running calls end first, within the pool's grace period. A second one, or
    SIGQUIT, cancels them.
    """
    gc.disable()  # imports create no garbage, so collecting during them would only slow the start
    from hermes_tasks.worker.foreground import run_worker
    from hermes_tasks.worker.service import Worker

    gc.freeze()
    gc.enable()
    with _service_logging(log_format, broker, namespace) as address:
        sys.exit(run_worker(Worker(address, config, pool, state_dir, name, store_location=store), monitor))


@click.command()
@log_format
@options.broker_options
def beat(log_format: str, broker: str | None, namespace: str) -> None:
    """Run Celery beat, which has the workers expire idle environments and remove leftovers.

    A fleet needs one, and more do no harm.
    """
    from hermes_tasks.worker.beat import run_beat

    with _service_logging(log_format, broker, namespace) as address:
        run_beat(address)


@contextmanager
def _service_logging(log_format: str, broker: str | None, namespace: str) -> Iterator[BrokerAddress]:
    """Set up logging and yield the broker's address. In a JSON log, a fatal error is JSON too."""
    from hermes_tasks.monitoring.logs import mask_in_logs, start_logging

    start_logging(as_json=log_format == "json")
    try:
        address = BrokerAddress.parse(broker, namespace)
        mask_in_logs(dict.fromkeys(address.passwords, "broker_password"))
        yield address
    except HermesTasksError as error:
        if log_format != "json":
            raise
        logger.error("%s", error)
        sys.exit(exit_code_for_error(error))
