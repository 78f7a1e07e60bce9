"""Finds known values and well-known formats of secret in a text."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote

from ahocorasick_rs import BytesAhoCorasick

from hermes_tasks.masking.secret_shapes import SHAPES, SecretShape

MIN_SECRET_CHARS = 6
"""Masking a shorter value would damage ordinary text, and the damage would reveal the value."""
_SCANNED_CHARS = 65_536
_CUE_CHARS = 16
"""The automaton holds only the start of each value, because it can use kilobytes for each character."""
Span = tuple[int, int, str]
"""A secret's start, end and name."""


class SecretIndex:
    """A search index over known secrets, given as a map from value to name, and over `SHAPES`.

    One Aho-Corasick pass looks for cues: the first characters of each value, and the fixed strings of each
    format. Only what has a cue in the text is then searched for in full. An index is immutable, so maskers
    and threads can share it.
    """

    def __init__(self, secrets: Mapping[str, str], *, has_shapes: bool) -> None:
        self.secrets = dict(secrets)
        self.has_shapes = has_shapes
        self._shapes = SHAPES if has_shapes else []
        self._forms = {
            form: re.sub(r"\W", "_", name) for value, name in secrets.items() for form in _spellings(value)
        }
        self.names = {*self._forms.values(), *(shape.name for shape in self._shapes)}
        self._by_start: dict[str, list[str]] = {}
        for form in self._forms:
            self._by_start.setdefault(form[:_CUE_CHARS], []).append(form)
        self._cues = [*self._by_start, *(cue for shape in self._shapes for cue in shape.cues)]
        self._search = BytesAhoCorasick(list(map(as_bytes, self._cues))).find_matches_as_indexes
        self._scanned_at_once = _SCANNED_CHARS + max(map(len, self._cues), default=0)

    def has_cue(self, text: str) -> bool:
        """Return False if `find` certainly finds nothing in `text`. This is much faster than `find`."""
        if len(text) > _SCANNED_CHARS:
            return True
        return len(text) >= MIN_SECRET_CHARS and bool(self._search(as_bytes(text)))

    def find(self, text: str) -> Iterator[Span]:
        """Yield the spans of known values, then those of well-known formats. Spans may overlap."""
        cues = self._cues_in(text)
        for value in (it for cue in cues for it in self._by_start.get(cue, ())):
            start = text.find(value)
            while start >= 0:
                yield start, start + len(value), self._forms[value]
                start = text.find(value, start + len(value))
        for shape in self._shapes_with(cues):
            for start, end in shape.find(text):
                yield start, end, shape.name

    def has_known_value(self, text: str) -> bool:
        return any(map(text.__contains__, self._forms))

    def start_of_unfinished(self, text: str, earliest: int) -> int:
        """Return the offset of a secret that may continue past the end of `text`, or else `len(text)`."""
        end = min((_start_of_unfinished(value, text) for value in self._forms), default=len(text))
        for shape in self._shapes_with(self._cues_in(text)):
            if found := shape.unfinished.search(text, earliest):
                end = min(end, found.start("secret"))
        return end

    def _shapes_with(self, cues: set[str]) -> Iterator[SecretShape]:
        return (shape for shape in self._shapes if not cues.isdisjoint(shape.cues))

    def _cues_in(self, text: str) -> set[str]:
        """Return the cues in `text`. It is scanned in overlapping parts, to bound the list of matches."""
        return {
            self._cues[number]
            for start in range(0, len(text), _SCANNED_CHARS)
            for number, _, _ in self._search(as_bytes(text[start : start + self._scanned_at_once]), True)
        }


@lru_cache(64)
def extend_index(index: SecretIndex, secrets: tuple[tuple[str, str], ...]) -> SecretIndex:
    return SecretIndex(dict(secrets) | index.secrets, has_shapes=index.has_shapes)


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _spellings(value: str) -> set[str]:
    """Return each line of a secret in three spellings: plain, JSON-escaped and URL-encoded."""
    lines = [
        it for it in map(str.strip, value.splitlines()) if len(it) >= MIN_SECRET_CHARS and it[:5] != "-----"
    ]
    return {form for it in lines for form in (it, json.dumps(it)[1:-1], quote(it, "", errors="replace"))}


def _start_of_unfinished(value: str, text: str) -> int:
    start = text.find(value[0], max(0, len(text) - len(value) + 1))
    while start >= 0 and not value.startswith(text[start:]):
        start = text.find(value[0], start + 1)
    return len(text) if start < 0 else start
