"""BM25 scoring over weighted fields.

Each source has its own inverted index, so that a change to one source rebuilds only that index. A query is
scored across all of them, as if they were one.
"""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hermes_tasks.catalog.search.document import SearchDocument
from hermes_tasks.catalog.search.words import document_terms, normalize_name, query_terms

MAX_FIELD_LENGTH = 2_000
MAX_QUERY_TERMS = 64
MAX_FRAGMENTS = 8
"""How many query terms, rarest first, are also matched as fragments of tool names."""
COMMON_TERM_TOOLS = 500
"""A term that matches this many tools exactly is not also matched as a fragment."""
MAX_POSTINGS = 10_000
"""How many postings one query reads. Its most common terms, which matter least, are dropped to fit."""
SATURATION = 2.0
"""BM25's k1."""
LENGTH_PENALTY = 0.75
"""BM25's b."""
FRAGMENT_WEIGHT = 0.5
MIN_PREFIX_LENGTH = 3
MIN_INFIX_LENGTH = 5


class _WeightedField(NamedTuple):
    text: Callable[[SearchDocument], str]
    weight: float
    typical_length: int
    """In terms. It replaces BM25's average length, so that one source's weights do not depend on another's.
    """


_FIELDS = (
    _WeightedField(lambda it: it.short_name, 3, 3),
    _WeightedField(lambda it: it.namespace, 1, 2),
    _WeightedField(lambda it: it.description, 1, 20),
    _WeightedField(lambda it: "\n".join(it.tags), 1.5, 5),
    _WeightedField(lambda it: "\n".join(it.examples), 0.7, 20),
    _WeightedField(lambda it: "\n".join(it.parameters), 0.3, 20),
)
_Matches = tuple[Sequence[int], Sequence[float]]
"""The rows that match a term, and the term's weight in each. A row is a document's position in its index."""
_NO_MATCHES: _Matches = (), ()


class Postings:
    """The inverted index of one source's tools."""

    def __init__(self, documents: Sequence[SearchDocument]) -> None:
        self.size = len(documents)
        rows: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        weights: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))
        named: defaultdict[str, list[int]] = defaultdict(list)
        for row, document in enumerate(documents):
            for term, frequency in _frequencies(document).items():
                rows[term].append(row)
                weights[term].append(frequency * (SATURATION + 1) / (frequency + SATURATION))
            for word in _name_words(document):
                named[word].append(row)
        self.terms: dict[str, _Matches] = {term: (rows[term], weights[term]) for term in rows}
        self._named = dict(named)
        self._name_lines = "".join(f"\n{word}" for word in named) + "\n"

    def fragment_matches(self, term: str) -> _Matches:
        """Return the rows that match the term only as a prefix or infix of a word in their name."""
        if len(term) < MIN_PREFIX_LENGTH or term.isdigit():
            return _NO_MATCHES
        # There is one word on each line, so a leading newline restricts a short term to prefixes.
        lines = self._name_lines
        fragment = term if len(term) >= MIN_INFIX_LENGTH else f"\n{term}"
        rows: set[int] = set()
        end = 0
        while (found := lines.find(fragment, end)) >= 0:
            end = lines.index("\n", found + 1)
            word = lines[lines.rindex("\n", 0, found + 1) + 1 : end]
            rows.update(self._named[word])
        if not rows:
            return _NO_MATCHES
        rows.difference_update(self.terms.get(term, _NO_MATCHES)[0])
        return list(rows), [FRAGMENT_WEIGHT] * len(rows)


def score(query: str, parts: Sequence[Postings]) -> list[dict[int, float]]:
    """Return, for each index in `parts`, the score of every row that matches the query."""
    size = sum(part.size for part in parts)
    terms = list(dict.fromkeys(query_terms(query)))[:MAX_QUERY_TERMS]
    exact_matches = {term: [part.terms.get(term, _NO_MATCHES) for part in parts] for term in terms}
    counts = {term: sum([len(rows) for rows, _ in found]) for term, found in exact_matches.items()}
    scores: list[dict[int, float]] = [{} for _ in parts]
    postings_read = 0
    for rank, term in enumerate(sorted(terms, key=counts.__getitem__)):
        is_rare = rank < MAX_FRAGMENTS and counts[term] < COMMON_TERM_TOOLS
        fragments = [part.fragment_matches(term) for part in parts] if is_rare else []
        count = counts[term] + sum(len(rows) for rows, _ in fragments)
        if postings_read and postings_read + count > MAX_POSTINGS:
            break
        postings_read += count
        idf = math.log(1 + (size - count + 0.5) / (count + 0.5))
        _add_scores(scores, exact_matches[term], idf)
        _add_scores(scores, fragments, idf)
    return scores


def _add_scores(scores: list[dict[int, float]], found: list[_Matches], idf: float) -> None:
    for totals, (rows, weights) in zip(scores, found, strict=False):
        if rows:
            for row, weight in zip(rows, weights, strict=True):
                totals[row] = totals.get(row, 0.0) + idf * weight


def _frequencies(document: SearchDocument) -> dict[str, float]:
    """Return each term's frequency in the document, weighted by field and normalised for length."""
    frequencies: dict[str, float] = {}
    for field in _FIELDS:
        counts = Counter(document_terms(field.text(document)[:MAX_FIELD_LENGTH]))
        weight = field.weight / (1 - LENGTH_PENALTY + LENGTH_PENALTY * counts.total() / field.typical_length)
        for term, count in counts.items():
            frequencies[term] = frequencies.get(term, 0.0) + weight * count
    return frequencies


def _name_words(document: SearchDocument) -> set[str]:
    names = [it[:MAX_FIELD_LENGTH] for it in (document.short_name, document.namespace)]
    words = [word for name in names for word in re.split(r"[\W_]+", name)]
    return {*map(normalize_name, names + words), *query_terms(" ".join(names))} - {""}
