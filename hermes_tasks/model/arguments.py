"""Encodes and decodes a call's arguments as JSON, within limits that client and worker both apply."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from hermes_tasks.model.result import CallFailedError

MIB = 1024 * 1024
MAX_ARGUMENT_BYTES = 16 * MIB
MAX_PROGRAM_BYTES = MIB
MAX_NESTING = 64
_SCALARS = frozenset((str, int, float, bool, type(None)))


def encode_arguments(arguments: object) -> str:
    """Return the arguments as canonical JSON, whether they are given as a mapping or as JSON text.

    Equal arguments produce equal text, which lets an idempotency key be checked by comparing the two.
    """
    value = arguments
    for _ in range(2):  # models sometimes encode them twice
        value = decode_arguments(value) if isinstance(value, str) else value
    if value is None:
        value = {}
    if not isinstance(value, Mapping):
        raise CallFailedError("invalid_arguments", "The arguments must be a JSON object.")
    check_nesting(value)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True, default=_to_json_value)
    except (TypeError, ValueError) as error:
        raise CallFailedError("invalid_arguments", f"The arguments are not JSON: {error}.") from None
    _check_text(text)
    return text


def decode_arguments(text: str) -> Any:
    """Parse JSON arguments. Raise `CallFailedError` if they are invalid, too large or too deep."""
    _check_text(text)
    try:
        value = json.loads(text, strict=False) if text.strip() else {}
    except RecursionError:
        raise _nesting_error() from None
    except ValueError as error:
        raise CallFailedError("invalid_arguments", f"The arguments are not JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    if "\\ud" in text or "\\uD" in text:  # an escape sequence can also produce a lone surrogate
        _check_text(json.dumps(value, ensure_ascii=False))
    return value


def check_nesting(value: object) -> None:
    if is_nested_deeper(value, MAX_NESTING):
        raise _nesting_error()


def is_nested_deeper(value: object, levels: int) -> bool:
    """Return whether containers are nested more than `levels` deep. A circular value always is."""
    if not isinstance(value, list | tuple | dict | Mapping):
        return False
    if levels == 0:
        return True
    for item in value if isinstance(value, list | tuple) else value.values():
        if type(item) not in _SCALARS and is_nested_deeper(item, levels - 1):
            return True
    return False


def count_values(value: object, limit: int) -> int:
    """Count a JSON value and all the values inside it, stopping at `limit`."""
    return sum(1 for _ in islice(_walk_values(value), limit))


def has_more_values(value: object, limit: int) -> bool:
    return count_values(value, limit + 1) > limit


def _walk_values(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk_values(item)


def _check_text(text: str) -> None:
    """Raise `CallFailedError` if the text is too large or cannot be encoded as UTF-8."""
    try:
        size = len(text) if len(text) > MAX_ARGUMENT_BYTES else len(text.encode())
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        message = f"The arguments hold {half}, which is half of a surrogate pair and not a character."
        raise CallFailedError("invalid_arguments", message) from None
    if size > MAX_ARGUMENT_BYTES:
        message = (
            f"The arguments are over the limit of {MAX_ARGUMENT_BYTES // MIB} MiB. Send the data in parts."
        )
        raise CallFailedError("limit_exceeded", message, limit="arguments")


def _to_json_value(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"they hold a value of type {type(value).__name__}")


def _nesting_error() -> CallFailedError:
    message = f"The arguments are nested more than {MAX_NESTING} levels deep."
    return CallFailedError("limit_exceeded", message, limit="nesting")
