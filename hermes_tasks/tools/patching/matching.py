"""Finds the positions at which a hunk's old lines match a file."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from hermes_tasks.tools.patching.document import Document, normalize_line


def index_lines(document: Document, lines: Iterable[str]) -> Mapping[str, Sequence[int]]:
    """Map the normalised form of each of `lines` to the line numbers at which the file has it.

    One pass over the file serves all the hunks of a patch.
    """
    index = {normalize_line(line) + "\n": array("I") for line in document.with_checkpoints(lines)}
    for number, words in document.numbered(document.normalized):
        if words in index:
            index[words].append(number)
    return index


class HunkMatcher:
    """Matches one hunk's old lines. It tries only the positions at which the rarest of those lines occurs."""

    def __init__(self, document: Document, index: Mapping[str, Sequence[int]], old: list[str]) -> None:
        normalized = [normalize_line(line) + "\n" for line in old]
        self.length = len(old)
        self._document = document
        self._exact, self._normalized = "\n".join(old), "".join(normalized)
        self._offset = min(range(len(old)), key=lambda offset: len(index[normalized[offset]]))
        self._rarest_lines = rarest_lines = index[normalized[self._offset]]
        self.bounds = range(0)
        """Every match starts within this range."""
        if rarest_lines:
            self.bounds = range(rarest_lines[0] - self._offset, rarest_lines[-1] - self._offset + 1)

    def between(self, start: int, stop: int) -> Iterator[int]:
        """Yield the fuzzy matches that start between these lines."""
        normalized = self._document.normalized
        first, last = (bisect_left(self._rarest_lines, max(0, line) + self._offset) for line in (start, stop))
        positions = (
            self._rarest_lines[count] - self._offset
            for count in self._document.with_checkpoints(range(first, last))
        )
        return (
            position
            for position in positions
            if normalized.text.startswith(self._normalized, normalized.starts[position])
        )

    def best(self, start: int, stop: int, maximum: int) -> list[int]:
        """Return up to `maximum` exact matches, or fuzzy ones if none is exact."""
        exact = list(islice(filter(self.is_exact, self.between(start, stop)), maximum))
        return exact or list(islice(self.between(start, stop), maximum))

    def is_exact(self, position: int) -> bool:
        lines = self._document.exact
        is_inside = 0 <= position <= len(lines) - self.length
        return is_inside and lines.joined(position, position + self.length).removesuffix("\n") == self._exact
