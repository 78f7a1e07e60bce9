"""A file's text as lines, and finding given lines in it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

BOM = "\ufeff"
# One character for one, so that a position in plain text is the same in the original.
PLAIN = str.maketrans("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f\u00a0", "''''\"\"\"\" ")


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


def ending_of(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else "\n" * line.endswith("\n")


def content_of(line: str) -> str:
    return line[: len(line) - len(ending_of(line))]


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def words_of(line: str) -> str:
    """What is left of a line when its spacing and the style of its quotes are forgiven."""
    return " ".join((line if line.isascii() else line.translate(PLAIN)).split())


class Index:
    """Lines joined into one string, because `str.find` searches that in linear time."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = list(lines)
        self.text = "\n".join(["", *self.lines, ""])
        self.starts = list(accumulate((len(line) + 1 for line in self.lines), initial=1))

    def line_at(self, position: int) -> int:
        return bisect_right(self.starts, position) - 1

    def find(self, lines: list[str], start: int = 0, *, overlap: bool = True) -> Iterator[int]:
        """The numbers, from 0, of the lines at which `lines` stand whole."""
        needle = "\n".join(["", *lines, ""])
        position = self.text.find(needle, self.starts[start] - 1)
        while position >= 0:
            yield self.line_at(position + 1)
            position = self.text.find(needle, position + (1 if overlap else len(needle) - 1))


class Document:
    def __init__(self, text: str) -> None:
        self.bom = BOM * text.startswith(BOM)
        self.lines = split_lines(text[len(self.bom) :])

    @cached_property
    def exact(self) -> Index:
        return Index(map(content_of, self.lines))

    @cached_property
    def loose(self) -> Index:
        return Index(map(words_of, self.lines))

    def ending_near(self, number: int) -> str:
        """The ending for a new line there. A last line may have none, and then the one before it decides."""
        number = min(number, len(self.lines) - 1)
        return next(filter(None, map(ending_of, self.lines[max(0, number - 1) : number + 1][::-1])), "\n")

    def edited(self, edits: list[Edit]) -> str:
        parts, done = [self.bom], 0
        for edit in edits:
            parts += self.lines[done : edit.start] + edit.lines
            done = edit.stop
        return "".join(parts + self.lines[done:])


def tokens_of(line: str) -> list[str]:
    return re.findall(r"\w+", line)
