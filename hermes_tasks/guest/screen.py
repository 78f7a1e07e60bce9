"""Reduces output that redraws itself, such as a progress bar, to its last frame.

This happens before the output is truncated, so that old frames never crowd out real lines. Unlike in a
terminal, new text replaces the whole rest of its line, and clearing the screen does not erase earlier lines.
"""

from __future__ import annotations

import re

MAX_ROWS_UP = 200
MAX_ESCAPE_BYTES = 512
_MAX_BYTES_PER_CHARACTER = 4

# The escape sequences of ECMA-48, except those that move or erase. The erase that grep sends after each
# colour reset is dropped too, because it would empty a line that ends in CRLF.
_DECORATION = re.compile(
    rb"\x1b(?:\[m\x1b\[K|\[(?![0-9]{0,5}[A-GJK])[0-?]*[ -/]*[@-~]"
    rb"|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]+[0-~]|[0-OQ-WYZ\\`-~])"
)
_UNFINISHED = re.compile(rb"\x1b(?:\[m(?:\x1b\[?)?|\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")
# Frames that the next frame replaces. Dropping them in one pass is many times faster than drawing each.
_REPLACED_FRAME = re.compile(rb"\r[^\r\n\x08\x1b]+(?=\r *[^ \r\n\x08\x1b])")
_MOVE = re.compile(rb"(\r(?!\n)|\x08|\x1b\[[0-9]{0,5}[A-GJK])")


class Screen:
    """A minimal terminal emulator, fed a stream in pieces.

    It applies escape sequences that move the cursor or erase, and drops the others. CRLF is kept as it is.
    """

    def __init__(self) -> None:
        self.has_moved = False
        """Whether anything but text has moved the cursor."""
        self._text = bytearray()
        """Everything up to the end of the cursor's line."""
        self._below: list[bytearray] = []
        """The lines below the cursor, with the nearest last."""
        self._after_cursor = 0
        """How many bytes of the line the cursor has moved back over."""
        self._returns = 0
        """Carriage returns that belong to the line's end if a line feed comes next."""
        self._is_redrawn = False
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        data, self._unfinished = self._unfinished + data, b""
        if b"\x1b" in data:
            if found := _UNFINISHED.search(data, max(0, len(data) - MAX_ESCAPE_BYTES)):
                data, self._unfinished = data[: found.start()], found[0]
            data = _DECORATION.sub(b"", data)
        has_moves = b"\r" in data or b"\x08" in data or b"\x1b" in data
        for index, part in enumerate(_MOVE.split(_REPLACED_FRAME.sub(b"", data)) if has_moves else [data]):
            if index % 2:
                self.has_moved = True
                self._move(part)
            elif part:
                self._write(part)

    def contents(self) -> bytearray:
        """Return the screen's text, without the empty lines that erased frames left below the cursor."""
        return self._text + b"".join(b"\n" + line for line in reversed(self._below)).rstrip(b"\n")

    def scroll(self, keep: int) -> bytearray:
        """Remove and return the oldest bytes, leaving `keep`. Removed bytes can no longer be redrawn."""
        excess = max(0, len(self._text) + sum(len(line) + 1 for line in self._below) - keep)
        while excess > len(self._text):
            self._down()
        gone = self._text[:excess]
        del self._text[:excess]
        self._after_cursor = min(self._after_cursor, len(self._text))
        return gone

    def _write(self, text: bytes) -> None:
        start = 0
        while start < len(text) and (self._after_cursor or self._returns or self._below):
            end = text.find(b"\n", start)
            line = text[start:] if end < 0 else text[start:end]
            if words := line.rstrip(b"\r"):
                self._is_redrawn = self._is_redrawn or bool(self._after_cursor)
                self._erase(self._after_cursor)
                self._text += words
                self._returns = 0
            if end < 0:
                return
            if not self._text.endswith(b"\r"):
                self._text += b"\r" * (self._returns + len(line) - len(words))
            self._down()
            start = end + 1
        self._text += text[start:]
        self._is_redrawn = self._is_redrawn and text.find(b"\n", start) < 0

    def _move(self, code: bytes) -> None:
        if code == b"\r":
            self._returns += 1
            self._after_cursor = self._line_length()
            self._drop_padding()
            return
        self._returns = 0
        kind, number = (b"D", 1) if code == b"\x08" else (code[-1:], int(code[2:-1] or 0))
        count = max(1, number)
        if kind in b"ABEF":
            self._change_row(count, up=kind in b"AF", keep_column=kind in b"AB")
        elif kind == b"C":
            self._forward(count)
        elif kind == b"D":
            self._back(count)
        elif kind == b"G":
            self._after_cursor = self._line_length()
            self._forward(count - 1)
        elif kind == b"K":
            self._erase(self._line_length() if number else self._after_cursor)
        elif not number:
            self._erase(self._after_cursor)
            self._below.clear()

    def _change_row(self, count: int, *, up: bool, keep_column: bool) -> None:
        self._drop_padding()
        self._is_redrawn = False
        column = self._line_length() - self._after_cursor
        for _ in range(min(count, MAX_ROWS_UP - len(self._below) if up else len(self._below))):
            if not up:
                self._down()
            elif (end := self._text.rfind(b"\n")) >= 0:
                self._below.append(self._text[end + 1 :])
                del self._text[end:]
        self._after_cursor = self._line_length()
        self._forward(column if keep_column else 0)

    def _drop_padding(self) -> None:
        """Erase the line if it consists of spaces that were drawn to blank out a frame."""
        length = self._line_length()
        if self._is_redrawn and not self._text[len(self._text) - length :].strip(b" "):
            self._erase(length)

    def _down(self) -> None:
        line = self._below.pop() if self._below else b""
        self._text += b"\n" + line
        self._after_cursor, self._returns, self._is_redrawn = len(line), 0, False

    def _forward(self, characters: int) -> None:
        cursor = len(self._text) - self._after_cursor
        ahead = self._text[cursor : cursor + characters * _MAX_BYTES_PER_CHARACTER]
        self._after_cursor -= _byte_length(ahead, slice(characters))

    def _back(self, characters: int) -> None:
        cursor = len(self._text) - self._after_cursor
        behind = self._text[max(0, cursor - characters * _MAX_BYTES_PER_CHARACTER) : cursor]
        self._after_cursor += _byte_length(behind.rpartition(b"\n")[2], slice(-characters, None))

    def _erase(self, size: int) -> None:
        del self._text[len(self._text) - size :]
        self._after_cursor = 0

    def _line_length(self) -> int:
        return len(self._text) - self._text.rfind(b"\n") - 1


def _byte_length(text: bytearray, characters: slice) -> int:
    return len(text.decode("utf-8", "surrogateescape")[characters].encode("utf-8", "surrogateescape"))
