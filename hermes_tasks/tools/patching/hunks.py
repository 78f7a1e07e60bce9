"""Finding where each hunk of a V4A patch belongs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile, groupby, islice, pairwise
from operator import not_

from hermes_tasks.common.text import shorten
from hermes_tasks.tools.patching.candidates import nearest
from hermes_tasks.tools.patching.compare import Change, common_ends
from hermes_tasks.tools.patching.document import Document, Edit, PatchError
from hermes_tasks.tools.patching.fits import Fits, index_lines
from hermes_tasks.tools.patching.hints import Hints, Scope, overlapping
from hermes_tasks.tools.patching.rewrite import rewrite
from hermes_tasks.tools.patching.v4a import Hunk

_SHOWN_PLACES = 5


def apply_hunks(document: Document, hunks: list[Hunk], notices: list[str]) -> list[Edit]:
    placer = _Placer(document, hunks)
    edits = []
    for number, hunk in enumerate(document.checked(hunks), 1):
        try:
            at, hunk = placer.place(hunk)
        except PatchError as error:
            raise PatchError(f"hunk {number} {error}") from None
        old, new, changed = _sides(hunk)
        if changed:
            edits.append(_without_context(document, rewrite(document, at, old, new, changed)))
        # The next hunk may begin with the context that this one ends with.
        placer.cursor, placer.last_hints = at + (changed[-1][1] if changed else len(old)), hunk.hints
    if unknown := placer.hints.unknown:
        others = f" (and {len(unknown) - 1} more)" * (len(unknown) > 1)
        notices.append(
            f"The text after '@@', '{shorten(document.mask(unknown[0]))}'{others}, is not in the file. "
            "The hunk went to the one place where it fits. Check the diff."
        )
    edits.sort(key=lambda edit: (edit.start, edit.stop))
    if any(earlier.stop > later.start for earlier, later in pairwise(edits)):
        raise PatchError("two hunks change the same lines. Join them into one.")
    return edits


def _sides(hunk: Hunk) -> tuple[list[str], list[str], list[Change]]:
    old: list[str] = []
    new: list[str] = []
    changed = []
    for is_context, rows in groupby(hunk.rows, lambda row: row[:1] in " "):
        start, first = len(old), len(new)
        for row in rows:
            old += [row[1:]] * (row[:1] != "+")
            new += [row[1:]] * (row[:1] != "-")
        if not is_context:
            changed.append((start, len(old), first, len(new)))
    return old, new, changed


def _without_context(document: Document, edit: Edit) -> Edit:
    head, tail = common_ends(document.lines[edit.start : edit.stop], edit.lines)
    return Edit(edit.start + head, edit.stop - tail, edit.lines[head : len(edit.lines) - tail])


class _Placer:
    def __init__(self, document: Document, hunks: list[Hunk]) -> None:
        self._document = document
        rows = (row[1:] for hunk in hunks for row in hunk.rows if row[:1] != "+")
        self._index = index_lines(document, rows)
        self._written_lines = document.loose.line_at(len(document.loose.text.rstrip("\n")) - 1) + 1
        self.hints = Hints(document, [hint for hunk in hunks for hint in hunk.hints])
        self.cursor = 0
        self.last_hints: list[str] = []

    def place(self, hunk: Hunk) -> tuple[int, Hunk]:
        """Empty rows at a hunk's start are context if they fit, and else only a gap after its heading."""
        old = _sides(hunk)[0]
        if not old:
            return self._insertion(hunk), hunk
        fits = Fits(self._document, self._index, old)
        if (at := self._fitting(hunk, fits)) is not None:
            return at, hunk
        if not hunk.rows[0] and any(old):
            return self.place(replace(hunk, rows=list(dropwhile(not_, hunk.rows))))
        if not (places := list(islice(fits.between(0, len(self._document.lines)), _SHOWN_PLACES))):
            raise PatchError(f"was not found. {nearest(self._document, old)}")
        wanted = [f"under '{shorten(self._document.mask(hint))}'" for hint in hunk.hints[-1:]] + [
            "at the end of the file"
        ] * hunk.at_end
        raise PatchError(f"is to be {' and '.join(wanted)}, but fits only elsewhere: {_named(places)}.")

    def _insertion(self, hunk: Hunk) -> int:
        """Where a hunk goes that has only new lines."""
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
        return _only([scope.line for scope in list(islice(later, _SHOWN_PLACES)) or scopes]) + 1

    def _fitting(self, hunk: Hunk, fits: Fits) -> int | None:
        scopes = self.hints.scopes(hunk.hints)
        lowest = self._written_lines - fits.length if hunk.at_end else 0
        stated = hunk.numbered.start if hunk.numbered else -1
        is_below_hint = not scopes or scopes[0].line < stated + fits.length
        if stated >= lowest and is_below_hint and fits.is_exact(stated):
            return stated
        # A hint that names nothing may have meant any of the places, so their order cannot decide.
        is_trusted = all(map(self.hints.knows, hunk.hints))
        for start in (max(lowest, self.cursor * is_trusted), lowest):
            if scopes:
                skipped = start if hunk.hints == self.last_hints else lowest
                found = (at for at in _under(scopes, fits, start, skipped, is_trusted) if at >= start)
                places = [place for place, _ in islice(groupby(found), _SHOWN_PLACES)]
            else:
                places = fits.best(start, len(self._document.lines), _SHOWN_PLACES)
            if places:
                return _only(places)
        return None


def _under(scopes: list[Scope], fits: Fits, start: int, skipped: int, is_trusted: bool) -> Iterator[int]:
    """The places that each scope from line `start` on offers, leaving out those before `skipped`."""
    for scope in overlapping(scopes, max(start, fits.bounds.start), fits.bounds.stop + fits.length):
        # The context may begin above the hinted line.
        low, high = max(skipped, scope.line - fits.length + 1), scope.last + 1
        first = next(fits.between(low, high), None)
        if first is not None and is_trusted and (first <= scope.line + 1 or not scope.is_block):
            yield first
        else:
            yield from fits.best(low, high, _SHOWN_PLACES)


def _only(places: list[int]) -> int:
    if len(places) > 1:
        raise PatchError(
            f"matches at {_named(places)}. Add context, or name each enclosing line after an '@@' of its own."
        )
    return places[0]


def _named(places: list[int]) -> str:
    return f"line{'s' * (len(places) > 1)} {', '.join(str(place + 1) for place in places[:_SHOWN_PLACES])}"
