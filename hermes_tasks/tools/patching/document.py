"""A file's text as lines, with the views that exact and fuzzy matching search."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import TypeVar, overload

BOM = "\ufeff"
# Maps one character to one, so that positions in the translated text are the same as in the original.
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f", "''''\"\"\"\"")
_SPACES = {point: ord(" ") for point in range(0x3001) if chr(point).isspace() and chr(point) not in " \n"}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_SECOND_BYTE = re.compile("[0-9@-~]")  # in GB18030, a digit can be a second byte
_BLOCK = 64 * 1024
_LINES_PER_CHECK = 1000
_CONVERT = "convert the file to UTF-8 with iconv, patch it, and convert it back."
ItemT = TypeVar("ItemT")


class PatchError(Exception):
    """The edit cannot be made. The message is for the model."""


@dataclass(frozen=True)
class Edit:
    """Replaces the lines from `start` up to `stop` with `lines`, which include their line endings."""

    start: int
    stop: int
    lines: list[str]


def split_lines(text: str) -> list[str]:
    """Split text into lines with their endings. Only a line feed ends a line, as in `read_file`."""
    *ended, last = text.split("\n")
    lines = [line + "\n" for line in ended]
    if last:
        lines.append(last)
    return lines


def line_ending(line: str) -> str:
    if line.endswith("\r\n"):
        return "\r\n"
    return "\n" if line.endswith("\n") else ""


def strip_ending(line: str) -> str:
    return line[: len(line) - len(line_ending(line))]


def get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def normalize_line(line: str) -> str:
    """Collapse whitespace and straighten quotes. Fuzzy matching compares lines in this form."""
    return " ".join((line if line.isascii() else line.translate(STRAIGHT_QUOTES)).split())


class Lines:
    """A text's lines, with their endings. It stores offsets, since a string per line is far larger."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.starts = array("I", [0])
        for offset in range(0, len(text), _BLOCK):
            ended = text[offset : offset + _BLOCK].split("\n")[:-1]
            self.starts.extend(islice(accumulate([len(it) + 1 for it in ended], initial=offset), 1, None))
        if self.starts[-1] < len(text):
            self.starts.append(len(text))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> list[str]: ...
    def __getitem__(self, key: int | slice) -> str | list[str]:
        numbers = range(len(self))[key]
        if isinstance(numbers, int):
            return self.joined(numbers, numbers + 1)
        return split_lines(self.joined(numbers.start, numbers.stop))

    def joined(self, start: int, stop: int) -> str:
        return self.text[self.starts[start] : self.starts[min(stop, len(self))]]

    def line_at(self, position: int) -> int:
        return bisect_right(self.starts, position) - 1

    def find(self, lines: list[str], *, overlap: bool = True) -> Iterator[int]:
        """Yield each line number, from 0, at which `lines` occur as whole lines ending in a line feed."""
        needle = "\n".join(["", *lines, ""])
        step = 1 if overlap else len(needle) - 1
        position = 0
        if self.text.startswith(needle[1:]):
            yield 0
            position = step - 1
        while (position := self.text.find(needle, position)) >= 0:
            yield self.line_at(position + 1)
            position += step


class Document:
    """The text of a file that is being edited.

    `lines` is the original. `masked`, `exact` and `normalized` are lazily built views with the same line
    numbers.
    """

    def __init__(
        self, text: str, checkpoint: Callable[[], None] = lambda: None, mask: Callable[[str], str] = str
    ) -> None:
        """`checkpoint` is called often during long work, and may raise to abort it.

        `mask` hides the secrets in a text without changing its number of lines.
        """
        self.bom = BOM if text.startswith(BOM) else ""
        self.lines = Lines(text[len(self.bom) :])
        self.checkpoint = checkpoint
        self.mask = mask

    def with_checkpoints(self, items: Iterable[ItemT]) -> Iterator[ItemT]:
        for item in items:
            self.checkpoint()
            yield item

    def numbered(self, lines: Lines) -> Iterator[tuple[int, str]]:
        """Like `with_checkpoints(enumerate(lines))`, but several times faster."""
        for start in self.with_checkpoints(range(0, len(lines), _LINES_PER_CHECK)):
            yield from enumerate(lines[start : start + _LINES_PER_CHECK], start)

    @cached_property
    def masked(self) -> Lines:
        """The lines to quote in output. A secret may be unrecognisable in a part, so all are masked."""
        self.checkpoint()
        text = self.mask(self.lines.text)
        return self.lines if text == self.lines.text else Lines(text)

    @cached_property
    def exact(self) -> Lines:
        """The lines with CRLF converted to LF."""
        text = self.lines.text
        return Lines(text.replace("\r\n", "\n")) if "\r\n" in text else self.lines

    @cached_property
    def normalized(self) -> Lines:
        """Each line as `normalize_line` returns it, plus a line feed. The text is never split."""
        text = self.lines.text
        if text and not text.endswith("\n"):
            text += "\n"
        for point, plain in self.with_checkpoints((STRAIGHT_QUOTES | _SPACES).items()):
            text = text.replace(chr(point), chr(plain))
        while "  " in text:
            self.checkpoint()
            text = text.replace("  ", " ")
        text = text.replace(" \n", "\n").replace("\n ", "\n").removeprefix(" ")
        return self.lines if text == self.lines.text else Lines(text)

    def ending_near(self, number: int) -> str:
        """Return the ending for a new line at `number`. If that line has none, use the previous one's."""
        number = min(number, len(self.lines) - 1)
        return next(filter(None, map(line_ending, self.lines[max(0, number - 1) : number + 1][::-1])), "\n")

    @cached_property
    def has_other_encoding(self) -> bool:
        """Whether the file is in Latin-1, Shift-JIS or the like, rather than UTF-8 with a stray byte."""
        text = self.lines.text
        if self.bom or text.isascii() or not _ESCAPED_BYTE.search(text):
            return False
        # By chance, up to half of a text in GBK or Shift-JIS is valid UTF-8.
        plain = len(text.encode("ascii", "ignore"))
        escaped = len(text) - len(text.encode("utf-8", "ignore").decode())
        return 4 * escaped > len(text) - plain

    def check_boundary(self, text: str, position: int) -> None:
        """Raise `PatchError` if a match at `position` may start in the middle of a multibyte character."""
        follows_a_byte = not text[position - 1 : position].isascii()
        if follows_a_byte and _SECOND_BYTE.match(text, position) and self.has_other_encoding:
            raise PatchError(
                "The file is not UTF-8, and a match may be the second byte of a character, as in Shift-JIS, "
                f"GBK or Big5. Nothing was changed. Start old_string elsewhere, or {_CONVERT}"
            )

    def _check_encoding(self, edit: Edit) -> None:
        added = set("".join(edit.lines)).difference(self.lines.joined(edit.start, edit.stop))
        if not "".join(added).isascii():
            raise PatchError(
                "The file is not UTF-8, so new text that is not ASCII would mix two encodings in it. "
                f"Nothing was changed. Keep to ASCII, or {_CONVERT}"
            )

    def apply_edits(self, edits: list[Edit]) -> str:
        """Return the text with the edits applied. They must be in order and must not overlap."""
        parts, done = [self.bom], 0
        for edit in edits:
            if self.has_other_encoding:
                self._check_encoding(edit)
            parts += [self.lines.joined(done, edit.start), *edit.lines]
            done = edit.stop
        return "".join([*parts, self.lines.joined(done, len(self.lines))])


def split_words(line: str) -> list[str]:
    return re.findall(r"\w+", line)


def splits_a_word(text: str, position: int) -> bool:
    return bool(re.fullmatch(r"\w\w", text[position - 1 : position + 1]))
