"""The HTTP server that serves a worker's `/metrics`, `/healthz` and `/readyz`."""

import logging
import re
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client.exposition import choose_encoder

from hermes_tasks.model.errors import ConfigError
from hermes_tasks.monitoring.metrics import CallMetrics, create_registry
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.monitoring.worker_view import WorkerView

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.ASCII)
_TEXT = "text/plain; charset=utf-8"
logger = logging.getLogger(__name__)


def start_monitor(address: str, worker: WorkerView) -> CallObserver:
    """Serve on `address` in a background thread. Return the observer to which to report calls."""
    parts = _ADDRESS.fullmatch(address.strip())
    if parts is None or int(parts["port"]) > 65535:
        raise ConfigError(f"--monitor must look like 9464, 0.0.0.0:9464 or [::]:9464, and is {address!r}.")
    try:
        server = _MonitorServer(parts["ipv6"] or parts["host"] or "127.0.0.1", int(parts["port"]), worker)
    except OSError as error:
        raise ConfigError(f"--monitor cannot listen on {address}: {error.strerror}.") from None
    observer = CallMetrics(server.registry)
    threading.Thread(target=server.serve_forever, name="monitor", daemon=True).start()
    host, port, *_ = server.socket.getsockname()
    logger.info("Metrics and health are at http://%s:%d.", f"[{host}]" if ":" in host else host, port)
    return observer


class _MonitorServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, worker: WorkerView) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._worker = worker
        self.registry = create_registry(worker)

    def respond(self, path: str, accept: str) -> tuple[int, str, bytes]:
        """Return the status, the content type and the body for a request."""
        if path == "/metrics":
            encode, content_type = choose_encoder(accept)
            return 200, content_type, encode(self.registry)
        if path not in ("/healthz", "/readyz"):
            return 404, _TEXT, b"There are /metrics, /healthz and /readyz.\n"
        health = self._worker.get_health()
        # Only a stuck worker needs a restart. During a Redis outage one would just kill the running calls.
        if path == "/healthz" and health != "stuck":
            health = "ok"
        return 200 if health == "ok" else 503, _TEXT, f"{health}\n".encode()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("A request to the monitor failed")


class _Handler(BaseHTTPRequestHandler):
    server: _MonitorServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client has disconnected
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self.server.respond(self.path.partition("?")[0], self.headers["Accept"])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any, **__: Any) -> None:
        """Log no requests, since health probes would fill the log."""
