"""A Daytona environment's stream, through the real SDK and an HTTP server that imitates the service."""

import base64
import json
import os
import threading
from contextlib import ExitStack, closing
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from hermes_tasks.backends import daytona, daytona_retries
from hermes_tasks.backends.base import BackendError
from support.waiting import TIMEOUT

SANDBOX = {"class": "linux", "id": "s", "name": "s", "region_id": "r", "status": "running", "port_map": []}
SANDBOX |= {"cpu": 1, "cores_max": 1, "disk_mib": 1, "memory_mib": 1}
PROCESS = {"id": "p", "kind": "exec", "state": "running", "stdin": "open", "keepLogs": "on_exit_ttl"}
PROCESS |= {"cwd": "/", "createdAt": "2026-01-01T00:00:00Z", "truncatedHead": False}
FRAME = {"cursor": "1", "channel": "stdout", "timestamp": 0, "data": base64.b64encode(b"hello").decode()}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.path.partition("?")[0].rpartition("/")[2]
        if refusals := self.server.refusals.get(action):
            status, headers, fields = refusals.pop(0)
            self.send(status, json.dumps({"message": "Not now", **fields}), **headers)
        elif action == "logs":
            self.send(200, f"event: log\ndata: {json.dumps(FRAME)}\n\n", "text/event-stream")
            self.server.ended.wait()
        elif action == "stdin":
            self.server.written.append(base64.b64decode(json.loads(body)["data"]))
            self.send(204, "")
        else:
            self.send(200, json.dumps(SANDBOX if action == "s" else PROCESS))

    do_GET = do_POST = do_DELETE = answer  # noqa: N815

    def send(self, status, text, kind="application/json", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Type": kind}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    """A server whose `open` returns a new stream, and whose `delays` lists the backend's sleeps."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as streams:
        server.refusals, server.written, server.delays, server.ended = {}, [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        streams.callback(server.shutdown)
        streams.callback(server.ended.set)
        for name in [it for it in os.environ if it.upper().endswith("_PROXY") or it.startswith("DAYTONA_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("DAYTONA_V2_API_URL", url := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DAYTONA_API_KEY", "key")
        monkeypatch.setattr(daytona, "_client", cache(daytona._client.__wrapped__))
        clock = SimpleNamespace(sleep=server.delays.append, monotonic=lambda: sum(server.delays))
        monkeypatch.setattr(daytona_retries, "time", clock)
        streams.callback(daytona._client().close)
        sandbox = daytona._client().get("s", toolbox_url=url, access_token="token")

        def open_stream():
            handle = sandbox.process.start(argv=["cat"], stdin="open")
            return streams.enter_context(closing(daytona._DaytonaProcess(handle, renew=lambda: None)))

        server.open = open_stream
        yield server


@pytest.mark.timeout(TIMEOUT * 2)
def test_a_write_gets_through_while_more_logs_are_followed_than_the_default_pool_holds(service):
    streams = [service.open() for _ in range(101)]
    assert {stream.read() for stream in streams} == {b"hello"}
    streams[0].write(b"input")
    assert service.written == [b"input"]


def test_a_read_waits_as_long_as_a_busy_service_asks(service):
    service.refusals["logs"] = [(429, {"Retry-After": "7"}, {}), (503, {}, {"retry_after_seconds": 9})]
    assert (service.open().read(), service.delays) == (b"hello", [7, 9])


def test_a_write_is_repeated_after_a_rate_limit_and_arrives_once(service):
    service.refusals["stdin"] = [(429, {"Retry-After": "5"}, {})] * 5
    service.open().write(b"input")
    assert (service.written, service.delays) == ([b"input"], [5] * 5)


@pytest.mark.parametrize(
    "refusal", [(503, {}, {}), (429, {}, {"code": "LIMIT_EXCEEDED"}), (429, {"Retry-After": "3600"}, {})]
)
def test_a_write_that_may_have_arrived_or_cannot_soon_succeed_is_not_repeated(service, refusal):
    service.refusals["stdin"] = [refusal]
    with pytest.raises(BackendError, match="Not now"):
        service.open().write(b"input")
    assert (service.written, service.delays) == ([], [])


def test_retries_end_if_the_service_stays_busy(service):
    service.refusals["logs"] = [(503, {}, {})] * 1000
    with pytest.raises(BackendError, match="Not now"):
        service.open().read()
    assert daytona_retries.BUSY_TIMEOUT / 2 < sum(service.delays) <= daytona_retries.BUSY_TIMEOUT
