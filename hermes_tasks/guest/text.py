"""Decides whether a file is text, and in which encoding. Reads, edits and searches all use this rule."""

from __future__ import annotations

import codecs
import io

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SNIFF_BYTES = 8192
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def detect_encoding(start: bytes) -> str | None:
    """Return the encoding of a file that begins with `start`, or None if the file is binary."""
    encoding = _UTF_16.get(start[:2], "utf-8")
    sample = start[:SNIFF_BYTES]
    has_nul = b"\0" in sample if encoding == "utf-8" else "\0" in sample.decode(encoding, "replace")
    return None if has_nul else encoding


def as_utf8(file: io.BufferedReader) -> io.BufferedReader | None:
    """Return the file's text as a stream of UTF-8 without a BOM, or None if the file is binary."""
    start = file.read(SNIFF_BYTES)
    encoding = detect_encoding(start)
    file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
    if encoding is None:
        return None
    return file if encoding == "utf-8" else io.BufferedReader(_Utf16AsUtf8(file))


class _Utf16AsUtf8(io.RawIOBase):
    def __init__(self, file: io.BufferedReader) -> None:
        self._text = io.TextIOWrapper(file, "utf-16", "replace", newline="")
        self._leftover = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._leftover or self._text.read(len(buffer)).encode()
        count = min(len(data), len(buffer))
        buffer[:count], self._leftover = data[:count], data[count:]
        return count
