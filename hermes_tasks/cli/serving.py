"""`worker` and `beat`: running a service in the foreground."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import exit_code_for_error

if TYPE_CHECKING:
    from hermes_tasks.model.address import BrokerAddress
    from hermes_tasks.worker.service import Worker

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
@options.deployment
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
) -> None:
    """Run a worker until it is told to stop.

    SIGTERM or Ctrl-C lets the running calls end first, within the pool's grace period. A second one, or
    SIGQUIT, cancels them.
    """
    gc.disable()  # it would find no garbage in what is being loaded
    from hermes_tasks.worker.service import Worker

    gc.freeze()
    gc.enable()
    with _logging(log_format, broker, namespace) as address:
        sys.exit(run_worker(Worker(address, config, pool, state_dir, name), monitor))


def run_worker(service: "Worker", monitor: str | None) -> int:
    """Gives the process's exit code."""
    from hermes_tasks.monitoring.doctor.exposure import PASSWORD_FIX, needs_no_password

    if needs_no_password(service.store.address):
        logger.warning(
            "THE BROKER AT %s NEEDS NO PASSWORD. Any session that can connect to it can read every call and "
            "run commands in every other session. %s",
            service.store.address,
            PASSWORD_FIX,
        )
    served, ready = ", ".join(service.config_watcher.current().snapshot.served), threading.Event()
    if monitor:
        from hermes_tasks.monitoring.http_server import start_monitor

        start_monitor(monitor, service, ready)

    def on_ready() -> None:
        ready.set()
        logger.info(
            "Worker %s is ready at %s, serving %s.", service.identity.name, service.store.address, served
        )

    return service.run(on_ready)


@click.command()
@log_format
@options.deployment
def beat(log_format: str, broker: str | None, namespace: str) -> None:
    """Run Celery beat, which has the workers expire idle environments and remove leftovers.

    A fleet needs one, and more do no harm.
    """
    with _logging(log_format, broker, namespace) as address:
        run_beat(address)


def run_beat(address: "BrokerAddress") -> int:
    from hermes_tasks.store.connection import Store
    from hermes_tasks.worker.beat import make_beat

    store = Store(address)
    store.ping()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger.info("Beat is ready at %s.", address)
    make_beat(store).start()
    return 0


@contextmanager
def _logging(log_format: str, broker: str | None, namespace: str) -> Iterator["BrokerAddress"]:
    """In a JSON log, the error that ends a service is JSON too."""
    from hermes_tasks.model.address import BrokerAddress
    from hermes_tasks.model.errors import HermesTasksError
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
