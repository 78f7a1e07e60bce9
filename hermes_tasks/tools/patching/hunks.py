"""Finding where each hunk of a V4A patch belongs."""

from itertools import groupby, islice, pairwise

from hermes_tasks.model.text import shorten
from hermes_tasks.tools.patching.candidates import nearest
from hermes_tasks.tools.patching.compare import Change, common_ends
from hermes_tasks.tools.patching.document import Document, Edit, PatchError, words_of
from hermes_tasks.tools.patching.rewrite import rewrite
from hermes_tasks.tools.patching.v4a import Hunk


def apply_hunks(document: Document, hunks: list[Hunk]) -> list[Edit]:
    edits = []
    cursor = 0
    for number, hunk in enumerate(hunks, 1):
        old, new, changed = _sides(hunk)
        try:
            at = _locate(document, hunk, old, cursor)
        except PatchError as error:
            raise PatchError(f"hunk {number} {error}") from None
        if changed:
            edits.append(_without_context(document, rewrite(document, at, old, new, changed)))
        # The next hunk may begin with the context that this one ends with.
        cursor = at + (changed[-1][1] if changed else len(old))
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


def _locate(document: Document, hunk: Hunk, old: list[str], cursor: int) -> int:
    hinted = _hinted_line(document, hunk.hints, cursor)
    if not old:
        if hunk.hints and hinted is None:
            raise PatchError(f"is to follow '{shorten(hunk.hints[-1])}', which was not found.")
        return len(document.lines) if hinted is None or hunk.at_end else hinted + 1
    last_place = len(document.lines) - len(old)
    starts = [max(0, last_place)] * hunk.at_end + [hinted] * (hinted is not None) + [cursor, 0]
    for start in starts:
        for forgiving in (False, True):
            index = document.loose if forgiving else document.exact
            places = list(islice(index.find(list(map(words_of, old)) if forgiving else old, start or 0), 5))
            if len(places) == 1 or (places and start == hinted):
                return places[0]
            if places:
                raise PatchError(
                    f"matches at lines {', '.join(str(place + 1) for place in places)}. "
                    "Add context, or name the enclosing line after '@@'."
                )
    raise PatchError(f"was not found. {nearest(document, old)}")


def _hinted_line(document: Document, hints: list[str], cursor: int) -> int | None:
    """The line that the last hint names. Each is looked for after the one before."""
    found = None
    for hint in map(words_of, hints):
        index = document.loose
        starts = (cursor, 0) if found is None else (found + 1,)
        # A whole line is a better match than the start of a longer name.
        needles = (f"\n{hint}\n", f"{hint}(", f"{hint}:", f"{hint} ", hint)
        positions = (
            index.text.find(needle, index.starts[start] - 1) for needle in needles for start in starts
        )
        position = next((position for position in positions if position >= 0), None)
        if position is None:
            return None
        found = index.line_at(position + (index.text[position] == "\n"))
    return found
