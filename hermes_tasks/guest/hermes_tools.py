"""The tools that a program can call. Each gives the tool's result; a failure is a result with an `error`."""

from __future__ import annotations

import json
import os
import socket
import time

from ..protocol import frames
from . import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

__all__ = [
    "json_parse",
    "patch",
    "read_file",
    "retry",
    "search_files",
    "shell_quote",
    "terminal",
    "tool_call",
    "tool_describe",
    "tool_search",
    "web_extract",
    "web_search",
    "write_file",
]

_tool_socket: socket.socket
_key = b"C"
_idle_connections: list[socket.socket] = []


def connect(tool_socket_fd: int, key: bytes = _key) -> None:
    global _tool_socket, _key
    _key = key
    for name in __all__:  # so that the functions can be pickled for a child process
        globals()[name].__module__ = "hermes_tools"
    os.set_inheritable(tool_socket_fd, False)
    _tool_socket = socket.socket(fileno=tool_socket_fd)
    os.register_at_fork(after_in_child=_close_connections)


def terminal(command: str, timeout: int | None = None, workdir: str | None = None) -> Any:
    return _call("terminal", locals())


def read_file(path: str, offset: int = 1, limit: int = 500) -> Any:
    return _call("read_file", locals())


def write_file(path: str, content: str, cross_profile: bool = False) -> Any:
    return _call("write_file", locals())


def patch(
    path: str | None = None,
    old_string: str | None = None,
    new_string: str | None = None,
    replace_all: bool = False,
    mode: str = "replace",
    patch: str | None = None,
    cross_profile: bool = False,
) -> Any:
    return _call("patch", locals())


def search_files(
    pattern: str,
    target: str = "content",
    path: str = ".",
    file_glob: str | None = None,
    limit: int = 50,
    offset: int = 0,
    output_mode: str = "content",
    context: int = 0,
) -> Any:
    return _call("search_files", locals())


def web_search(query: str, limit: int = 5) -> Any:
    return _call("web_search", locals())


def web_extract(urls: list[str], char_limit: int | None = None) -> Any:
    return _call("web_extract", locals())


def tool_search(query: str = "", limit: int | None = None) -> Any:
    return _call("tool_search", locals())


def tool_describe(name: str, format: str = "json") -> Any:
    return _call("tool_describe", locals())


def tool_call(name: str, arguments: dict[str, Any] | str | None = None) -> Any:
    return _call("tool_call", locals())


def json_parse(text: str) -> Any:
    """Like `json.loads`, but allows control characters inside strings."""
    return json.loads(text, strict=False)


def shell_quote(s: str) -> str:
    import shlex

    return shlex.quote(os.fspath(s))


def retry(fn: Callable[[], Any], max_attempts: int = 3, delay: float = 2) -> Any:
    """Calls `fn` until it does not raise, doubling the delay between attempts."""
    for attempt in range(max_attempts - 1):
        try:
            return fn()
        except Exception:
            time.sleep(delay * 2**attempt)
    return fn()


def _call(tool: str, arguments: dict[str, Any]) -> Any:
    text = json.dumps(arguments, ensure_ascii=False, default=_path_as_text)
    # A lone surrogate becomes an escape, which the worker rejects with a clear error.
    body = text.encode("utf-8", "backslashreplace")
    if len(body) > frames.MAX_CALL_BYTES:
        return {"error": "The arguments are over the limit of 16 MiB. Send the data in parts."}
    connection = _take_connection()
    try:
        for frame in frames.encode(0, {"tool": tool, "body": body}):
            connection.sendall(frame)
        decoder, replies = frames.MessageDecoder(), []  # type: ignore[var-annotated]
        while not replies:
            data = connection.recv(frames.MAX_FRAME_BYTES)
            if not data:
                raise ConnectionError(f"The call of {tool} got no reply.")
            replies = decoder.feed(data)
    except BaseException:
        connection.close()  # otherwise, the next call would receive this call's reply
        raise
    _idle_connections.append(connection)
    return frames.parse(replies[0][1])["value"]


def _take_connection() -> socket.socket:
    """Return an idle connection to the guest, or open a new one through the tool socket."""
    try:
        return _idle_connections.pop()
    except IndexError:
        ours, theirs = socket.socketpair()
    ours.settimeout(None)  # the program may have set a default timeout
    with theirs:
        descriptors.send(_tool_socket, _key, [theirs.fileno()])
    return ours


def _close_connections() -> None:
    """Close the connections that a forked child has inherited, so that it opens its own."""
    while _idle_connections:
        _idle_connections.pop().close()


def _path_as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"A tool takes text, numbers, lists and dicts, not {type(value).__name__}.")
