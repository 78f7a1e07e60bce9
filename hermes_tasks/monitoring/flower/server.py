"""Runs Flower's web server for one fleet."""

import json
import re
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from flower.app import Flower
from flower.urls import settings as web_settings

from hermes_tasks.broker.app import make_app, wrap_revoke
from hermes_tasks.embedded.stack import report_status, reporting_errors
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.monitoring.flower.login import Metrics, Unauthorized, is_authorized
from hermes_tasks.monitoring.flower.mirror import TaskMirror
from hermes_tasks.monitoring.flower.revoke import Revoke, revoke
from hermes_tasks.monitoring.flower.settings import LOOPBACK, configure
from hermes_tasks.store.connection import Store


class _Flower(Flower):  # type: ignore[misc]
    """Flower's application, with our revoke handler, our login check and no task events from workers."""

    def __init__(self, store: Store, options: Any) -> None:
        app = make_app(store.address)
        wrap_revoke(app, partial(revoke, store))
        super().__init__(capp=app, options=options, **web_settings)
        self._prefix = f"/{options.url_prefix.strip('/')}" if options.url_prefix else ""
        metrics = re.escape(f"{self._prefix}/metrics")
        self.add_handlers(".*", [(r".*/api/task/revoke/(.+)", Revoke), (metrics, Metrics)])
        self.events.on_event = partial(self.io_loop.add_callback, self._on_event)

    def find_handler(self, request: Any, **options: Any) -> Any:
        """Check the login for every route. Flower leaves that to each handler, and a new one might not."""
        logins = self.options.basic_auth
        if logins and request.path != f"{self._prefix}/healthcheck" and not is_authorized(request, logins):
            return self.get_handler_delegate(request, Unauthorized)
        return super().find_handler(request, **options)

    def _on_event(self, event: dict[str, Any]) -> None:
        """Apply an event about a worker. Task events are ignored, since `TaskMirror` supplies the tasks."""
        if event["type"].startswith("worker-"):
            self.events.state.event(event)
        if event["type"] == "worker-heartbeat" and event["hostname"] not in self.workers:
            self.update_workers()  # Flower inspects the workers only when it starts


def serve(
    address: BrokerAddress, options: Any, default_login: str, on_ready: Callable[[str], object]
) -> None:
    """Run until SIGTERM or Ctrl-C. `on_ready` receives the URL, and the login if it is `default_login`."""
    store = Store(address)
    store.ping()
    flower = _Flower(store, options)
    try:
        port = flower.start_http_server()
    except OSError as error:
        location = options.unix_socket or f"{options.address}:{options.port}"
        raise ConfigError(f"Flower cannot listen on {location}: {error.strerror}.") from None
    mirror = TaskMirror(store, flower.events.state, flower.io_loop)
    threading.Thread(target=mirror.run, name="mirror", daemon=True).start()
    for signum in (signal.SIGTERM, signal.SIGINT):
        flower.io_loop.asyncio_loop.add_signal_handler(signum, flower.stop)
    login = f" with the login {default_login}" if options.basic_auth == [default_login] else ""
    flower.io_loop.add_callback(on_ready, _url(options, port) + login)
    flower.start()


def _url(options: Any, port: int | None) -> str:
    if options.unix_socket:
        return f"unix://{options.unix_socket}"
    host = options.address or LOOPBACK
    host = f"[{host}]" if ":" in host else host
    prefix = f"/{options.url_prefix.strip('/')}/" if options.url_prefix else ""
    scheme = "https" if options.certfile else "http"
    return f"{scheme}://{host}:{port}{prefix}"


def main() -> None:
    """Run Flower as a service of `up`, with settings from standard input."""
    settings = json.load(sys.stdin)
    with reporting_errors():
        options = configure(settings["arguments"], settings["login"], stays_local=True)
        address = BrokerAddress(settings["url"], settings["namespace"])
        serve(address, options, settings["login"], lambda text: report_status(flower=text))
