"""Sanitizes a result: whatever a tool or a guest produced, it ends up bounded, masked and valid Unicode."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import Encoded, Unparsed, json_chunks
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import cut_middle, replace_surrogates
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import CallError, CallFailedError, Result
from hermes_tasks.offload.inline import checkpoint, hold_slot
from hermes_tasks.offload.jobs import MIB, ChildLimits, run_in_child
from hermes_tasks.tools.context import ToolContext

MAX_RESULT_CHARS = 16 * 1024 * 1024
MAX_RESULT_DEPTH = 150
"""Below the depth at which pydantic would refuse to parse the result in the client."""
MAX_MESSAGE_CHARS = 10_000
MAX_NOTICES = 20
MAX_VALUES_FOR_HOOKS = 300_000
MASK_NOTICE = (
    "Secrets in this result are masked, and the real values are still there. To keep one in an edit of its "
    "file, quote its mask exactly. Use a mask nowhere else."
)
_SLACK_CHARS = 12_000
"""Room for what a tool adds to text that it has already truncated, such as a marker or a traceback."""
_TINY_CHARS = 2048
_SMALL_BYTES = 128 * 1024
_MAX_PARSED_BYTES = 64 * 1024
"""A larger value comes back from the child process as JSON, which the worker never parses."""
_BYTES_PER_VALUE = 250
_BLOB_KEYS = ("blob", "data")
_BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")


class _Options(NamedTuple):
    """What sanitizing needs to know about the call, in a form that can be sent to a child process."""

    mask: Masker
    max_chars: int
    notices: list[str]
    keep_secrets: bool


def sanitize_result(
    result: Result, context: ToolContext, *, keep_long_text: bool = False, keep_secrets: bool = False
) -> Result:
    """Return the result with its secrets masked, its long text truncated and the call's notices added.

    With `keep_long_text`, only the limit on the whole result applies. With `keep_secrets`, only the error and
    the notices are masked. An `Unparsed` value is parsed here, and comes back `Encoded` if it is still large.
    """
    max_chars = MAX_RESULT_CHARS if keep_long_text else max_text_chars(context)
    options = _Options(context.mask, max_chars, context.notices[:MAX_NOTICES], keep_secrets)
    if isinstance(result.value, Unparsed):
        return _sanitize_in_child(result.value, options, context.cancel_scope)
    if len(str(result.value)) <= _TINY_CHARS:
        return _sanitize(result, options)
    with hold_slot(context.cancel_scope):
        return _sanitize(result, options)


def _sanitize_in_child(unparsed: Unparsed, options: _Options, cancel_scope: CancelScope) -> Result:
    size = unparsed.data.size
    memory = 1024 * MIB if size > 4 * MIB else 512 * MIB
    limits = ChildLimits(memory_bytes=memory, cpu_seconds=60, wall_seconds=600)
    work, what = partial(_parse_and_sanitize, unparsed, options), "The tool ran, but reading its result"
    try:
        return run_in_child(work, cancel_scope, what, limits, is_small=size <= _SMALL_BYTES)
    except CallFailedError as error:
        # The child's own error for a cancellation would say that the call has not started.
        failure = call_error(cancel_scope.reason) if cancel_scope.reason else error
        return _sanitize(failure.result(), options)


def _parse_and_sanitize(unparsed: Unparsed, options: _Options) -> Result:
    try:
        result = Result(status="ok", value=unparsed.read(unparsed.data.read()))
    except CallFailedError as error:
        result = error.result()
    except RecursionError:
        result = _too_large_result()
    result = _sanitize(result, options)
    text = Payload(json_chunks(result.value))
    if text.size <= _MAX_PARSED_BYTES:
        return result
    return result.model_copy(update={"value": Encoded(text, _count_values(result.value))})


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(_count_values, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(_count_values, value))
    return 1


@contextmanager
def parse_for_hooks(result: Result, root_session: str) -> Iterator[Result]:
    """Yield the result with its value parsed, and with memory reserved for that and for a hook's copy."""
    if not isinstance(value := result.value, Encoded):
        yield result
        return
    if value.value_count > MAX_VALUES_FOR_HOOKS:
        message = (
            f"The tool ran, but its result holds over {MAX_VALUES_FOR_HOOKS:,} values, which is more than "
            "the operator's hooks are given. Ask for less at once."
        )
        raise CallFailedError("limit_exceeded", message, limit="result", started=True)
    size = 9 * value.json.size + value.value_count * _BYTES_PER_VALUE
    with reserve(size, CancelScope.shielded(root_session)):  # hooks see the result of a cancelled call too
        yield result.model_copy(update={"value": json.loads(value.json.text())})


def _sanitize(result: Result, options: _Options) -> Result:
    mask = options.mask
    sanitizer = _ValueSanitizer(mask.for_program() if options.keep_secrets else mask, options.max_chars)
    try:
        value = sanitizer.sanitize(result.value)
        sanitizer.mask = mask
        if options.keep_secrets and result.error:  # an error's text may come from the worker or a backend
            value["error"] = sanitizer.sanitize(value.get("error"))
        error = result.error and CallError(
            code=result.error.code,
            message=_clean_message(mask(result.error.message)),
            details=sanitizer.sanitize(result.error.details),
        )
    except OverflowError:
        return _sanitize(_too_large_result(), options._replace(keep_secrets=False))
    notices = list(options.notices)
    if sanitizer.has_cut:
        notices.append("Text in the result was cut.")
    if sanitizer.has_masks:
        notices.append(MASK_NOTICE)
    return Result(
        status=result.status,
        value=value,
        error=error,
        notices=list(dict.fromkeys(_clean_message(mask(it)) for it in notices)),
    )


def _too_large_result() -> Result:
    message = "The tool ran, but its result is too large or too deep to return. Ask for less at once."
    return CallFailedError("limit_exceeded", message, limit="result").result()


def max_text_chars(context: ToolContext) -> int:
    """Return the length above which the gate truncates a string in a result."""
    return max(context.profile.tool_output.max_bytes, context.profile.file_read_max_chars) + _SLACK_CHARS


def _clean_message(text: str) -> str:
    return replace_surrogates(cut_middle(text, MAX_MESSAGE_CHARS))


class _ValueSanitizer:
    """Copies a JSON value, masking and truncating its strings. Too large a value raises `OverflowError`."""

    def __init__(self, mask: Masker, max_chars: int) -> None:
        self.has_cut = self.has_masks = False
        self._max_chars = max_chars
        self.mask = mask
        self._chars_left = MAX_RESULT_CHARS
        self._values = 0

    def sanitize(self, value: Any, depth: int = 0) -> Any:
        self._chars_left -= 4
        if self._chars_left < 0 or depth > MAX_RESULT_DEPTH:
            raise OverflowError
        self._values += 1
        if not self._values % 1000:
            checkpoint()
        if isinstance(value, str):
            return self._sanitize_text(value)
        if isinstance(value, dict):
            return self._sanitize_object(value, depth)
        if isinstance(value, list):
            return [self.sanitize(item, depth + 1) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    def _sanitize_text(self, text: str) -> str:
        text = self.mask(text)
        self.has_masks = self.has_masks or self.mask.contains_secret_mask(text)
        if len(text) > self._max_chars:
            self.has_cut, text = True, cut_middle(text, self._max_chars)
        self._chars_left -= len(text)
        return replace_surrogates(text)

    def _sanitize_object(self, value: dict[str, Any], depth: int) -> dict[str, Any]:
        sanitized = {}
        for key, item in value.items():
            name = self.sanitize(key)
            if key in _BLOB_KEYS and self._is_blob(value, key):
                self._chars_left -= len(item)
                if self._chars_left < 0:
                    raise OverflowError
                sanitized[name] = item
            else:
                sanitized[name] = self.sanitize(item, depth + 1)
        return sanitized

    def _is_blob(self, block: dict[str, Any], key: str) -> bool:
        """Return whether a field is base64 data, such as an image, that must stay unchanged.

        Truncating would corrupt it, and so would masking a part that only looks like a token.
        """
        data = block[key]
        if key != "blob" and block.get("type") not in ("image", "audio"):
            return False
        if not (data and isinstance(data, str) and _BASE64.fullmatch(data)):
            return False
        return not self.mask.contains_known_secret(data)
