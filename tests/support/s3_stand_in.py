"""A server on loopback that gives the errors of S3 that SeaweedFS cannot be made to give."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.seaweed import set_aws_variables


@contextmanager
def answering(monkeypatch, status, code):
    """Point the `AWS_*` variables at a server that answers with this error. Yield the requests' paths."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            # Amazon's replies also repeat the key's id.
            body = f"<Error><Code>{code}</Code><Message>{self.headers['Authorization']}</Message></Error>"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_PUT = do_DELETE = answer  # noqa: N815

        def log_message(self, *_arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_aws_variables(monkeypatch, server.server_port, "the-key-id", "the-secret")
        try:
            yield requests
        finally:
            server.shutdown()
