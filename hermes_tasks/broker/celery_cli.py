"""Hooks into Celery's `celery` program, so that its `worker`, `beat` and `flower` commands run our code.

`tests/dependencies/test_flower.py` checks what this module assumes about those commands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
from celery.platforms import create_pidlock
from click.core import ParameterSource

from hermes_tasks.broker.app import App

SUPPORTED_OPTIONS = {
    # Passed on in `ServiceOptions`.
    *("hostname", "loglevel", "logfile", "pidfile", "concurrency", "queues", "beat", "task_events"),
    # Applied by Celery before it calls us.
    *("uid", "gid", "umask"),
    # Always the case for our workers.
    *("without_gossip", "without_mingle"),
}


@dataclass(frozen=True)
class ServiceOptions:
    """The options of `celery worker` or `celery beat`."""

    hostname: str | None
    loglevel: int | None
    logfile: str | None
    pidfile: str | None
    concurrency: int | None
    queues: list[str]
    beat: bool
    task_events: bool
    unsupported: list[str]
    """The names of the other options that were given, which have no effect."""


RunService = Callable[[ServiceOptions], int]
"""Runs a service until it stops, and returns the process's exit code."""


def is_in_command() -> bool:
    """Return whether a click command, such as `celery`, is running in this thread."""
    return click.get_current_context(silent=True) is not None


def get_broker_option() -> str | None:
    """Return the URL that was given as `celery --broker`, if any."""
    context = click.get_current_context(silent=True)
    return context.find_root().params.get("broker") if context else None


def replace_commands(
    app: App, *, worker: RunService, beat: RunService, flower: Callable[[tuple[str, ...]], None]
) -> None:
    """Make Celery's commands call these functions. `flower` receives Flower's unparsed options."""
    # The commands run `app.Worker(**options).start()` and `app.Beat(**options).run()`.
    app.Worker = partial(_ServiceAdapter, worker)
    app.Beat = partial(_ServiceAdapter, beat)
    # Flower's command has no such hook, so replace its callback, which runs after the app is loaded.
    context = click.get_current_context(silent=True)
    if context and context.invoked_subcommand == "flower" and isinstance(context.command, click.Group):
        command = context.command.get_command(context, "flower")
        assert command is not None
        command.callback = lambda tornado_argv: flower(tornado_argv)


def lock_pidfile(path: str) -> None:
    """Write a PID file that is removed at exit. Exit at once if a running process already holds it."""
    create_pidlock(path)


class _ServiceAdapter:
    """Has the part of the interface of Celery's `Worker` and `Beat` that their commands use."""

    exitcode = 0

    def __init__(self, run_service: RunService, **options: Any) -> None:
        self._run_service = run_service
        self._options = options

    def run(self) -> None:
        options, given = self._options, _explicit_option_names()
        self.exitcode = self._run_service(
            ServiceOptions(
                hostname=options["hostname"] if "hostname" in given else None,  # Celery fills in a default
                loglevel=options.get("loglevel"),
                logfile=options.get("logfile"),
                pidfile=options.get("pidfile"),
                concurrency=options.get("concurrency"),
                queues=list(options.get("queues") or ()),
                beat=bool(options.get("beat")),
                task_events=bool(options.get("task_events")),
                unsupported=sorted(given - SUPPORTED_OPTIONS),
            )
        )

    start = run


def _explicit_option_names() -> set[str]:
    """Return the names of the running command's options that are not at their default."""
    if (context := click.get_current_context(silent=True)) is None:
        return set()
    return {it for it in context.params if context.get_parameter_source(it) != ParameterSource.DEFAULT}
