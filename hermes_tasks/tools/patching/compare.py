"""Compares lists of lines, and renders edits as a unified diff."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from hermes_tasks.tools.patching.document import Document, Edit

CONTEXT_LINES = 3
# The matcher's time grows with the square of its input, or worse.
_ALIGN_WINDOW_LINES = 400
Change = tuple[int, int, int, int]
"""A range of old lines and the range of new lines that replaces it, each as a start and a stop."""


def common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """Return the lengths of the common prefix, and of the common suffix of what remains."""
    maximum = min(len(old), len(new))
    head = next((count for count in range(maximum) if old[count] != new[count]), maximum)
    tail = next(
        (count for count in range(maximum - head) if old[-1 - count] != new[-1 - count]), maximum - head
    )
    return head, tail


def find_changes(old: list[str], new: list[str]) -> Iterator[Change]:
    """Yield each range of `old` that differs, with the range of `new` that replaces it."""
    head, tail = common_ends(old, new)
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    for start, stop, first, last in _align(old, new):
        yield head + start, head + stop, head + first, head + last


def _align(old: list[str], new: list[str]) -> Iterator[Change]:
    """Diff one window at a time. Each window starts after the last lines that the previous one matched."""
    done = taken = 0
    while done < len(old) or taken < len(new):
        part, counterpart = old[done : done + _ALIGN_WINDOW_LINES], new[taken : taken + _ALIGN_WINDOW_LINES]
        if len(part) <= 1 and len(counterpart) <= 1:
            steps = [("equal" if part == counterpart else "replace", 0, len(part), 0, len(counterpart))]
        else:
            steps = list(SequenceMatcher(None, part, counterpart).get_opcodes())
        is_last = done + len(part) == len(old) and taken + len(counterpart) == len(new)
        if not is_last and steps[-1][0] != "equal" and steps[-1][1] + steps[-1][3] > _ALIGN_WINDOW_LINES // 4:
            steps.pop()
        for kind, start, stop, first, last in steps:
            if kind != "equal":
                yield done + start, done + stop, taken + first, taken + last
        done, taken = done + steps[-1][2], taken + steps[-1][4]


def unified_diff(
    document: Document, edits: list[Edit], old: str | None, new: str | None, maximum: int
) -> str:
    """Render edits as a diff, stopping once it exceeds `maximum` characters.

    It is built from the edits, so its cost does not depend on the size of the file.
    """
    parts = [f"--- {_label('a', old)}\n+++ {_label('b', new)}\n"]
    before, shift = document.masked, 0
    has_secrets = before is not document.lines
    after = None
    if has_secrets:
        after = Document(document.apply_edits(edits), document.checkpoint, document.mask).masked
    for group in _group_edits(_narrow_edits(document, edits)):
        start, stop = (
            max(0, group[0].start - CONTEXT_LINES),
            min(len(document.lines), group[-1].stop + CONTEXT_LINES),
        )
        rows, done, growth = [], start, 0
        for edit in group:
            rows += [" " + line for line in before[done : edit.start]]
            rows += ["-" + line for line in before[edit.start : edit.stop]]
            first = edit.start + shift + growth
            added = edit.lines if after is None else after[first : first + len(edit.lines)]
            rows += ["+" + line for line in added]
            done, growth = edit.stop, growth + len(edit.lines) - (edit.stop - edit.start)
        rows += [" " + line for line in before[done:stop]]
        header = f"@@ -{_range(start, stop - start)} +{_range(start + shift, stop - start + growth)} @@\n"
        ended = (row if row.endswith("\n") else f"{row}\n\\ No newline at end of file\n" for row in rows)
        parts.append(header + "".join(ended))
        shift += growth
        maximum -= len(parts[-1])
        if maximum < 0:
            break
    return "".join(parts)


def _narrow_edits(document: Document, edits: list[Edit]) -> Iterator[Edit]:
    for edit in edits:
        changed = find_changes(document.lines[edit.start : edit.stop], edit.lines)
        for start, stop, first, last in document.with_checkpoints(changed):
            yield Edit(edit.start + start, edit.start + stop, edit.lines[first:last])


def _group_edits(edits: Iterator[Edit]) -> Iterator[list[Edit]]:
    group: list[Edit] = []
    for edit in edits:
        if group and edit.start - group[-1].stop > 2 * CONTEXT_LINES:
            yield group
            group = []
        group.append(edit)
    if group:
        yield group


def _label(side: str, name: str | None) -> str:
    return "/dev/null" if name is None else f"{side}/{name.removeprefix('./').lstrip('/')}"


def _range(start: int, length: int) -> str:
    # A diff counts lines from 1, but numbers an empty range by the line before it.
    return f"{start + 1 if length else start},{length}"
