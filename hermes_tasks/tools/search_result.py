"""Builds the result of `search_files` from the guest's reply. This may run in a child process."""

import json
from typing import Any

from hermes_tasks.common.payload import Payload
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import Message
from hermes_tasks.tools.key_lines import KeyBlocks, masked_key_lines

MAX_ROW_CHARS = 500
_ROW_OVERHEAD = 40  # characters of JSON around a row


class _SearchReply(Message):
    rows: list[tuple[str, int, str]]
    total: int
    key_blocks: dict[str, KeyBlocks]


def build_result(reply: Payload, query: dict[str, Any], max_chars: int, *, mask: Masker) -> dict[str, Any]:
    """Return the result's value, with as many masked rows as fit in `max_chars`."""
    page = _SearchReply.model_validate(json.loads(reply.read()))
    in_keys = {
        (name, number): line.rstrip("\r")
        for name, blocks in page.key_blocks.items()
        for number, line in masked_key_lines(mask, blocks).items()
    }
    rows = [
        (name, number, _truncate(in_keys.get((name, number)) or mask(text)))
        for name, number, text in page.rows
    ]
    rows = _rows_that_fit(rows, max_chars)
    next_offset = query["offset"] + len(rows)
    value: dict[str, Any] = {"total_count": page.total, "matches": [], "truncated": next_offset < page.total}
    if query["target"] == "files" or query["output_mode"] == "files_only":
        value["files"] = [name for name, _, _ in rows]
        value["matches"] = [{"path": name} for name, _, _ in rows]
    elif query["output_mode"] == "count":
        value["counts"] = {name: count for name, count, _ in rows}
        value["matches"] = [{"path": name, "count": count} for name, count, _ in rows]
    else:
        value["matches"] = [{"path": name, "line": number, "content": text} for name, number, text in rows]
    if value["truncated"]:
        value["hint"] = f"There is more. Go on with offset={next_offset}, or narrow the search."
    return value


def _truncate(text: str) -> str:
    return text if len(text) <= MAX_ROW_CHARS else text[:MAX_ROW_CHARS] + "... [truncated]"


def _rows_that_fit(rows: list[tuple[str, int, str]], max_chars: int) -> list[tuple[str, int, str]]:
    for count, (name, _, text) in enumerate(rows):
        max_chars -= len(name) + len(text) + _ROW_OVERHEAD
        if max_chars < 0:
            return rows[: max(1, count)]
    return rows
