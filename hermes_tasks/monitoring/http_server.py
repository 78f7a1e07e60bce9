"""A worker's HTTP listener, for its metrics and its health."""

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
from hermes_tasks.monitoring.metrics import create_registry
from hermes_tasks.worker.service import Worker

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.ASCII)
_TEXT = "text/plain; charset=utf-8"
logger = logging.getLogger(__name__)


def start_monitor(address: str, worker: Worker, ready: threading.Event) -> None:
    parts = _ADDRESS.fullmatch(address.strip())
    if parts is None or int(parts["port"]) > 65535:
        raise ConfigError(f"--monitor must look like 9464, 0.0.0.0:9464 or [::]:9464, and is {address!r}.")
    try:
        server = _Server(parts["ipv6"] or parts["host"] or "127.0.0.1", int(parts["port"]), worker, ready)
    except OSError as error:
        raise ConfigError(f"--monitor cannot listen on {address}: {error.strerror}.") from None
    threading.Thread(target=server.serve_forever, name="monitor", daemon=True).start()
    host, port, *_ = server.socket.getsockname()
    logger.info("Metrics and health are at http://%s:%d.", f"[{host}]" if ":" in host else host, port)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, worker: Worker, ready: threading.Event) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._worker = worker
        self._ready = ready
        self._registry = create_registry(worker)

    def answer(self, path: str, accept: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            encode, content_type = choose_encoder(accept)
            return 200, content_type, encode(self._registry)
        if path not in ("/healthz", "/readyz"):
            return 404, _TEXT, b"There are /metrics, /healthz and /readyz.\n"
        problem = self._find_problem(wants_ready=path == "/readyz")
        return 503 if problem else 200, _TEXT, f"{problem or 'ok'}\n".encode()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("A request to the monitor failed")

    def _find_problem(self, *, wants_ready: bool) -> str | None:
        """An outage of Redis leaves a worker alive, since a restart would only kill its running calls."""
        lease = self._worker.lease
        if lease and lease.is_stuck:
            return "stuck"
        if not wants_ready:
            return None
        if not (lease and self._ready.is_set()):
            return "starting"
        return "stopping" if lease.is_ending else "no broker" if lease.has_lapsed else None


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # whoever asked has not waited
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self.server.answer(self.path.partition("?")[0], self.headers["Accept"])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any, **__: Any) -> None:
        """Probes would fill the log."""
