"""Reads and writes JSON whose large parts stay in files instead of memory."""

import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from hermes_tasks.common.payload import INLINE_BYTES, Payload

if TYPE_CHECKING:
    from hermes_tasks.model.result import Result

_PLACEHOLDER = secrets.token_hex(16)
"""Stands for a large part while the rest is encoded. It never leaves this process, so no input holds it."""


@dataclass(frozen=True)
class Encoded:
    """A JSON value that is passed on without being parsed. Its text is UTF-8, on one line."""

    json: Payload
    value_count: int = 0
    """The number of values and keys in it, or 0 if they were not counted."""

    @property
    def is_object(self) -> bool:
        return self.json.read(0, 1) == b"{"

    def with_keys(self, **more: Any) -> "Encoded":
        """Return this object with keys appended. When it is parsed, they override keys of the same name."""
        separator = b"" if self.json.read(0, 2) == b"{}" else b","
        end = separator + b"".join(json_chunks(more)).removeprefix(b"{")
        return replace(self, json=Payload(chain(_without_last_byte(self.json.chunks()), [end])))


@dataclass(frozen=True)
class Unparsed:
    """A tool's large response. The gate calls `read` on it in a child process to get the result's value."""

    data: Payload
    read: Callable[[bytes], Any]
    """A module-level function, or a `partial` of one. It may raise `CallFailedError`."""


def parse_if_small(data: Payload, read: Callable[[bytes], Any]) -> Any:
    """Return `read(data)` if `data` is small. Otherwise return an `Unparsed`, for the gate to parse."""
    return read(data.read()) if data.size <= INLINE_BYTES else Unparsed(data, read)


def json_chunks(value: Any) -> Iterator[bytes]:
    """Yield `value` as one line of JSON. A `Payload` in it becomes a string, and an `Encoded` its value."""
    parts: list[Payload | Encoded] = []

    def substitute(part: object) -> str:
        if not isinstance(part, Payload | Encoded):
            raise TypeError(f"A value of type {type(part).__name__} is not JSON.")
        parts.append(part)
        return _PLACEHOLDER

    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=substitute)
    # `surrogatepass` preserves file names and environment variables that are not valid UTF-8.
    first, *rest = text.encode("utf-8", "surrogatepass").split(f'"{_PLACEHOLDER}"'.encode())
    del text
    yield first
    for part, following in zip(parts, rest, strict=True):
        yield from part.json.chunks() if isinstance(part, Encoded) else _as_string(part)
        yield following


def result_chunks(result: "Result") -> Iterator[bytes]:
    """Yield a result as the JSON that `Result.model_validate_json` reads. Its value may be `Encoded`."""
    if not isinstance(result.value, Encoded):
        return iter([result.model_dump_json(exclude={"text"}, exclude_defaults=True).encode()])
    rest = result.model_dump(mode="json", exclude={"text", "value"}, exclude_defaults=True)
    return json_chunks(rest | {"value": result.value})


def with_proposals(result: "Result", shown: object) -> "Result":
    """Return the result with `shown` under the key `proposals` of its value, which may be `Encoded`."""
    if isinstance(result.value, Encoded):  # only a program has proposals, and its value is an object
        return result.model_copy(update={"value": result.value.with_keys(proposals=shown)})
    value = result.value if isinstance(result.value, dict) else {"result": result.value}
    return result.model_copy(update={"value": {**value, "proposals": shown}})


def _as_string(text: Payload) -> Iterator[bytes]:
    yield b'"'
    for piece in text.text_chunks():
        yield json.dumps(piece, ensure_ascii=False)[1:-1].encode()
    yield b'"'


def _without_last_byte(chunks: Iterator[bytes]) -> Iterator[bytes]:
    held = next(chunks)
    for chunk in chunks:
        yield held
        held = chunk
    yield held[:-1]
