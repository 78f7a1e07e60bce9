"""How the contents of files travel, so that the worker can pass them on without holding or parsing them.

The contents of an edit's files are joined, and each file or step says how long its own is.
"""

from __future__ import annotations

import io
import json

from .requests import Request, decode_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .requests import Handler


def send_files(request: Request, files: list[dict[str, Any]]) -> None:
    """Answers with `files`. Their `data` goes in the body, and leaves a `length` in its place."""
    contents = [file.pop("data", b"") for file in files]
    for file, content in zip(files, contents):
        file["length"] = len(content)
    request.done(files=files, body=b"".join(contents))


def attach_step_data(request: Request) -> None:
    """Gives each step that has a `length` its `data`, and calls `commit`."""
    with io.BytesIO(decode_bytes(request.arguments.pop("contents"))) as contents:
        for step in request.arguments["steps"]:
            step["data"] = contents.read(step.get("length", 0))


def with_reply_in_body(handler: Handler) -> Handler:
    """Returns the operation with the facts of its answer moved into the body, as JSON."""

    def wrapper(request: Request) -> None:
        def finish(message: dict[str, Any], last: bool) -> None:
            if message["kind"] == "done":
                message = {"kind": "done", "body": json.dumps(message).encode()}
            request.finish(message)

        inner = Request(request.arguments, request.session_ref, finish)
        inner.notices = request.notices
        handler(inner)
        request.on_cancel = inner.on_cancel

    return wrapper
