"""The search index of one source, and the ranking of tools across several indexes."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from hermes_tasks.catalog.search import bm25
from hermes_tasks.catalog.search.document import SearchDocument
from hermes_tasks.catalog.search.words import normalize_name, query_terms, split_identifier

if TYPE_CHECKING:
    from hermes_tasks.catalog.search.semantic import Embedder, Vectors

__all__ = ["Index", "SearchDocument", "search"]

MAX_QUERY_LENGTH = 1_000
BM25_WEIGHT = 0.02
"""The weight of a BM25 score when it is added to a cosine similarity."""
MAX_KEYWORDS = 3
KEYWORD_BONUS = 0.3
"""The least that the best BM25 match adds for a query of up to `MAX_KEYWORDS` words.

So short a query has a low BM25 score however well it matches.
"""
MIN_FAMILIARITY = 0.5
"""How much of a query the embedding model must know (see `Embedder.familiarity`) to be used for it."""
MIN_FAMILIARITY_ALONE = 0.8
"""The same, when no term of the query matches any tool."""
MIN_SIMILARITY = 0.25
"""The cosine similarity that a tool needs if it shares no term with the query."""


class _Match(IntEnum):
    """How a tool matches the query. A lower value ranks first, whatever the score."""

    FULL_NAME = 0
    SHORT_NAME = 1
    SPELLING = 2
    """The query is the tool's name, apart from case and punctuation."""
    TEXT = 3


class _Hit(NamedTuple):
    """A matching tool. The fields are ordered so that sorting puts the best hit first."""

    match: _Match
    negated_score: float
    name: str
    position: int


class Index:
    """The keyword index of one source's tools, and their embeddings once `embed` has run."""

    def __init__(self, documents: Sequence[SearchDocument]) -> None:
        # Sorted, so that ordering by row breaks ties by name.
        self._documents = sorted(documents, key=lambda it: it.name)
        self._postings = bm25.Postings(self._documents)
        self._by_name: dict[str, list[int]] = {}
        for row, it in enumerate(self._documents):
            for name in {
                normalize_name(it.name),
                normalize_name(it.short_name),
                normalize_name(it.namespace + it.short_name),
            }:
                self._by_name.setdefault(name, []).append(row)
        self._embedded: tuple[Embedder, Vectors] | None = None

    def embed(self, embedder: "Embedder") -> None:
        """Compute the tools' embeddings. This is slow, but searches can run meanwhile."""
        if not self.is_embedded(embedder):
            self._embedded = embedder, embedder.vectors([_embedding_text(it) for it in self._documents])

    def is_embedded(self, embedder: "Embedder") -> bool:
        return self._vectors(embedder) is not None

    def _vectors(self, embedder: "Embedder") -> "Vectors | None":
        embedded = self._embedded
        return embedded[1] if embedded and embedded[0] is embedder else None

    def _rank(self, query: str, key: str, totals: dict[int, float], position: int) -> Iterator[_Hit]:
        """Yield this index's hits, best first. `key` is the normalised query, and `totals` has the scores."""
        named = {}
        for row in self._by_name.get(key, ()):
            it = self._documents[row]
            match = {it.short_name: _Match.SHORT_NAME, it.name: _Match.FULL_NAME}.get(query, _Match.SPELLING)
            if key or match is not _Match.SPELLING:
                named[row] = _Hit(match, -totals.get(row, 0.0), it.name, position)
        yield from sorted(named.values())
        for row in sorted(sorted(totals), key=totals.__getitem__, reverse=True):
            if row not in named:
                yield _Hit(_Match.TEXT, -totals[row], self._documents[row].name, position)


def search(
    query: str,
    indexes: Sequence[Index],
    is_allowed: Callable[[int, str], bool],
    limit: int,
    embedder: "Embedder | None" = None,
) -> list[tuple[int, str]]:
    """Return the best tools first, each as its index's position and its name. Ties are ordered by name."""
    query = query.strip()[:MAX_QUERY_LENGTH]
    scores = bm25.score(query, [index._postings for index in indexes])
    if embedder is not None and any(query_terms(query)):
        scores = _add_semantic_scores(query, indexes, scores, embedder)
    key = normalize_name(query)
    ranked = heapq.merge(*(index._rank(query, key, scores[at], at) for at, index in enumerate(indexes)))
    allowed = ((it.position, it.name) for it in ranked if is_allowed(it.position, it.name))
    return list(islice(allowed, max(limit, 0)))


def _add_semantic_scores(
    query: str, indexes: Sequence[Index], scores: list[dict[int, float]], embedder: "Embedder"
) -> list[dict[int, float]]:
    """Combine cosine similarities with the BM25 scores, unless the embeddings cannot be used."""
    vectors = [it for index in indexes if (it := index._vectors(embedder)) is not None]
    top = max((max(totals.values()) for totals in scores if totals), default=0.0)
    # Gibberish has an embedding too, and some tool is always close to it.
    needed = MIN_FAMILIARITY if top else MIN_FAMILIARITY_ALONE
    if len(vectors) < len(indexes) or embedder.familiarity(split_identifier(query)) < needed:
        return scores
    is_keywords = top and len(query.split()) <= MAX_KEYWORDS
    weight = max(BM25_WEIGHT, KEYWORD_BONUS / top) if is_keywords else BM25_WEIGHT
    return [
        {
            row: cosine + weight * totals.get(row, 0.0)
            for row, cosine in enumerate(cosines)
            if cosine >= MIN_SIMILARITY or row in totals
        }
        for totals, cosines in zip(
            scores, embedder.similarities(split_identifier(query), vectors), strict=True
        )
    ]


def _embedding_text(document: SearchDocument) -> str:
    details = " ".join([document.description, *document.tags, *document.examples])
    return f"{split_identifier(document.short_name)}: {details}"[: bm25.MAX_FIELD_LENGTH]
