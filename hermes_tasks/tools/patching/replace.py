"""Replacing a piece of text: as it was given, or failing that with its spacing and quotes forgiven."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice

from hermes_tasks.tools.patching.candidates import nearest
from hermes_tasks.tools.patching.compare import changes
from hermes_tasks.tools.patching.document import (
    BOM,
    PLAIN,
    Document,
    Edit,
    Index,
    PatchError,
    content_of,
    ending_of,
    split_lines,
    words_of,
)
from hermes_tasks.tools.patching.rewrite import rewrite, splice

MAX_GROWTH = 32 * 1024 * 1024
_SHOWN_PLACES = 10


@dataclass(frozen=True)
class Replacement:
    edits: list[Edit]
    forgiven: bool = False


def replace(document: Document, old: str, new: str, *, everywhere: bool) -> Replacement:
    if document.bom:
        old, new = old.removeprefix(BOM) or old, new.removeprefix(BOM)
    if "\r" in old and (old.endswith("\r") or _fold(old) == _fold(new)):
        # The edit is about line endings themselves.
        return Replacement(_literally(document, old, new, everywhere) or _not_found(document, old))
    if "\r\n" in old:
        old, new = _fold(old), _fold(new)
    if edits := _exactly(document, old, new, everywhere):
        return Replacement(edits)
    edits = _by_lines(document, old, new, everywhere) or _within_lines(document, old, new, everywhere)
    return Replacement(edits or _not_found(document, old), forgiven=True)


def _fold(text: str) -> str:
    return text.replace("\r\n", "\n")


def _not_found(document: Document, old: str) -> list[Edit]:
    candidates = nearest(document, old.strip("\n").split("\n"))
    raise PatchError(f"old_string was not found, so nothing was changed. {candidates}")


def _occurrences(
    text: str, old: str, everywhere: bool, start: int = 0, stop: int | None = None
) -> Iterator[int]:
    """Overlapping ones count against a single replacement, which could mean any of them."""
    position = text.find(old, start, stop)
    while position >= 0:
        yield position
        position = text.find(old, position + (len(old) if everywhere else 1), stop)


def _chosen(places: Iterator[int], everywhere: bool, new: str, index: Index | None = None) -> list[int]:
    """`places` are line numbers, or with `index` positions in its text."""
    found = list(islice(places, MAX_GROWTH // (len(new) + 32) + 2 if everywhere else _SHOWN_PLACES + 1))
    if len(found) > 1 and not everywhere:
        numbers = (index.line_at(place) if index else place for place in found[:_SHOWN_PLACES])
        lines = ", ".join(str(number + 1) for number in numbers)
        count = f"more than {_SHOWN_PLACES}" if len(found) > _SHOWN_PLACES else len(found)
        raise PatchError(
            f"old_string has {count} matches (at lines {lines}), so nothing was changed. "
            "Add the lines around the one you mean, or set replace_all."
        )
    if len(found) > MAX_GROWTH // (len(new) + 32) + 1:
        raise PatchError("There are too many replacements for one edit. Use the terminal.")
    return found


def _literally(document: Document, old: str, new: str, everywhere: bool) -> list[Edit]:
    text = "".join(document.lines)
    index = Index(line.removesuffix("\n") for line in document.lines)
    places = _chosen((place + 1 for place in _occurrences(text, old, everywhere)), everywhere, new, index)
    return [Edit(0, len(document.lines), split_lines(text.replace(old, new)))] if places else []


def _exactly(document: Document, old: str, new: str, everywhere: bool) -> list[Edit]:
    """Matches anywhere in a line. A line feed in `old` stands for either kind of ending."""
    index = document.exact
    stop = len(index.text) - bool(document.lines and not ending_of(document.lines[-1]))
    places = _chosen(_occurrences(index.text, old, everywhere, 1, stop), everywhere, new, index)
    edits = []
    for first, last, run in _runs(index, places, len(old)):
        start, end = index.starts[first], min(index.starts[min(last + 1, len(document.lines))], stop)
        bounds = [start, *(bound for place in run for bound in (place, place + len(old))), end]
        text = new.join(
            index.text[begin:until] for begin, until in zip(bounds[::2], bounds[1::2], strict=True)
        )
        edits.append(_with_own_endings(document, first, index.text[start:end], text))
    return edits


def _runs(index: Index, places: list[int], length: int) -> Iterator[tuple[int, int, list[int]]]:
    """Matches that touch the same lines, with the first and the last of those lines."""
    run: list[int] = []
    first = last = -1
    for place in places:
        if (line := index.line_at(place)) > last:
            if run:
                yield first, last, run
            first, run = line, []
        run.append(place)
        last = index.line_at(place + length)
    if run:
        yield first, last, run


def _with_own_endings(document: Document, first: int, before: str, after: str) -> Edit:
    """`before` is the text from line `first` with plain line feeds, and `after` is what it becomes."""
    old, new = split_lines(before), split_lines(after)
    actual = document.lines[first : first + len(old)]
    lines: list[str] = []
    done = 0
    for start, stop, begin, end in changes(old, new):
        lines += actual[done:start]
        for count, line in enumerate(new[begin:end]):
            # The last of the new lines ends where the last of the old ones did.
            place = stop - 1 if begin + count == end - 1 else min(start + count, stop - 1)
            is_plain = ending_of(line) == "\n"
            lines.append(line[:-1] + document.ending_near(first + max(0, place)) if is_plain else line)
        done = stop
    return Edit(first, first + len(old), lines + actual[done:])


def _by_lines(document: Document, old: str, new: str, everywhere: bool) -> list[Edit]:
    """Matches whole lines that have the same words."""
    if not old.strip():
        return []
    old_lines, new_lines = old.split("\n"), _fold(new).split("\n")
    # A newline at either end only says that the lines are meant whole.
    for end in (0, -1):
        if not old_lines[end].strip():
            del old_lines[end]
            if new_lines and not new_lines[end].strip():
                del new_lines[end]
    found = document.loose.find(list(map(words_of, old_lines)), overlap=not everywhere)
    places = _chosen(found, everywhere, new)
    changed = list(changes(old_lines, new_lines)) if places else []
    return [rewrite(document, place, old_lines, new_lines, changed) for place in places]


def _within_lines(document: Document, old: str, new: str, everywhere: bool) -> list[Edit]:
    """Matches part of one line, but never part of a word."""
    words = words_of(old)
    if not words or "\n" in old or old != old.strip():
        return []
    index = document.loose

    def splits_a_word(position: int) -> bool:
        return bool(re.fullmatch(r"\w\w", index.text[position - 1 : position + 1]))

    found = _occurrences(index.text, words, everywhere)
    whole = (place for place in found if not (splits_a_word(place) or splits_a_word(place + len(words))))
    edits = []
    for number, _, run in _runs(index, _chosen(whole, everywhere, new, index), len(words)):
        line = content_of(document.lines[number])
        solid = [place for place, char in enumerate(line.translate(PLAIN)) if not char.isspace()]
        counts = list(accumulate((char != " " for char in index.lines[number]), initial=0))
        parts, done = [], 0
        for place in (place - index.starts[number] for place in run):
            start, stop = solid[counts[place]], solid[counts[place + len(words)] - 1] + 1
            parts += [line[done:start], splice(line[start:stop], old, new)]
            done = stop
        newline = "\n" * bool(ending_of(document.lines[number]))
        edits.append(
            _with_own_endings(document, number, line + newline, "".join(parts) + line[done:] + newline)
        )
    return edits
