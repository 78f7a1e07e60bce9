"""Finds the private keys that overlap given lines of a file.

A read or a search may return only the middle of a key. The worker needs the whole block to recognise and mask
it.
"""

from __future__ import annotations

import re
from bisect import bisect_left

from .reading import BLOCK_BYTES, open_text, read_line, skip_lines
from .requests import encode_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator, Sequence

# An RSA key of 16,384 bits has about 200 lines.
MAX_KEY_LINES = 250
_MARKER = re.compile(rb"-----(BEGIN|END) [A-Z0-9 ]{0,30}PRIVATE KEY")


def find_key_blocks(path: str, numbers: Sequence[int], line_bytes: int) -> list[tuple[int, str]]:
    """Return each block's first line number, and its lines in base64. `numbers` must be sorted."""
    blocks: list[range] = []
    for block in _iter_key_ranges(_find_markers(path, numbers[-1] + MAX_KEY_LINES)) if numbers else ():
        nearest = bisect_left(numbers, block.start)
        if nearest < len(numbers) and numbers[nearest] in block:
            overlaps = blocks and block.start < blocks[-1].stop
            blocks.append(range(blocks.pop().start, block.stop) if overlaps else block)
    found, number = [], 1
    if blocks:
        with open_text(path) as file:
            for block in blocks:
                skip_lines(file, block.start - number)
                found.append(
                    (block.start, encode_bytes(b"".join(read_line(file, line_bytes) for _ in block)))
                )
                number = block.stop
    return found


def _find_markers(path: str, last: int) -> list[tuple[int, bool]]:
    """Return the number of each BEGIN or END line up to about line `last`, and whether it is a BEGIN line."""
    markers, number = [], 1
    with open_text(path) as file:
        while number <= last:
            text, counted = file.read(BLOCK_BYTES // 16) + file.readline(BLOCK_BYTES), 0
            if not text:
                break
            for marker in _MARKER.finditer(text) if b"PRIVATE KEY" in text else ():
                number += text.count(b"\n", counted, marker.start())
                counted = marker.start()
                markers.append((number, marker[1] == b"BEGIN"))
            number += text.count(b"\n", counted)
    return markers


def _iter_key_ranges(markers: list[tuple[int, bool]]) -> Iterator[range]:
    """Yield the range from each BEGIN line to the next marker, and to each END from the previous one."""
    for index, (number, is_begin) in enumerate(markers):
        if is_begin:
            following = markers[index + 1][0] if index + 1 < len(markers) else number + MAX_KEY_LINES
            yield range(number, min(following, number + MAX_KEY_LINES) + 1)
        else:
            yield range(max(markers[index - 1][0] if index else 1, number - MAX_KEY_LINES), number + 1)
