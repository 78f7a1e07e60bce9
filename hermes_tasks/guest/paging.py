"""Reads one page of a file's lines, for the `read` request."""

from __future__ import annotations

import os

from .key_blocks import find_key_blocks
from .reading import open_regular, skip_lines, take_lines
from .requests import RequestError, encode_bytes
from .text import as_utf8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read_page(path: str, offset: int, limit: int, line_bytes: int, total_bytes: int) -> dict[str, Any]:
    """Return up to `limit` lines, starting at line `offset`, with the file's size and its number of lines."""
    try:
        file = open_regular(path)
    except FileNotFoundError:
        raise RequestError(f"File not found: {path}", similar_files=_similar_files(path)) from None
    with file:
        size = os.fstat(file.fileno()).st_size
        text = as_utf8(file)
        if text is None:
            return {"size": size, "binary": True}
        lines_seen = skip_lines(text, offset - 1)
        lines = take_lines(text, limit, line_bytes, total_bytes)
        total_lines = lines_seen + len(lines) + skip_lines(text, None)
    is_part = len(lines) < total_lines
    keys = find_key_blocks(path, range(offset, offset + len(lines)), line_bytes) if is_part else []
    window = {"data": encode_bytes(b"".join(lines)), "total_lines": total_lines, "key_blocks": keys}
    return {"size": size, "target": os.path.realpath(path), **window}


def _similar_files(path: str) -> list[str]:
    import difflib
    from itertools import islice

    folder, name = os.path.split(path)
    try:
        with os.scandir(folder) as entries:
            names = {entry.name.lower(): entry.path for entry in islice(entries, 5000)}
    except OSError:
        return []
    return [names[close] for close in difflib.get_close_matches(name.lower(), names, n=5)]
