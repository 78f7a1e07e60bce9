"""A file's text as lines, and finding given lines in it."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import TypeVar, overload

BOM = "\ufeff"
# One character for one, so that a position in plain text is the same in the original.
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f", "''''\"\"\"\"")
_SPACES = {point: ord(" ") for point in range(0x3001) if chr(point).isspace() and chr(point) not in " \n"}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_SECOND_BYTE = re.compile("[0-9@-~]")  # digits are, in GB18030
_BLOCK = 64 * 1024
_LINES_PER_CHECK = 1000
_CONVERT = "convert the file to UTF-8 with iconv, patch it, and convert it back."
ItemT = TypeVar("ItemT")


class PatchError(Exception):
    """The edit cannot be made. The message is for the model."""


@dataclass(frozen=True)
class Edit:
    """Replaces the lines from `start` up to `stop`. The new ones have their endings."""

    start: int
    stop: int
    lines: list[str]


def split_lines(text: str) -> list[str]:
    """With their endings. Only a line feed ends a line, as in `read_file`'s numbering."""
    *ended, last = text.split("\n")
    return [line + "\n" for line in ended] + [last] * bool(last)


def line_ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else "\n" * line.endswith("\n")


def strip_ending(line: str) -> str:
    return line[: len(line) - len(line_ending(line))]


def get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def normalize_line(line: str) -> str:
    """What is left of a line when its spacing and the style of its quotes are forgiven."""
    return " ".join((line if line.isascii() else line.translate(STRAIGHT_QUOTES)).split())


class Lines:
    """A text's lines, with their endings. Only their positions are kept: a string for each is far larger."""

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
        """The numbers, from 0, of the lines at which `lines` stand whole, each ended by a line feed."""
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
    def __init__(
        self, text: str, checkpoint: Callable[[], None] = lambda: None, mask: Callable[[str], str] = str
    ) -> None:
        """`checkpoint` is called often during long work, which it can end by raising.

        `mask` hides the secrets in a text, and keeps its lines.
        """
        self.bom = BOM * text.startswith(BOM)
        self.lines = Lines(text[len(self.bom) :])
        self.checkpoint = checkpoint
        self.mask = mask

    def with_checkpoints(self, items: Iterable[ItemT]) -> Iterator[ItemT]:
        for item in items:
            self.checkpoint()
            yield item

    def numbered(self, lines: Lines) -> Iterator[tuple[int, str]]:
        """Like `with_checkpoints(enumerate(lines))`, and several times faster."""
        for start in self.with_checkpoints(range(0, len(lines), _LINES_PER_CHECK)):
            yield from enumerate(lines[start : start + _LINES_PER_CHECK], start)

    @cached_property
    def masked(self) -> Lines:
        """The lines to quote. The file is masked whole, since a part may not show what is a secret."""
        self.checkpoint()
        text = self.mask(self.lines.text)
        return self.lines if text == self.lines.text else Lines(text)

    @cached_property
    def exact(self) -> Lines:
        """With line feeds for endings."""
        text = self.lines.text
        return Lines(text.replace("\r\n", "\n")) if "\r\n" in text else self.lines

    @cached_property
    def normalized(self) -> Lines:
        """The `normalize_line` each line and a line feed, made without splitting the text."""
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
        """The ending for a new line there. A last line may have none, and then the one before it decides."""
        number = min(number, len(self.lines) - 1)
        return next(filter(None, map(line_ending, self.lines[max(0, number - 1) : number + 1][::-1])), "\n")

    @cached_property
    def has_other_encoding(self) -> bool:
        """Whether the file is in Latin-1, Shift-JIS or the like, and not in UTF-8 with a stray byte."""
        text = self.lines.text
        if self.bom or text.isascii() or not _ESCAPED_BYTE.search(text):
            return False
        # By chance, up to half of a text in GBK or Shift-JIS is valid UTF-8.
        plain = len(text.encode("ascii", "ignore"))
        escaped = len(text) - len(text.encode("utf-8", "ignore").decode())
        return 4 * escaped > len(text) - plain

    def check_boundary(self, text: str, position: int) -> None:
        """Refuses a match in `text` that may start in the middle of a character."""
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
