"""Adapts new lines to the file's indentation, spacing, quotes and line endings after a fuzzy match."""

import math
from collections import Counter
from fractions import Fraction
from itertools import pairwise

from hermes_tasks.tools.patching.compare import Change, common_ends
from hermes_tasks.tools.patching.document import Document, Edit, get_indent, line_ending, strip_ending
from hermes_tasks.tools.patching.quotes import restyle_quotes, straightening_table

_NEARBY_LINES = 50


def rewrite(document: Document, at: int, old: list[str], new: list[str], changed: list[Change]) -> Edit:
    """Return the edit that replaces `old`, which matches the file at line `at`, with `new`.

    Lines that `old` and `new` have in common keep the file's exact bytes.
    """
    actual = document.lines[at : at + len(old)]
    indents = _IndentMap(old, actual)
    if indents.lack_scale:
        nearby = document.lines[max(0, at - _NEARBY_LINES) : at + _NEARBY_LINES]
        indents.scale = Fraction(_guess_indent_width(nearby), _guess_indent_width(old[:1] + new))
    straight = straightening_table("".join(actual), "".join(old))
    lines: list[str] = []
    done = 0
    for start, stop, first, last in document.with_checkpoints(changed):
        lines += actual[done:start]
        indents.learn(done, max(stop, min(start + 1, len(old)) if start == 0 else start))
        for number, line in enumerate(document.with_checkpoints(new[first:last]), start):
            is_paired = stop - start == last - first
            if is_paired:
                indents.learn(number, number + 1)
            if (
                is_paired
                and old[number].strip()
                and line.strip()
                and old[number] != strip_ending(actual[number])
            ):
                line = _changed_line(strip_ending(actual[number]), old[number], line, indents)
            else:
                line = indents.apply(line).translate(straight)
            lines.append(line + document.ending_near(at + max(0, min(number, stop - 1))))
        done = stop
    return _keep_missing_final_newline(document, Edit(at, at + len(old), lines + actual[done:]))


def _keep_missing_final_newline(document: Document, edit: Edit) -> Edit:
    """If the file has no final newline, adjust an edit at its end so that only the last line lacks one."""
    if edit.stop < len(document.lines) or not document.lines or line_ending(document.lines[-1]):
        return edit
    start, lines = edit.start, edit.lines
    if start == len(document.lines):
        start, lines = start - 1, [document.lines[-1], *lines]
    newline = document.ending_near(edit.stop)
    lines = [line if line_ending(line) else line + newline for line in lines]
    if lines and strip_ending(lines[-1]):
        lines[-1] = strip_ending(lines[-1])
    return Edit(start, edit.stop, lines)


def _changed_line(actual: str, old: str, new: str, indents: "_IndentMap") -> str:
    indent = get_indent(indents.apply(new))
    return indent + splice(actual.lstrip(" \t"), old.lstrip(" \t"), new.lstrip(" \t"))


def splice(actual: str, old: str, new: str) -> str:
    """Return `new`, keeping the spacing and quotes of `actual` in the unedited text at either end."""
    head, tail = common_ends(old, new)
    start = _position(actual, old, head)
    end = len(actual) - _position(actual[::-1], old[::-1], tail)
    if not tail and not old[-1:].isspace():
        end = len(actual.rstrip())
    new = restyle_quotes(actual, old, new)
    return actual[:start] + new[head : len(new) - tail] + actual[end:] if start <= end else new


def _position(actual: str, old: str, length: int) -> int:
    """Return the position in `actual` that corresponds to `length` characters into `old`."""
    non_spaces = len("".join(old[:length].split()))
    position = 0
    for char in actual:
        if not non_spaces and not (char.isspace() and old[length - 1 : length].isspace()):
            break
        if not char.isspace():
            non_spaces -= 1
        position += 1
    return position


class _IndentMap:
    """Translates the model's indentation to the file's, based on the lines that matched."""

    def __init__(self, old: list[str], actual: list[str]) -> None:
        self._pairs = [
            (get_indent(given), get_indent(found)) if given.strip() else None
            for given, found in zip(old, actual, strict=True)
        ]
        pairs = list(filter(None, self._pairs))
        # A first line is often quoted without its indentation, and then says nothing about the other lines.
        if len(pairs) > 1 and not pairs[0][0] and all(given == found for given, found in pairs[1:]):
            self._known = {pairs[0][0]: pairs[0][1], **dict(pairs[1:])}
            pairs = pairs[1:]
        else:
            self._known = dict(reversed(pairs))
        self._same = all(given == found for given, found in pairs)
        self._unit = next((found[-1] for _, found in pairs if found), None)
        self.scale = _scale(pairs)
        self.lack_scale = self.scale is None and not self._same

    def learn(self, start: int, stop: int) -> None:
        """Prefer the mapping that these lines show, in case one indentation maps to several."""
        self._known.update(filter(None, self._pairs[start:stop]))

    def apply(self, line: str) -> str:
        given = get_indent(line)
        if not line.strip():
            return line
        if given in self._known:
            return self._known[given] + line[len(given) :]
        if self._same or self._unit is None:
            nearest = min(self._known, key=len, default="")
            return line if self._same else line.removeprefix(nearest)
        nearest = min(self._known, key=lambda known: (len(known) > len(given), abs(len(known) - len(given))))
        steps = (len(given) - len(nearest)) * (self.scale or 1)
        base = self._known[nearest]
        indent = base + self._unit * math.ceil(steps) if steps > 0 else base[: max(0, len(base) + int(steps))]
        return indent + line[len(given) :]


def _scale(pairs: list[tuple[str, str]]) -> Fraction | None:
    """Return how many indentation characters of the file equal one of the model's, if that is known."""
    if not pairs:
        return None
    low, high = min(pairs, key=lambda pair: len(pair[0])), max(pairs, key=lambda pair: len(pair[0]))
    given, found = len(high[0]) - len(low[0]), len(high[1]) - len(low[1])
    if given > 0 and found > 0:
        return Fraction(found, given)
    if high[0] and high[1] and high[0][-1] != high[1][-1]:
        return Fraction(len(high[1]), len(high[0]))
    return None


def _guess_indent_width(lines: list[str]) -> int:
    """Return the most likely number of characters in one level of indentation."""
    indents = [get_indent(line) for line in lines if line.strip()]
    if sum("\t" in indent for indent in indents) * 2 > sum(map(bool, indents)):
        return 1
    steps = Counter(abs(len(one) - len(other)) for one, other in pairwise(indents))
    return max((4, 2, 3), key=steps.__getitem__)
