"""The gate's last step: whatever a tool or a guest produced, the result is bounded, masked, valid text."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
"""Within what pydantic reads back."""
MAX_MESSAGE_CHARS = 10_000
MAX_NOTICES = 20
MAX_VALUES_FOR_HOOKS = 300_000
MASK_NOTICE = (
    "Secrets in this result are masked, and the real values are still there. To keep one in an edit of its "
    "file, quote its mask exactly. Use a mask nowhere else."
)
# For what a tool adds to text that it has cut itself, such as a marker or a traceback.
_SLACK_CHARS = 12_000
_TINY_CHARS = 2048
_SMALL_BYTES = 128 * 1024
_PLAIN_BYTES = 64 * 1024
_BYTES_PER_VALUE = 250
_BLOB_KEYS = ("blob", "data")
_BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")


class _Bounds(NamedTuple):
    """What bounding a result needs of its call, in a form that can go to a child process."""

    mask: Masker
    longest: int
    notices: list[str]
    keep_secrets: bool


def sanitize_result(
    result: Result, context: ToolContext, *, keep_long_text: bool = False, keep_secrets: bool = False
) -> Result:
    """With `keep_long_text` no text is cut. With `keep_secrets` only the error and the notices are masked.

    An `Unparsed` value is read here, and comes back `Encoded` if it is still large.
    """
    longest = MAX_RESULT_CHARS if keep_long_text else max_text_chars(context)
    bounds = _Bounds(context.mask, longest, context.notices[:MAX_NOTICES], keep_secrets)
    if not isinstance(answer := result.value, Unparsed):
        with hold_slot(context.cancel_scope) if len(str(answer)) > _TINY_CHARS else nullcontext():
            return _bounded(result, bounds)
    limits = ChildLimits(1024 * MIB if answer.data.size > 4 * MIB else 512 * MIB, 60, 600)
    work, what = partial(_read_and_bound, answer, bounds), "The tool ran, but reading its result"
    try:
        return run_in_child(
            work, context.cancel_scope, what, limits, is_small=answer.data.size <= _SMALL_BYTES
        )
    except CallFailedError as error:
        reason = context.cancel_scope.reason
        return _bounded((call_error(reason) if reason else error).result(), bounds)


def _read_and_bound(answer: Unparsed, bounds: _Bounds) -> Result:
    try:
        result = Result(status="ok", value=answer.read(answer.data.read()))
    except CallFailedError as error:
        result = error.result()
    except RecursionError:
        result = _too_large()
    result = _bounded(result, bounds)
    text = Payload(json_chunks(result.value))
    if text.size <= _PLAIN_BYTES:
        return result
    return result.model_copy(update={"value": Encoded(text, _count_values(result.value))})


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(_count_values, value.values()))
    return 1 + sum(map(_count_values, value)) if isinstance(value, list) else 1


@contextmanager
def parse_for_hooks(result: Result, root_session: str) -> Iterator[Result]:
    """Gives the result with a plain value, and reserves the memory for that and for a hook's copy."""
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


def _bounded(result: Result, bounds: _Bounds) -> Result:
    mask = bounds.mask
    cutter = _Cutter(mask.for_program() if bounds.keep_secrets else mask, bounds.longest)
    try:
        value = cutter.cut(result.value)
        cutter.mask = mask
        if bounds.keep_secrets and result.error:  # its words may be the worker's, or a backend's
            value["error"] = cutter.cut(value.get("error"))
        error = result.error and CallError(
            code=result.error.code,
            message=_message(mask(result.error.message)),
            details=cutter.cut(result.error.details),
        )
    except OverflowError:
        return _bounded(_too_large(), bounds._replace(keep_secrets=False))
    notices = [*bounds.notices, *["Text in the result was cut."] * cutter.has_cut]
    notices += [MASK_NOTICE] * cutter.has_masks
    return Result(
        status=result.status,
        value=value,
        error=error,
        notices=list(dict.fromkeys(_message(mask(it)) for it in notices)),
    )


def _too_large() -> Result:
    message = "The tool ran, but its result is too large or too deep to return. Ask for less at once."
    return CallFailedError("limit_exceeded", message, limit="result").result()


def max_text_chars(context: ToolContext) -> int:
    return max(context.profile.tool_output.max_bytes, context.profile.file_read_max_chars) + _SLACK_CHARS


def _message(text: str) -> str:
    return replace_surrogates(cut_middle(text, MAX_MESSAGE_CHARS))


class _Cutter:
    def __init__(self, mask: Masker, longest: int) -> None:
        self.has_cut = self.has_masks = False
        self._longest = longest
        self.mask = mask
        self._room = MAX_RESULT_CHARS
        self._values = 0

    def cut(self, value: Any, depth: int = 0) -> Any:
        self._room -= 4
        if self._room < 0 or depth > MAX_RESULT_DEPTH:
            raise OverflowError
        self._values += 1
        if not self._values % 1000:
            checkpoint()
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {
                self.cut(key): (key in _BLOB_KEYS and self._blob(value, key)) or self.cut(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.cut(item, depth + 1) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    def _text(self, text: str) -> str:
        text = self.mask(text)
        self.has_masks = self.has_masks or self.mask.contains_secret_mask(text)
        if len(text) > self._longest:
            self.has_cut, text = True, cut_middle(text, self._longest)
        self._room -= len(text)
        return replace_surrogates(text)

    def _blob(self, block: dict[str, Any], key: str) -> str | None:
        """An image or the like, which a cut would spoil, as would a mask for what only looks like a token."""
        data = block[key]
        is_blob = key == "blob" or block.get("type") in ("image", "audio")
        if not (
            is_blob and isinstance(data, str) and _BASE64.fullmatch(data)
        ) or self.mask.contains_known_secret(data):
            return None
        self._room -= len(data)
        if self._room < 0:
            raise OverflowError
        return data
