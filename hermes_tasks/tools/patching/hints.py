"""Which lines the `@@` hints of a V4A patch name, and how far below each a hunk may lie."""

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
    indent_of,
    splits_a_word,
    tokens_of,
    words_of,
)

# Brackets, comments and labels are often level with a block's first line, and yet do not end the block.
_STATEMENT = re.compile(r"[ \t]*+(?![(){}\[\]#/*]|(?:public|protected|private):|\s*$)")
_DEFINES = ("def ", "class ", "fn ", "func ", "function ", "struct ", "interface ", "type ")


@dataclass(frozen=True, slots=True)
class Scope:
    line: int
    last: int
    """The line that opens the next block outside it, at which a hunk may still begin."""
    is_block: bool
    """Whether `line` opens a block. If not, it is only a line that comes before the hunk."""


def overlapping(scopes: list[Scope], start: int, stop: int) -> Iterator[Scope]:
    first = bisect_left(scopes, start, key=lambda scope: scope.last)
    return map(scopes.__getitem__, range(first, bisect_left(scopes, stop, key=lambda scope: scope.line)))


class Hints:
    def __init__(self, document: Document, hints: list[str]) -> None:
        self._document = document
        self._lines = _mentions(document, list(dict.fromkeys(hints)))
        self._scopes = _scopes_of(document, {line for lines in self._lines.values() for line in lines})
        self._found: dict[tuple[str, ...], list[Scope]] = {(): []}
        self.unknown = [hint for hint in self._lines if not self.knows(hint)]

    def knows(self, hint: str) -> bool:
        return bool(self._lines[hint])

    def scopes(self, hints: list[str]) -> list[Scope]:
        """What the last hint names, each being looked for under the one before. Unknown ones are skipped."""
        known = tuple(filter(self.knows, hints))
        if known not in self._found:
            scopes = [Scope(-1, len(self._document.lines), is_block=True)]
            for hint in self._document.checked(known):
                if not (scopes := self._named(hint, scopes)):
                    shown = shorten(self._document.mask(hint))
                    raise PatchError(f"is to be under '{shown}', which is not under the '@@' before it.")
            self._found[known] = scopes
        return self._found[known]

    def _named(self, hint: str, outer: list[Scope]) -> list[Scope]:
        lines, words = self._lines[hint], words_of(hint)
        ranks: dict[tuple[bool, ...], list[Scope]] = {}
        for around in self._document.checked(outer):
            inside = lines[bisect_right(lines, around.line) : bisect_left(lines, around.last)]
            for scope in map(self._scopes.__getitem__, self._document.checked(inside)):
                text = self._document.loose[scope.line][:-1]
                is_defined = any(keyword + words in text for keyword in _DEFINES)
                ranks.setdefault((text == words, is_defined, scope.is_block), []).append(scope)
        return _apart(ranks[max(ranks)]) if ranks else []


def _apart(scopes: list[Scope]) -> list[Scope]:
    """Where scopes overlap, a line belongs to the nearest one above it."""
    apart, last = [], 0
    for scope, following in zip_longest(scopes, scopes[1:]):
        last = max(last, scope.last)
        apart.append(replace(scope, last=min(last, following.line) if following else last))
    return apart


def _mentions(document: Document, hints: list[str]) -> dict[str, list[int]]:
    """The lines that have each hint in them as whole words."""
    if not hints:
        return {}
    keys = {hint: tokens_of(hint) or [words_of(hint) + "\n"] for hint in document.checked(hints)}
    index = {key: array("I") for hint in hints for key in keys[hint]}
    for number, line in document.numbered(document.loose):
        for key in index.keys() & (tokens_of(line) or [line]):
            index[key].append(number)
    mentions = {}
    for hint in document.checked(hints):
        rarest, words = min(map(index.__getitem__, keys[hint]), key=len), words_of(hint)
        mentions[hint] = [line for line in document.checked(rarest) if _has(document.loose[line], words)]
    return mentions


def _has(line: str, words: str) -> bool:
    start = -1
    while (start := line.find(words, start + 1)) >= 0:
        if not (splits_a_word(line, start) or splits_a_word(line, start + len(words))):
            return True
    return False


def _scopes_of(document: Document, wanted: set[int]) -> dict[int, Scope]:
    """A scope ends where a block opens further out than its line, or level with it if that opens one too."""
    end = len(document.lines)
    scopes = {number: Scope(number, end, is_block=False) for number in wanted}
    unended: list[tuple[int, int]] = []  # a heap, with the deepest first
    previous, previous_depth = -1, len(document.lines.text)
    for number, line in document.numbered(document.lines) if wanted else ():
        depth = len(indent_of(line))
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
