"""Tools whose answers are as large or as awkward as the limits allow.

It is a plugin, a gateway tool and, when it is run, an MCP server on its standard streams.
"""

import json
import sys

MEGA = 1_000_000


def make(kind):
    return {
        "text": lambda: "a line of text " * MEGA + "\N{GRINNING FACE}",
        "lists": lambda: [[]] * (3 * MEGA),
        "rows": lambda: [f"row {number} " * 1000 for number in range(1400)],
        "secrets": lambda: "a://b:c1X@d " * MEGA,
        "nothing": lambda: "",
    }[kind]()


def answer(kind: str, padding: list | None = None):
    """Answers with a large value."""
    return make(kind)


def serve():
    for request in map(json.loads, sys.stdin):
        reply = {"error": {"code": -32601, "message": "No such method"}}
        if request["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "large", "version": "1"}}
            reply = {"result": {"protocolVersion": "2025-11-25", **about}}
        elif request["method"] == "tools/list":
            reply = {"result": {"tools": [{"name": "answer", "inputSchema": {"type": "object"}}]}}
        elif request["method"] == "tools/call":
            value = make(request["params"]["arguments"]["kind"])
            texts = [{"type": "text", "text": value}] if isinstance(value, str) else []
            reply = {"result": {"content": texts, **({} if texts else {"structuredContent": {"it": value}})}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    serve()
else:
    from hermes_tasks.plugin import tool

    large_answer = tool(name="large_answer")(answer)
