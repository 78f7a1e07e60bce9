"""Where a hunk's old lines stand in a file. One pass over the file serves all the hunks of a patch."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from hermes_tasks.tools.patching.document import Document, normalize_line


def index_lines(document: Document, lines: Iterable[str]) -> Mapping[str, Sequence[int]]:
    """The numbers of the file's lines that have the words of each of `lines`."""
    index = {normalize_line(line) + "\n": array("I") for line in document.with_checkpoints(lines)}
    for number, words in document.numbered(document.normalized):
        if words in index:
            index[words].append(number)
    return index


class HunkMatcher:
    """Tries only the places where the rarest of the lines stands."""

    def __init__(self, document: Document, index: Mapping[str, Sequence[int]], old: list[str]) -> None:
        loose = [normalize_line(line) + "\n" for line in old]
        self.length = len(old)
        self._document = document
        self._exact, self._loose = "\n".join(old), "".join(loose)
        self._offset = min(range(len(old)), key=lambda offset: len(index[loose[offset]]))
        self._anchors = anchors = index[loose[self._offset]]
        self.bounds = (
            range(anchors[0] - self._offset, anchors[-1] - self._offset + 1) if anchors else range(0)
        )

    def between(self, start: int, stop: int) -> Iterator[int]:
        """The places that fit, with spacing and quotes forgiven."""
        loose = self._document.normalized
        first, last = (bisect_left(self._anchors, max(0, line) + self._offset) for line in (start, stop))
        positions = (
            self._anchors[count] - self._offset
            for count in self._document.with_checkpoints(range(first, last))
        )
        return (place for place in positions if loose.text.startswith(self._loose, loose.starts[place]))

    def best(self, start: int, stop: int, maximum: int) -> list[int]:
        """The places that fit exactly, or failing those the others."""
        exact = list(islice(filter(self.is_exact, self.between(start, stop)), maximum))
        return exact or list(islice(self.between(start, stop), maximum))

    def is_exact(self, place: int) -> bool:
        lines = self._document.exact
        is_inside = 0 <= place <= len(lines) - self.length
        return is_inside and lines.joined(place, place + self.length).removesuffix("\n") == self._exact
