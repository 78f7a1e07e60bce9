"""What `celery -A hermes_tasks worker`, `beat` and `flower` run. `broker/celery_cli.py` has the hooks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from logging.handlers import WatchedFileHandler
from os import environ
from typing import Any

import click

from hermes_tasks.broker import celery_cli
from hermes_tasks.broker.app import App
from hermes_tasks.broker.celery_cli import ServiceOptions
from hermes_tasks.cli.exits import exit_code_for_error
from hermes_tasks.cli.flower import flower
from hermes_tasks.cli.process_title import hide_secret_options
from hermes_tasks.model.address import DEFAULT_NAMESPACE, BrokerAddress
from hermes_tasks.model.errors import ConfigError, HermesTasksError

logger = logging.getLogger(__name__)


def get_address() -> BrokerAddress:
    """Return the address from `celery --broker`, or else from the variables that `hermes-tasks` reads."""
    namespace = environ.get("HERMES_TASKS_NAMESPACE") or DEFAULT_NAMESPACE
    with _exit_on_error() if celery_cli.is_in_command() else nullcontext():
        return BrokerAddress.parse(celery_cli.get_broker_option(), namespace)


def install_commands(app: App, address: BrokerAddress) -> None:
    if celery_cli.is_in_command():
        hide_secret_options()
    # Flower's own command would listen on every interface, and would not see how most calls end.
    celery_cli.replace_commands(
        app,
        worker=partial(_run_worker, address),
        beat=partial(_run_beat, address),
        flower=partial(_run_flower, address),
    )


def _run_worker(address: BrokerAddress, options: ServiceOptions) -> int:
    _set_up_process(options)
    from hermes_tasks.worker.beat import start_beat
    from hermes_tasks.worker.foreground import run_worker
    from hermes_tasks.worker.service import Worker

    with _exit_on_error():
        pool: dict[str, Any] = {}
        if options.concurrency:
            pool["concurrency"] = options.concurrency
        if options.queues:
            pool["profiles"] = [_parse_profile(queue, address.namespace) for queue in options.queues]
        config = environ.get("HERMES_TASKS_CONFIG") or None
        state_dir = environ.get("HERMES_TASKS_STATE_DIR") or None
        store = environ.get("HERMES_TASKS_STORE") or None
        worker = Worker(address, config, pool or None, state_dir, options.hostname, store_location=store)
        worker.sends_task_events = options.task_events
        if options.beat:
            start_beat(worker.store)
        return run_worker(worker, environ.get("HERMES_TASKS_MONITOR"))


def _run_beat(address: BrokerAddress, options: ServiceOptions) -> int:
    _set_up_process(options)
    from hermes_tasks.worker.beat import run_beat

    with _exit_on_error():
        return run_beat(address)


def _run_flower(address: BrokerAddress, arguments: tuple[str, ...]) -> None:
    with _exit_on_error():
        context = click.get_current_context()
        context.invoke(flower, arguments=arguments, broker=address.url, namespace=address.namespace)


def _set_up_process(options: ServiceOptions) -> None:
    """Apply the options for logging and for the PID file, which `worker` and `beat` share."""
    from hermes_tasks.monitoring.logs import start_logging

    start_logging(as_json=environ.get("HERMES_TASKS_LOG_FORMAT", "").lower() == "json")
    root = logging.getLogger()
    root.setLevel(options.loglevel or logging.WARNING)
    if options.logfile:
        file = WatchedFileHandler(options.logfile)
        file.setFormatter(root.handlers[0].formatter)
        root.handlers = [file]
    if options.unsupported:
        logger.warning("These options have no effect here: %s.", ", ".join(options.unsupported))
    if options.pidfile:
        celery_cli.lock_pidfile(options.pidfile)


def _parse_profile(queue: str, namespace: str) -> str:
    if len(parts := queue.split(".")) != 3 or parts[0] != namespace:
        raise ConfigError(f"The queue {queue!r} must be named {namespace}.PROFILE.BACKEND.")
    return parts[1]


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Print our errors as one line and exit, since Celery would print a traceback."""
    try:
        yield
    except HermesTasksError as error:
        click.echo(f"hermes-tasks: {error}", err=True)
        raise SystemExit(exit_code_for_error(error)) from None
