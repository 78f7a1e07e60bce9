"""Creates the Celery application. It never becomes the current one, so a gateway's own is not affected."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from celery import Celery
from redis.connection import parse_url

from hermes_tasks.broker.kombu_patches import patch_connection
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import CONNECT_TIMEOUT, BrokerAddress


class App(Celery):  # type: ignore[misc]
    """A Celery application that ignores the `CELERY_*` broker variables, which would override its URL."""

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return patch_connection(super().connection_for_read(self.conf.get("broker_url"), **options))

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self.conf.get("broker_url"), **options)


def make_app(address: BrokerAddress) -> App:
    url, tls = _to_kombu_settings(address)
    app = App("hermes_tasks", set_as_current=False, backend="disabled", loader="app", fixups=[])
    app.conf.update(
        broker_url=url,
        broker_use_ssl=tls,
        control_exchange=address.namespace,
        event_exchange=f"{address.namespace}.events",
        event_queue_prefix=f"{address.namespace}.events",
        task_default_queue=f"{address.namespace}.unrouted",
        beat_schedule={"sweep": {"task": "sweep", "schedule": TIMINGS.sweep_interval}},
        result_expires=None,  # otherwise beat would schedule a clean-up of a backend that is disabled
        accept_content=["json"],
        # Late acknowledgement, prefetching and ack emulation can each deliver a message twice after a fault.
        # None is needed, because the call's record says whether it still has to run.
        task_acks_late=False,
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_disable_rate_limits=True,
        task_ignore_result=True,
        task_publish_retry=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # otherwise the worker exits when its server becomes a replica
        broker_transport_options={
            "ack_emulation": False,
            "priority_steps": [0],
            "socket_timeout": 5,
            "socket_connect_timeout": CONNECT_TIMEOUT,
            "health_check_interval": 3,  # ends a read that a dead server will never answer
            **_sentinel_options(address),
        },
    )
    return app


def wrap_revoke(app: App, wrapper: Callable[..., Any]) -> None:
    """Make `app.control.revoke(...)` call `wrapper(original_revoke, ...)` instead."""
    app.control.revoke = partial(wrapper, app.control.revoke)


def node_name(namespace: str, worker: str) -> str:
    """Return the name under which Celery's own tools show a worker."""
    return worker if "@" in worker else f"{namespace}@{worker}"


def _url_options(address: BrokerAddress) -> dict[str, Any]:
    return dict(parse_url(address.server_url))  # type: ignore[no-untyped-call]


def _sentinel_options(address: BrokerAddress) -> dict[str, Any]:
    if (sentinels := address.sentinels) is None:
        return {}
    return {"master_name": sentinels.master, "sentinel_kwargs": sentinels.options(_url_options(address))}


def _to_kombu_settings(address: BrokerAddress) -> tuple[str, dict[str, Any] | bool]:
    """Return the values of `broker_url` and `broker_use_ssl` for an address."""
    options = _url_options(address)
    login = ":".join(quote(options.get(part, ""), safe="") for part in ("username", "password"))
    login = "" if login == ":" else f"{login}@"
    database = options.get("db", 0)
    if "path" in options:
        return f"redis+socket://{login}{quote(options['path'])}?virtual_host={database}", False
    scheme, hosts = "redis", [(options.get("host", "localhost"), options.get("port", 6379))]
    if sentinels := address.sentinels:
        scheme, hosts = "sentinel", sentinels.hosts
    url = ";".join(f"{scheme}://{login}{_bracket_ipv6(host)}:{port}/{database}" for host, port in hosts)
    if not address.url.startswith("rediss"):
        return url, False
    # By default, kombu would not check the server's certificate.
    given = {name: value for name, value in options.items() if name.startswith("ssl_")}
    return url, {"ssl_cert_reqs": "required", **given}


def _bracket_ipv6(host: str) -> str:
    return f"[{host}]" if ":" in host else host
