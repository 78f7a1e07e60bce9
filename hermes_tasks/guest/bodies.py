"""Moves large data into a message's raw body, which the worker can forward without parsing or holding it.

The contents of an edit's files are concatenated into one body, and each file or step gives its own length.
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
    """Reply with `files`. The `data` of each file moves to the body, and is replaced by a `length`."""
    contents = [file.pop("data", b"") for file in files]
    for file, content in zip(files, contents):
        file["length"] = len(content)
    request.done(files=files, body=b"".join(contents))


def attach_step_data(request: Request) -> None:
    """Split the request's `contents` into a `data` field for each step, by the steps' lengths."""
    with io.BytesIO(decode_bytes(request.arguments.pop("contents"))) as contents:
        for step in request.arguments["steps"]:
            step["data"] = contents.read(step.get("length", 0))


def with_reply_in_body(handler: Handler) -> Handler:
    """Wrap a handler so that the fields of its `done` message are sent as JSON in the body."""

    def wrapper(request: Request) -> None:
        def finish(message: dict[str, Any], is_last: bool) -> None:
            if message["kind"] == "done":
                message = {"kind": "done", "body": json.dumps(message).encode()}
            request.finish(message)

        inner = Request(request.arguments, request.session_ref, finish)
        inner.notices = request.notices
        handler(inner)
        request.on_cancel = inner.on_cancel

    return wrapper
