"""Celery's own `worker`, `beat` and `flower` commands, made to run ours."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from logging.handlers import WatchedFileHandler
from os import environ
from typing import Any

import click
from celery.platforms import create_pidlock
from click.core import ParameterSource

from hermes_tasks.cli.exits import exit_code_for_error
from hermes_tasks.cli.process_title import hide_secret_options
from hermes_tasks.cli.serving import run_beat, run_worker
from hermes_tasks.model.address import DEFAULT_NAMESPACE, BrokerAddress
from hermes_tasks.model.errors import ConfigError, HermesTasksError

_HEEDED = {
    *("hostname", "loglevel", "logfile", "pidfile", "concurrency", "queues", "beat", "task_events"),
    *("uid", "gid", "umask", "without_gossip", "without_mingle"),
}
logger = logging.getLogger(__name__)


def address_in_use() -> BrokerAddress:
    """From Celery's `--broker`, or else from the same variables as the command line."""
    context = click.get_current_context(silent=True)
    with _explained() if context else nullcontext():
        url = context.find_root().params.get("broker") if context else None
        return BrokerAddress.parse(url, environ.get("HERMES_TASKS_NAMESPACE") or DEFAULT_NAMESPACE)


def take_over_commands(app: Any, address: BrokerAddress) -> None:
    app.Worker = partial(_Service, _work, address)
    app.Beat = partial(_Service, lambda address, _options: run_beat(address), address)
    # Flower has no hook, and left alone it would listen to every host and miss how calls end.
    context = click.get_current_context(silent=True)
    if context:
        hide_secret_options()
    if context and context.invoked_subcommand == "flower" and isinstance(context.command, click.Group):
        command = context.command.get_command(context, "flower")
        assert command is not None
        command.callback = partial(_flower, address)


class _Service:
    """Stands in for Celery's `Worker` and its `Beat`."""

    exitcode = 0

    def __init__(self, serve: Callable[..., int], address: BrokerAddress, **options: Any) -> None:
        self._serve = partial(serve, address, options)
        self._options = options

    def run(self) -> None:
        from hermes_tasks.monitoring.logs import start_logging

        options = self._options
        start_logging(as_json=environ.get("HERMES_TASKS_LOG_FORMAT", "").lower() == "json")
        root = logging.getLogger()
        root.setLevel(options.get("loglevel") or logging.WARNING)
        if options.get("logfile"):
            file = WatchedFileHandler(options["logfile"])
            file.setFormatter(root.handlers[0].formatter)
            root.handlers = [file]
        if ignored := sorted(_given() - _HEEDED):
            logger.warning("These options have no effect here: %s.", ", ".join(ignored))
        with _explained():
            if options.get("pidfile"):
                create_pidlock(options["pidfile"])
            self.exitcode = self._serve()

    start = run


def _work(address: BrokerAddress, options: dict[str, Any]) -> int:
    from hermes_tasks.worker.beat import start_beat
    from hermes_tasks.worker.service import Worker

    pool: dict[str, Any] = {}
    if options.get("concurrency"):
        pool["concurrency"] = options["concurrency"]
    if options.get("queues"):
        pool["profiles"] = [_profile_of(queue, address.namespace) for queue in options["queues"]]
    config, state_dir = (environ.get(f"HERMES_TASKS_{it}") or None for it in ("CONFIG", "STATE_DIR"))
    name = options["hostname"] if "hostname" in _given() else None
    worker = Worker(address, config, pool or None, state_dir, name)
    worker.sends_task_events = bool(options.get("task_events"))
    if options.get("beat"):
        start_beat(worker.store)
    return run_worker(worker, environ.get("HERMES_TASKS_MONITOR"))


def _flower(address: BrokerAddress, tornado_argv: tuple[str, ...]) -> None:
    from hermes_tasks.cli.watching import flower

    with _explained():
        context = click.get_current_context()
        context.invoke(flower, arguments=tornado_argv, broker=address.url, namespace=address.namespace)


def _profile_of(queue: str, namespace: str) -> str:
    if len(parts := queue.split(".")) != 3 or parts[0] != namespace:
        raise ConfigError(f"The queue {queue!r} must be named {namespace}.PROFILE.BACKEND.")
    return parts[1]


def _given() -> set[str]:
    if (context := click.get_current_context(silent=True)) is None:
        return set()
    return {it for it in context.params if context.get_parameter_source(it) != ParameterSource.DEFAULT}


@contextmanager
def _explained() -> Iterator[None]:
    """Celery would show a traceback."""
    try:
        yield
    except HermesTasksError as error:
        click.echo(f"hermes-tasks: {error}", err=True)
        raise SystemExit(exit_code_for_error(error)) from None
