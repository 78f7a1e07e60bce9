"""Moves the contents of an edit's files in pieces, so that the worker never holds them whole.

The contents are joined, and each file or step says how long its own is. Most edits fit in one piece, which
travels in the request or the answer itself.
"""

from __future__ import annotations

import io

from .requests import Request, failure, pack, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

PIECE_BYTES = 128 * 1024
WINDOW = 3
"""How many pieces may be on their way to the worker. It replies to each."""


def send_files(request: Request, files: list[dict[str, Any]]) -> None:
    """Answers the request with `files`, each with its `data` replaced by a `length`."""
    contents = [file.pop("data", b"") for file in files]
    for file, content in zip(files, contents):
        file["length"] = len(content)
    size, stream = sum(map(len, contents)), io.BytesIO(b"".join(contents))

    def send_next(_: object = None) -> None:
        piece = pack(stream.read(PIECE_BYTES))
        if stream.tell() < size:
            request.send("piece", data=piece)
        else:
            request.done(files=files, data=piece)

    _listen(request, send_next)
    for _ in range(WINDOW):
        send_next()


def receive_steps(request: Request, commit: Callable[[Request], None]) -> None:
    """Calls `commit` once each step with a `length` has its `data`. An earlier cancel changes nothing."""
    writes = [step for step in request.arguments["steps"] if "length" in step]
    size, stream = sum(step["length"] for step in writes), io.BytesIO()

    def take(message: dict[str, Any]) -> None:
        try:
            stream.write(unpack(message["data"]))
            if stream.tell() >= size:
                stream.seek(0)
                for step in writes:
                    step["data"] = stream.read(step["length"])
                stream.close()
                commit(request)
        except Exception as error:
            request.finish(failure(error))

    _listen(request, take)
    take(request.arguments)
    request.send("ready")


def _listen(request: Request, on_reply: Callable[[dict[str, Any]], None]) -> None:
    def let_go() -> None:
        # Or the cycle through these would keep the contents in memory until a collection.
        request.on_reply, request.on_cancel, request.on_finish = len, int, int

    request.on_reply, request.on_finish = on_reply, let_go
    request.on_cancel = lambda: request.finish({"kind": "stopped"})
