"""How the contents of files travel between the guest and the worker."""

from __future__ import annotations

from .requests import Request, pack, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def send_files(request: Request, files: list[dict[str, Any]]) -> None:
    request.done(files=[{**file, "data": pack(file.get("data", b""))} for file in files])


def take_steps(request: Request) -> list[dict[str, Any]]:
    """Returns the steps of a commit, each write with its `data`."""
    return [{**step, "data": unpack(step.get("data", ""))} for step in request.arguments["steps"]]


def answering_in_body(operation: Callable[[Request], None]) -> Callable[[Request], None]:
    return operation
