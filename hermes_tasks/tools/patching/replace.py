"""The replace mode of `patch`: replaces a string, by an exact match or else by a fuzzy one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from hermes_tasks.tools.patching.candidates import describe_nearest
from hermes_tasks.tools.patching.compare import find_changes
from hermes_tasks.tools.patching.document import (
    BOM,
    Document,
    Edit,
    Lines,
    PatchError,
    get_indent,
    line_ending,
    normalize_line,
    split_lines,
    splits_a_word,
)
from hermes_tasks.tools.patching.rewrite import rewrite, splice

MAX_GROWTH = 32 * 1024 * 1024
_MAX_SHOWN_MATCHES = 10
_INDENT = re.compile(r"[ \t]*")
_FUZZY_MATCH_NOTICE = "old_string matched only with its spacing or quotes forgiven. Check the diff."
_INDENTATION_NOTICE = (
    "old_string began after some of its line's indentation. Check the indentation in the diff."
)
Span = tuple[int, int, str]
"""The start and stop of a range of characters, and the text that replaces it."""


@dataclass(frozen=True)
class Replacement:
    edits: list[Edit]
    notices: list[str] = field(default_factory=list)


def replace(document: Document, old: str, new: str, *, replace_all: bool) -> Replacement:
    """Return the edits that replace `old` with `new`. Raise `PatchError` if it is absent or ambiguous."""
    if document.bom:
        old, new = old.removeprefix(BOM) or old, new.removeprefix(BOM)
    if "\r" in old and (old.endswith("\r") or _to_line_feeds(old) == _to_line_feeds(new)):
        # The edit is about line endings themselves.
        return Replacement(
            _replace_literal(document, old, new, replace_all) or _raise_not_found(document, old)
        )
    if "\r\n" in old:
        old, new = _to_line_feeds(old), _to_line_feeds(new)
    if (replacement := _replace_exact(document, old, new, replace_all)).edits:
        return replacement
    edits = _replace_fuzzy_lines(document, old, new, replace_all) or _replace_fuzzy_fragment(
        document, old, new, replace_all
    )
    return Replacement(edits or _raise_not_found(document, old), [_FUZZY_MATCH_NOTICE])


def _to_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n")


def _raise_not_found(document: Document, old: str) -> list[Edit]:
    candidates = describe_nearest(document, old.strip("\n").split("\n"))
    raise PatchError(f"old_string was not found, so nothing was changed. {candidates}")


def _occurrences(text: str, old: str, replace_all: bool) -> Iterator[int]:
    """Yield the positions of `old`. For a single replacement, overlapping ones count as ambiguous."""
    position = text.find(old)
    while position >= 0:
        yield position
        position = text.find(old, position + (len(old) if replace_all else 1))


def _select_matches(
    positions: Iterator[int], replace_all: bool, new: str, index: Lines | None = None
) -> list[int]:
    """Return the matches to replace, or raise `PatchError` if there are too many.

    `positions` are line numbers, or character positions in `index` if that is given.
    """
    found = list(
        islice(positions, MAX_GROWTH // (len(new) + 32) + 2 if replace_all else _MAX_SHOWN_MATCHES + 1)
    )
    if len(found) > 1 and not replace_all:
        numbers = (index.line_at(position) if index else position for position in found[:_MAX_SHOWN_MATCHES])
        lines = ", ".join(str(number + 1) for number in numbers)
        count = f"more than {_MAX_SHOWN_MATCHES}" if len(found) > _MAX_SHOWN_MATCHES else len(found)
        raise PatchError(
            f"old_string has {count} matches (at lines {lines}), so nothing was changed. "
            "Add the lines around the one you mean, or set replace_all."
        )
    if len(found) > MAX_GROWTH // (len(new) + 32) + 1:
        raise PatchError("There are too many replacements for one edit. Use the terminal.")
    return found


def _replace_literal(document: Document, old: str, new: str, replace_all: bool) -> list[Edit]:
    """Match `old` character for character, including its line endings."""
    index = document.lines
    positions = _select_matches(_occurrences(index.text, old, replace_all), replace_all, new, index)
    return _spans_to_edits(document, index, ((position, position + len(old), new) for position in positions))


def _replace_exact(document: Document, old: str, new: str, replace_all: bool) -> Replacement:
    """Match `old` anywhere in a line. A line feed in it matches either kind of line ending."""
    index = document.exact
    positions = _select_matches(_occurrences(index.text, old, replace_all), replace_all, new, index)
    indent = get_indent(old)
    # How much of the indentation was quoted matters only if the edit spans lines.
    indent_matters = bool(old.partition("\n")[0].strip()) and "\n" in old + new
    is_one_line = "\n" not in old.rstrip()
    added = (len(get_indent(line)) for line in new.split("\n")[1:] if line.strip())
    shallowest = min(added, default=MAX_GROWTH) if is_one_line else MAX_GROWTH
    spans, notices = [], []
    for position in document.with_checkpoints(positions):
        margin = _margin(index, position) if indent_matters else ""
        if margin and (indent or shallowest < len(margin)):
            notices = [_INDENTATION_NOTICE]
        if margin and indent and is_one_line:
            # The line was quoted with too little indentation, so its replacement lacks the same amount.
            shifted = "".join(margin + line if line.strip() else line for line in split_lines(new))
            spans.append((position - len(margin), position + len(old), shifted))
        else:
            spans.append((position, position + len(old), new))
    return Replacement(_spans_to_edits(document, index, spans), notices)


def _margin(index: Lines, position: int) -> str:
    """Return the text before `position` in its line if that is all indentation, and otherwise ""."""
    match = _INDENT.fullmatch(index.text, index.starts[index.line_at(position)], position)
    return match[0] if match else ""


def _spans_to_edits(document: Document, index: Lines, spans: Iterable[Span]) -> list[Edit]:
    """Convert spans in the text of `index`, whose line endings may differ from the file's, to edits."""

    def validated_spans() -> Iterator[Span]:
        for span in document.with_checkpoints(spans):
            document.check_boundary(index.text, span[0])
            yield span

    runs = _apply_spans(index, validated_spans())
    if index is not document.lines:
        return [_restore_line_endings(document, first, before, after) for first, before, after in runs]
    return [
        Edit(first, first + len(split_lines(before)), split_lines(after)) for first, before, after in runs
    ]


def _apply_spans(index: Lines, spans: Iterable[Span]) -> Iterator[tuple[int, str, str]]:
    """Yield, for each run of lines that the spans touch, its first line number, old text and new text."""
    parts: list[str] = []
    first = last = done = 0

    def run() -> tuple[int, str, str]:
        before = index.joined(first, last + 1)
        return first, before, "".join(parts) + before[done - index.starts[first] :]

    for start, stop, text in spans:
        if (line := index.line_at(start)) > last or not parts:
            if parts:
                yield run()
            first, done, parts = line, index.starts[line], []
        parts += [index.text[done:start], text]
        last, done = index.line_at(stop), stop
    if parts:
        yield run()


def _restore_line_endings(document: Document, first: int, before: str, after: str) -> Edit:
    """Return an edit with the file's own line endings. `before` and `after` have plain line feeds."""
    old, new = split_lines(before), split_lines(after)
    actual = document.lines[first : first + len(old)]
    lines: list[str] = []
    done = 0
    for start, stop, begin, end in document.with_checkpoints(find_changes(old, new)):
        lines += actual[done:start]
        for count, line in enumerate(new[begin:end]):
            # The last new line gets the ending of the last old line.
            position = stop - 1 if begin + count == end - 1 else min(start + count, stop - 1)
            is_plain = line_ending(line) == "\n"
            lines.append(line[:-1] + document.ending_near(first + max(0, position)) if is_plain else line)
        done = stop
    return Edit(first, first + len(old), lines + actual[done:])


def _replace_fuzzy_lines(document: Document, old: str, new: str, replace_all: bool) -> list[Edit]:
    """Match whole lines, ignoring spacing and the style of quotes."""
    if not old.strip():
        return []
    old_lines, new_lines = old.split("\n"), _to_line_feeds(new).split("\n")
    # A newline at either end only marks a line boundary, and is not an empty line to match.
    for end in (0, -1):
        if not old_lines[end].strip():
            del old_lines[end]
            if new_lines and not new_lines[end].strip():
                del new_lines[end]
    found = document.normalized.find(list(map(normalize_line, old_lines)), overlap=not replace_all)
    positions = _select_matches(found, replace_all, new)
    changed = list(document.with_checkpoints(find_changes(old_lines, new_lines))) if positions else []
    return [rewrite(document, position, old_lines, new_lines, changed) for position in positions]


def _replace_fuzzy_fragment(document: Document, old: str, new: str, replace_all: bool) -> list[Edit]:
    """Match part of one line, ignoring spacing and the style of quotes. Never match part of a word."""
    words = normalize_line(old)
    if not words or "\n" in old or old != old.strip():
        return []
    index = document.normalized
    found = _occurrences(index.text, words, replace_all)
    whole = (
        position
        for position in document.with_checkpoints(found)
        if not (splits_a_word(index.text, position) or splits_a_word(index.text, position + len(words)))
    )
    positions = _select_matches(whole, replace_all, new, index)
    ends = _exact_positions(
        document, (end for position in positions for end in (position, position + len(words) - 1))
    )
    spans = (
        (first, last + 1, splice(document.exact.text[first : last + 1], old, new))
        for first, last in zip(ends, ends, strict=True)
    )
    return _spans_to_edits(document, document.exact, spans)


def _exact_positions(document: Document, positions: Iterable[int]) -> Iterator[int]:
    """Map ascending positions of non-space characters in the normalised text to the exact text."""
    number = shift = -1
    for position in positions:
        if (line := document.normalized.line_at(position)) != number:
            number, shift = line, 0
            gaps = re.finditer(r"^\s+|\s{2,}", document.exact[number])
            gap = next(gaps, None)
        column = position - document.normalized.starts[number]
        while gap and gap.start() <= column + shift:
            # Normalising removes leading whitespace, and keeps one space of any other gap.
            shift += len(gap[0]) - 1 if gap.start() else len(gap[0])
            gap = next(gaps, None)
        yield document.exact.starts[number] + column + shift
