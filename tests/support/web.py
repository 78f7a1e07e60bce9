"""HTTP servers on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


@contextmanager
def http_server(respond, tls=None):
    """Serve `respond(request)`: a body, or a status, headers and a body. A body is bytes, chunks or JSON."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query, given = dict(parse_qsl(url.query)), json.loads(body or "null")
            seen.append(SimpleNamespace(path=url.path, query=query, headers=self.headers, json=given))
            reply = respond(seen[-1])
            status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
            if isinstance(body, dict | list):
                headers, body = {"Content-Type": "application/json", **headers}, json.dumps(body).encode()
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in [body] if isinstance(body, bytes) else body:
                self.wfile.write(piece)

        do_GET = do_POST = handle_request  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # clients hang up on purpose
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            port = server.server_port
            yield SimpleNamespace(url=f"http{'s' if tls else ''}://127.0.0.1:{port}", port=port, seen=seen)
        finally:
            server.shutdown()


class Routes(dict):
    """A `respond` for `http_server` that maps each path to a reply, or to a function that returns one."""

    def __call__(self, request):
        reply = self.get(request.path, (404, {}, b""))
        return reply(request) if callable(reply) else reply


def in_turn(*replies):
    """Return a `respond` that sends these replies in order, and then repeats the last."""
    left = list(replies)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


def typed(body, kind="text/plain", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return 200, {"Content-Type": kind, **headers}, body.encode() if isinstance(body, str) else body


def redirect(location):
    return 302, {"Location": location}, b""


def drip(hung_up=None):
    """A body that goes on until the client hangs up."""
    try:
        while True:
            yield b"x"
            time.sleep(0.05)
    finally:
        if hung_up:
            hung_up.set()
