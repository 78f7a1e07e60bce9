"""Locates each hunk of a V4A patch in its file, and converts it to an edit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile, groupby, islice, pairwise
from operator import not_

from hermes_tasks.common.text import shorten
from hermes_tasks.tools.patching.candidates import describe_nearest
from hermes_tasks.tools.patching.compare import Change, common_ends
from hermes_tasks.tools.patching.document import Document, Edit, PatchError
from hermes_tasks.tools.patching.hints import Hints, HintScope, overlapping
from hermes_tasks.tools.patching.matching import HunkMatcher, index_lines
from hermes_tasks.tools.patching.rewrite import rewrite
from hermes_tasks.tools.patching.v4a import Hunk

_MAX_SHOWN_MATCHES = 5


def apply_hunks(document: Document, hunks: list[Hunk], notices: list[str]) -> list[Edit]:
    """Return the edits for one file's hunks. Raise `PatchError` if a hunk has no match or is ambiguous."""
    locator = _HunkLocator(document, hunks)
    edits = []
    for number, hunk in enumerate(document.with_checkpoints(hunks), 1):
        try:
            at, hunk = locator.locate(hunk)
        except PatchError as error:
            raise PatchError(f"hunk {number} {error}") from None
        old, new, changed = _split_sides(hunk)
        if changed:
            edits.append(_without_context(document, rewrite(document, at, old, new, changed)))
        # The next hunk may begin with the context that this one ends with.
        locator.cursor, locator.last_hints = at + (changed[-1][1] if changed else len(old)), hunk.hints
    if unknown := locator.hints.unknown:
        others = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
        notices.append(
            f"The text after '@@', '{shorten(document.mask(unknown[0]))}'{others}, is not in the file. "
            "The hunk went to the one place where it fits. Check the diff."
        )
    edits.sort(key=lambda edit: (edit.start, edit.stop))
    if any(earlier.stop > later.start for earlier, later in pairwise(edits)):
        raise PatchError("two hunks change the same lines. Join them into one.")
    return edits


def _split_sides(hunk: Hunk) -> tuple[list[str], list[str], list[Change]]:
    """Return a hunk's old lines, its new lines, and the ranges in which they differ."""
    old: list[str] = []
    new: list[str] = []
    changed = []
    for is_context, rows in groupby(hunk.rows, lambda row: row[:1] in " "):
        start, first = len(old), len(new)
        for row in rows:
            if not row.startswith("+"):
                old.append(row[1:])
            if not row.startswith("-"):
                new.append(row[1:])
        if not is_context:
            changed.append((start, len(old), first, len(new)))
    return old, new, changed


def _without_context(document: Document, edit: Edit) -> Edit:
    head, tail = common_ends(document.lines[edit.start : edit.stop], edit.lines)
    return Edit(edit.start + head, edit.stop - tail, edit.lines[head : len(edit.lines) - tail])


class _HunkLocator:
    """Locates the hunks of one file. `cursor` and `last_hints` describe the previous hunk."""

    def __init__(self, document: Document, hunks: list[Hunk]) -> None:
        self._document = document
        rows = (row[1:] for hunk in hunks for row in hunk.rows if row[:1] != "+")
        self._index = index_lines(document, rows)
        self._written_lines = document.normalized.line_at(len(document.normalized.text.rstrip("\n")) - 1) + 1
        self.hints = Hints(document, [hint for hunk in hunks for hint in hunk.hints])
        self.cursor = 0
        self.last_hints: list[str] = []

    def locate(self, hunk: Hunk) -> tuple[int, Hunk]:
        """Return the line at which a hunk starts, and the hunk as it matched.

        Leading empty rows count as context if they match. Otherwise they are dropped, as spacing after the
        heading.
        """
        old = _split_sides(hunk)[0]
        if not old:
            return self._find_insertion_point(hunk), hunk
        matcher = HunkMatcher(self._document, self._index, old)
        if (at := self._find_match(hunk, matcher)) is not None:
            return at, hunk
        if not hunk.rows[0] and any(old):
            return self.locate(replace(hunk, rows=list(dropwhile(not_, hunk.rows))))
        positions = list(islice(matcher.between(0, len(self._document.lines)), _MAX_SHOWN_MATCHES))
        if not positions:
            raise PatchError(f"was not found. {describe_nearest(self._document, old)}")
        wanted = [f"under '{shorten(self._document.mask(hint))}'" for hint in hunk.hints[-1:]]
        if hunk.at_end:
            wanted.append("at the end of the file")
        raise PatchError(
            f"is to be {' and '.join(wanted)}, but fits only elsewhere: {_format_lines(positions)}."
        )

    def _find_insertion_point(self, hunk: Hunk) -> int:
        """Return the position for a hunk that only adds lines and has no context."""
        end = len(self._document.lines)
        scopes = self.hints.scopes(hunk.hints)
        if hunk.numbered is not None and not hunk.numbered:
            at = hunk.numbered.start
            if not 0 <= at <= end or (scopes and not any(overlapping(scopes, at - 1, at))):
                raise PatchError(f"is to follow line {at}, which is not where its heading says. Add context.")
            return at
        if hunk.at_end or not (hunk.hints or hunk.numbered):
            return end
        if not hunk.hints:
            raise PatchError("has none of the lines that its heading counts. Add context.")
        if not self.hints.knows(hunk.hints[-1]):
            hint = shorten(self._document.mask(hunk.hints[-1]))
            raise PatchError(f"is to follow '{hint}', which was not found.")
        later = (scope for scope in overlapping(scopes, self.cursor, end) if scope.line >= self.cursor)
        return (
            _require_unique([scope.line for scope in list(islice(later, _MAX_SHOWN_MATCHES)) or scopes]) + 1
        )

    def _find_match(self, hunk: Hunk, matcher: HunkMatcher) -> int | None:
        """Return a hunk's position, or None. Prefer its stated line number, then a match after the cursor."""
        scopes = self.hints.scopes(hunk.hints)
        lowest = self._written_lines - matcher.length if hunk.at_end else 0
        stated = hunk.numbered.start if hunk.numbered else -1
        is_below_hint = not scopes or scopes[0].line < stated + matcher.length
        if stated >= lowest and is_below_hint and matcher.is_exact(stated):
            return stated
        # An unknown hint might have meant any match, so the order of hunks must not be used to choose.
        is_trusted = all(map(self.hints.knows, hunk.hints))
        preferred = max(lowest, self.cursor) if is_trusted else max(lowest, 0)
        for start in (preferred, lowest):
            if scopes:
                skipped = start if hunk.hints == self.last_hints else lowest
                found = (
                    at
                    for at in _matches_in_scopes(scopes, matcher, start, skipped, is_trusted)
                    if at >= start
                )
                positions = [position for position, _ in islice(groupby(found), _MAX_SHOWN_MATCHES)]
            else:
                positions = matcher.best(start, len(self._document.lines), _MAX_SHOWN_MATCHES)
            if positions:
                return _require_unique(positions)
        return None


def _matches_in_scopes(
    scopes: list[HintScope], matcher: HunkMatcher, start: int, skipped: int, is_trusted: bool
) -> Iterator[int]:
    """Yield the matches in each scope from line `start` on, except those before line `skipped`."""
    for scope in overlapping(scopes, max(start, matcher.bounds.start), matcher.bounds.stop + matcher.length):
        # The context may begin above the hinted line.
        low, high = max(skipped, scope.line - matcher.length + 1), scope.last + 1
        first = next(matcher.between(low, high), None)
        if first is not None and is_trusted and (first <= scope.line + 1 or not scope.is_block):
            yield first
        else:
            yield from matcher.best(low, high, _MAX_SHOWN_MATCHES)


def _require_unique(positions: list[int]) -> int:
    if len(positions) > 1:
        raise PatchError(
            f"matches at {_format_lines(positions)}. "
            "Add context, or name each enclosing line after an '@@' of its own."
        )
    return positions[0]


def _format_lines(positions: list[int]) -> str:
    numbers = ", ".join(str(position + 1) for position in positions[:_MAX_SHOWN_MATCHES])
    return f"lines {numbers}" if len(positions) > 1 else f"line {numbers}"
