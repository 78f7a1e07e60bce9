"""Builds the result of `read_file` from the guest's reply. This may run in a child process."""

import json
import os
from typing import Any, NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.replies import Base64Bytes
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.tools.key_lines import KeyBlocks, masked_key_lines

_IMAGES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".ico"}
EMPTY_RESULT = {
    "content": "",
    "total_lines": 0,
    "file_size": 0,
    "truncated": False,
    "is_binary": False,
    "is_image": False,
}


class _ReadReply(Message):
    size: int
    target: str = ""
    binary: bool = False
    data: Base64Bytes = b""
    total_lines: int = 0
    key_blocks: KeyBlocks = []


class ReadRequest(NamedTuple):
    """The lines that a call asked for, and the limits on its result."""

    path: str
    offset: int
    limit: int
    line_chars: int
    max_chars: int
    is_nested: bool

    @property
    def max_line_chars(self) -> int:
        """The length at which a line is cut. A program gets whole lines, because it may write them back."""
        return self.max_chars if self.is_nested else min(self.line_chars, self.max_chars)


class ReadResult(NamedTuple):
    """The value and notices for the call, and what `PartialReads` needs to know about the read."""

    value: dict[str, Any]
    notices: list[str]
    target: str
    """The file's path with symbolic links resolved."""
    has_cut_lines: bool


def build_result(reply: Payload, read_request: ReadRequest, *, mask: Masker) -> ReadResult:
    window, notices = _ReadReply.model_validate(json.loads(reply.read())), []
    offset, max_line_chars = read_request.offset, read_request.max_line_chars
    if window.binary:
        is_image = os.path.splitext(read_request.path)[1].lower() in _IMAGES
        message = (
            "This file is binary, or text in UTF-16 without a BOM. Use the terminal to inspect or convert it."
        )
        raise CallFailedError(
            "tool_failed", message, value={"file_size": window.size, "is_binary": True, "is_image": is_image}
        )
    text = mask(window.data.decode(errors="replace"))
    lines = text.removesuffix("\n").split("\n") if text else []
    if in_keys := masked_key_lines(mask, window.key_blocks):
        lines = [in_keys.get(number, line) for number, line in enumerate(lines, offset)]
    rows = _number_lines(
        lines,
        offset,
        min(read_request.line_chars, read_request.max_chars),
        read_request.max_chars,
        count_whole=read_request.is_nested,
    )
    value = {
        **EMPTY_RESULT,
        "content": "\n".join(rows),
        "total_lines": window.total_lines,
        "file_size": window.size,
    }
    shown, last = lines[: len(rows)], offset + len(rows) - 1
    has_long_lines = max(map(len, shown), default=0) > max_line_chars
    if read_request.is_nested:
        ends_in_newline = len(shown) < len(lines) or text.endswith("\n")
        plain = "\n".join([it[:max_line_chars] for it in shown] if has_long_lines else shown)
        value["text"] = f"{plain}\n" if ends_in_newline else plain
    if last < window.total_lines:
        hint = f"Lines {offset} to {last} of {window.total_lines} are shown. Go on with offset={last + 1}."
        value |= {"truncated": True, "hint": hint, "next_offset": last + 1}
        if len(rows) < read_request.limit:
            value["truncated_by"] = "bytes"
        if read_request.is_nested:
            notices.append(f"`text` is only part of the file, so do not write it back as the whole. {hint}")
    elif not rows and offset > 1:
        value["hint"] = f"The file has only {window.total_lines} lines."
    if has_long_lines:
        notices.append(
            f"Lines over {max_line_chars:,} characters were cut. Use the terminal to see them whole."
        )
        value["truncated"] = read_request.is_nested or value["truncated"]
    if "\ufffd" in text and (
        sum(line.count("\ufffd", 0, max_line_chars) for line in shown) > window.data.count("\ufffd".encode())
    ):
        notices.append("The file is not all UTF-8. Other bytes are shown as \ufffd; patch keeps them.")
    return ReadResult(value, notices, window.target, has_long_lines)


def _number_lines(
    lines: list[str], first: int, max_line_chars: int, max_chars: int, *, count_whole: bool
) -> list[str]:
    """Return as many numbered rows as fit in `max_chars`, and at least one.

    With `count_whole`, a truncated line counts at its full length, because a program also gets that.
    """
    rows = [f"{number}|{line}" for number, line in enumerate(lines, first)]
    if sum(map(len, rows)) + len(rows) <= max_chars and max(map(len, lines), default=0) <= max_line_chars:
        return rows
    rows = []
    for number, line in enumerate(lines, first):
        row = f"{number}|{line[:max_line_chars]}"
        if len(line) > max_line_chars:
            row += "... [truncated]"
        max_chars -= max(len(row), len(line)) if count_whole else len(row)
        if rows:
            max_chars -= 1  # the newline before this row
        if max_chars < 0 and rows:
            break
        rows.append(row)
    return rows
