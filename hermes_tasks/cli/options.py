"""The options that several commands share."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from hermes_tasks.model.address import DEFAULT_NAMESPACE, URL_VARIABLE, BrokerAddress

if TYPE_CHECKING:
    from hermes_tasks.store.connection import Store

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _option(flag: str, metavar: str, text: str, variable: str, **settings: Any) -> Decorator:
    shown = "default" in settings
    return click.option(
        flag, metavar=metavar, help=text, envvar=variable, show_envvar=True, show_default=shown, **settings
    )


def combine(*decorators: Decorator) -> Decorator:
    """Combine several option decorators into one. The help lists the options in this order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


broker_options = combine(
    _option("--broker", "URL", "The Redis server.", URL_VARIABLE),
    _option(
        "--namespace", "NAME", "Prefix of its keys.", "HERMES_TASKS_NAMESPACE", default=DEFAULT_NAMESPACE
    ),
)
config = _option("--config", "FILE", "The worker's profiles.", "HERMES_TASKS_CONFIG")
worker_files = combine(
    config,
    _option("--state-dir", "FOLDER", "Where the worker keeps workspaces.", "HERMES_TASKS_STATE_DIR"),
    _option(
        "--store", "LOCATION", "A folder that workers share, or s3://bucket/prefix.", "HERMES_TASKS_STORE"
    ),
)
profile = _option("--profile", "NAME", "The profile to run in.", "HERMES_TASKS_PROFILE", default="default")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def open_store(broker: str | None, namespace: str) -> closing["Store"]:
    from hermes_tasks.store.connection import Store

    return closing(Store(BrokerAddress.parse(broker, namespace)))
