"""Finds the parts of a file that most resemble text which was not found, to show in the error."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from hermes_tasks.common.text import shorten
from hermes_tasks.tools.patching.document import Document, normalize_line, split_words, strip_ending

MAX_CANDIDATES = 3
MAX_SHOWN_LINES = 12
_VOTING_LINES = 30
_VOTES_PER_LINE = 200


def describe_nearest(document: Document, old: list[str]) -> str:
    """Return a message that quotes the closest matches for the lines in `old`."""
    starts = _by_equal_lines(document, old) or _by_shared_words(document, old)
    if not starts:
        return "Nothing in the file is like it. Read the file again."
    return "The nearest lines are:\n" + "\n---\n".join(_excerpt(document, old, start) for start in starts)


def _by_equal_lines(document: Document, old: list[str]) -> list[int]:
    """Return likely start lines. Each line of `old` that occurs in the file votes for one alignment."""
    votes: Counter[int] = Counter()
    voters = ((offset, normalize_line(line)) for offset, line in enumerate(old) if split_words(line))
    for offset, words in document.with_checkpoints(islice(voters, _VOTING_LINES)):
        for number in islice(document.normalized.find([words]), _VOTES_PER_LINE):
            votes[number - offset] += len(words)
    best = votes.most_common(MAX_CANDIDATES)
    return [start for start, score in best if score * 2 >= best[0][1]]


def _by_shared_words(document: Document, old: list[str]) -> list[int]:
    """Return likely start lines, by bigram similarity to the longest line of `old`."""
    offset, longest = max(enumerate(old), key=lambda item: len(item[1].strip()))
    wanted = _bigrams(longest)
    stems = [word[:3] for word in heapq.nlargest(3, split_words(longest.lower()), key=len)]
    stems += [word[-3:] for word in heapq.nlargest(3, split_words(longest.lower()), key=len)]
    related = document.with_checkpoints(_lines_with(document, stems))
    scores = (
        (len(wanted & pieces) / len(wanted | pieces), -number)
        for number, pieces in ((number, _bigrams(line)) for number, line in islice(related, 20_000))
    )
    return [-number - offset for score, number in heapq.nlargest(MAX_CANDIDATES, scores) if score > 0.15]


def _lines_with(document: Document, stems: list[str]) -> Iterator[tuple[int, str]]:
    if stems:
        # A match runs to the end of its line, so that each line is found once.
        for match in re.finditer(f"(?i:{'|'.join(set(stems))}).*", document.normalized.text):
            number = document.normalized.line_at(match.start())
            yield number, document.normalized[number]


def _bigrams(line: str) -> set[str]:
    text = f" {normalize_line(line[:300]).lower()} "
    return {text[index : index + 2] for index in range(len(text) - 1)}


def _excerpt(document: Document, old: list[str], start: int) -> str:
    """Quote a candidate with line numbers. A long one starts just before the first line that differs."""
    numbers = range(max(0, start), min(len(document.lines), start + len(old)))
    differs = (it for it in numbers if document.normalized[it][:-1] != normalize_line(old[it - start]))
    first = max(numbers.start, min(next(differs, 0) - 2, numbers.stop - MAX_SHOWN_LINES))
    shown = range(first, min(numbers.stop, first + MAX_SHOWN_LINES))
    return "\n".join(f"{it + 1}|{_clip(strip_ending(document.masked[it]))}" for it in shown)


def _clip(line: str) -> str:
    return "\t".join(shorten(part, 200) for part in line[:201].split("\t"))
