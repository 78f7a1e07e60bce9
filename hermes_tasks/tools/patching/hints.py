"""Resolves the hints of a V4A patch: the text after `@@`, such as `def main`, that says where a hunk is."""

import heapq
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from hermes_tasks.common.text import shorten
from hermes_tasks.tools.patching.document import (
    Document,
    PatchError,
    get_indent,
    normalize_line,
    split_words,
    splits_a_word,
)

# Brackets, comments and labels are often indented like a block's first line, but do not end the block.
_STATEMENT = re.compile(r"[ \t]*+(?![(){}\[\]#/*]|(?:public|protected|private):|\s*$)")
_DEFINES = ("def ", "class ", "fn ", "func ", "function ", "struct ", "interface ", "type ")


@dataclass(frozen=True, slots=True)
class HintScope:
    """A line that a hint matches, and how far below it the hunk may be."""

    line: int
    last: int
    """The line that opens the next block outside this scope. A hunk may still begin there."""
    is_block: bool
    """Whether `line` opens a block. If not, it is merely a line that comes before the hunk."""


def overlapping(scopes: list[HintScope], start: int, stop: int) -> Iterator[HintScope]:
    """Yield those of the sorted scopes that overlap the lines from `start` up to `stop`."""
    first = bisect_left(scopes, start, key=lambda scope: scope.last)
    return map(scopes.__getitem__, range(first, bisect_left(scopes, stop, key=lambda scope: scope.line)))


class Hints:
    """The lines of one file that a patch's hints match. `unknown` lists the hints that match nothing."""

    def __init__(self, document: Document, hints: list[str]) -> None:
        self._document = document
        self._lines = _find_mentions(document, list(dict.fromkeys(hints)))
        self._scopes = _find_scopes(document, {line for lines in self._lines.values() for line in lines})
        self._found: dict[tuple[str, ...], list[HintScope]] = {(): []}
        self.unknown = [hint for hint in self._lines if not self.knows(hint)]

    def knows(self, hint: str) -> bool:
        return bool(self._lines[hint])

    def scopes(self, hints: list[str]) -> list[HintScope]:
        """Return the scopes of the last hint, searching for each hint within the scopes of the previous one.

        Unknown hints are skipped.
        """
        known = tuple(filter(self.knows, hints))
        if known not in self._found:
            scopes = [HintScope(-1, len(self._document.lines), is_block=True)]
            for hint in self._document.with_checkpoints(known):
                if not (scopes := self._resolve_hint(hint, scopes)):
                    shown = shorten(self._document.mask(hint))
                    raise PatchError(f"is to be under '{shown}', which is not under the '@@' before it.")
            self._found[known] = scopes
        return self._found[known]

    def _resolve_hint(self, hint: str, outer: list[HintScope]) -> list[HintScope]:
        """Return a hint's best matches in `outer`, preferring whole lines, then definitions, then blocks."""
        lines, words = self._lines[hint], normalize_line(hint)
        ranks: dict[tuple[bool, ...], list[HintScope]] = {}
        for around in self._document.with_checkpoints(outer):
            inside = lines[bisect_right(lines, around.line) : bisect_left(lines, around.last)]
            for scope in map(self._scopes.__getitem__, self._document.with_checkpoints(inside)):
                text = self._document.normalized[scope.line][:-1]
                is_defined = any(keyword + words in text for keyword in _DEFINES)
                ranks.setdefault((text == words, is_defined, scope.is_block), []).append(scope)
        return _remove_overlaps(ranks[max(ranks)]) if ranks else []


def _remove_overlaps(scopes: list[HintScope]) -> list[HintScope]:
    """Trim overlapping scopes, so that each line belongs to the nearest scope above it."""
    trimmed, last = [], 0
    for scope, following in zip_longest(scopes, scopes[1:]):
        last = max(last, scope.last)
        trimmed.append(replace(scope, last=min(last, following.line) if following else last))
    return trimmed


def _find_mentions(document: Document, hints: list[str]) -> dict[str, list[int]]:
    """Map each hint to the lines that contain it as whole words."""
    if not hints:
        return {}
    keys = {
        hint: split_words(hint) or [normalize_line(hint) + "\n"] for hint in document.with_checkpoints(hints)
    }
    index = {key: array("I") for hint in hints for key in keys[hint]}
    for number, line in document.numbered(document.normalized):
        for key in index.keys() & (split_words(line) or [line]):
            index[key].append(number)
    mentions = {}
    for hint in document.with_checkpoints(hints):
        rarest, words = min(map(index.__getitem__, keys[hint]), key=len), normalize_line(hint)
        mentions[hint] = [
            line
            for line in document.with_checkpoints(rarest)
            if _contains_words(document.normalized[line], words)
        ]
    return mentions


def _contains_words(line: str, words: str) -> bool:
    start = -1
    while (start := line.find(words, start + 1)) >= 0:
        if not (splits_a_word(line, start) or splits_a_word(line, start + len(words))):
            return True
    return False


def _find_scopes(document: Document, wanted: set[int]) -> dict[int, HintScope]:
    """Return the scope of each wanted line.

    A scope ends where a block opens with less indentation than its line, or with the same indentation if its
    line opens a block too.
    """
    end = len(document.lines)
    scopes = {number: HintScope(number, end, is_block=False) for number in wanted}
    unended: list[tuple[int, int]] = []  # a heap, with the deepest first
    previous, previous_depth = -1, len(document.lines.text)
    for number, line in document.numbered(document.lines) if wanted else ():
        depth = len(get_indent(line))
        if _STATEMENT.match(line):
            if depth > previous_depth:
                while unended and -unended[0][0] > previous_depth:
                    _, ended = heapq.heappop(unended)
                    if ended < previous:
                        scopes[ended] = replace(scopes[ended], last=min(scopes[ended].last, previous))
                if previous in wanted:
                    scopes[previous] = replace(scopes[previous], is_block=True)
                    heapq.heappush(unended, (-previous_depth - 1, previous))
            previous, previous_depth = number, depth
        if number in wanted:
            heapq.heappush(unended, (-depth, number))
    return scopes
