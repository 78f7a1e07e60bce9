"""From the lines that a guest read to the result of `read_file`. It can run in a child process."""

import json
import os
from typing import Any, NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.replies import Base64Bytes
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.tools.key_lines import KeyBlocks, masked_key_lines

_IMAGES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".ico"}
NOTHING = {
    "content": "",
    "total_lines": 0,
    "file_size": 0,
    "truncated": False,
    "is_binary": False,
    "is_image": False,
}


class _Window(Message):
    size: int
    target: str = ""
    binary: bool = False
    data: Base64Bytes = b""
    total_lines: int = 0
    key_blocks: KeyBlocks = []


class Asked(NamedTuple):
    path: str
    offset: int
    limit: int
    line_chars: int
    room: int
    is_nested: bool

    @property
    def widest(self) -> int:
        """A program gets its lines whole, because it may well write them back."""
        return self.room if self.is_nested else min(self.line_chars, self.room)


class Shown(NamedTuple):
    value: dict[str, Any]
    notices: list[str]
    target: str
    """The file's path, with no links in it."""
    has_cut_lines: bool


def present(answer: Payload, asked: Asked, *, mask: Masker) -> Shown:
    window, notices = _Window.model_validate(json.loads(answer.read())), []
    offset, widest = asked.offset, asked.widest
    if window.binary:
        is_image = os.path.splitext(asked.path)[1].lower() in _IMAGES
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
    rows = _numbered(
        lines, offset, min(asked.line_chars, asked.room), asked.room, count_whole=asked.is_nested
    )
    value = {
        **NOTHING,
        "content": "\n".join(rows),
        "total_lines": window.total_lines,
        "file_size": window.size,
    }
    shown, last = lines[: len(rows)], offset + len(rows) - 1
    has_long_lines = max(map(len, shown), default=0) > widest
    if asked.is_nested:
        ends_in_newline = len(shown) < len(lines) or text.endswith("\n")
        value["text"] = (
            "\n".join([it[:widest] for it in shown] if has_long_lines else shown) + "\n" * ends_in_newline
        )
    if last < window.total_lines:
        hint = f"Lines {offset} to {last} of {window.total_lines} are shown. Go on with offset={last + 1}."
        value |= {"truncated": True, "hint": hint, "next_offset": last + 1}
        if len(rows) < asked.limit:
            value["truncated_by"] = "bytes"
        if asked.is_nested:
            notices.append(f"`text` is only part of the file, so do not write it back as the whole. {hint}")
    elif not rows and offset > 1:
        value["hint"] = f"The file has only {window.total_lines} lines."
    if has_long_lines:
        notices.append(f"Lines over {widest:,} characters were cut. Use the terminal to see them whole.")
        value["truncated"] = asked.is_nested or value["truncated"]
    if "\ufffd" in text and (
        sum(line.count("\ufffd", 0, widest) for line in shown) > window.data.count("\ufffd".encode())
    ):
        notices.append("The file is not all UTF-8. Other bytes are shown as \ufffd; patch keeps them.")
    return Shown(value, notices, window.target, has_long_lines)


def _numbered(lines: list[str], first: int, widest: int, room: int, *, count_whole: bool) -> list[str]:
    """As many rows as fit in `room` characters, and at least one."""
    rows = [f"{number}|{line}" for number, line in enumerate(lines, first)]
    if sum(map(len, rows)) + len(rows) <= room and max(map(len, lines), default=0) <= widest:
        return rows
    rows = []
    for number, line in enumerate(lines, first):
        row = f"{number}|{line}" if len(line) <= widest else f"{number}|{line[:widest]}... [truncated]"
        room -= max(len(row), len(line) * count_whole) + bool(rows)
        if room < 0 and rows:
            break
        rows.append(row)
    return rows
