"""A stand-in for a model's HTTP API, which answers each conversation from a script."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Model(ThreadingHTTPServer):
    """An OpenAI-compatible server. A conversation's first message chooses its script."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Scripted)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.scripts = {}
        self.requests = {}

    def results(self, opening):
        return [it["content"] for it in self.requests[opening]["messages"] if it["role"] == "tool"]

    def reply(self, request):
        first = next(it["content"] for it in request["messages"] if it["role"] == "user")
        if not request.get("tools") or first not in self.scripts:
            return {"content": "A title"}
        self.requests[first] = request
        step = self.scripts[first][sum(it["role"] == "assistant" for it in request["messages"])]
        if isinstance(step, str):
            return {"content": step}
        calls = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in step]
        return {
            "tool_calls": [
                {"index": n, "id": uuid.uuid4().hex, "type": "function", "function": it}
                for n, it in enumerate(calls)
            ]
        }


class _Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self.send_error(404)
        message = {"role": "assistant", **self.server.reply(request)}
        is_streamed = request.get("stream")
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        choice["delta" if is_streamed else "message"] = message
        body = json.dumps({"id": "reply", "model": "scripted", "created": 0, "choices": [choice]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if is_streamed else "application/json")
        self.end_headers()
        return self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if is_streamed else body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model():
    with Model() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
