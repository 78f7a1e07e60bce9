"""The embeddings for semantic search, worked out in the background."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from hermes_tasks.catalog.search.index import Index
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread

if TYPE_CHECKING:
    from hermes_tasks.catalog.search.semantic import Embedder

PATIENCE_SECONDS = 60
RETRY_SECONDS = 300
logger = logging.getLogger(__name__)


class _Work(NamedTuple):
    began: float
    outcome: "Future[Any]"
    """Its result is None if it failed."""


class EmbeddingCache:
    def __init__(self) -> None:
        self._models: dict[str, tuple[_Work, WeakKeyDictionary[Index, _Work]]] = {}
        self._lock = threading.Lock()
        self._one_at_a_time = threading.Lock()

    def prepare(self, model: str, index: Index) -> _Work:
        with self._lock:
            if model not in self._models or _may_be_retried(self._models[model][0]):
                self._models[model] = _begin(partial(_load, model)), WeakKeyDictionary()
            loading, by_index = self._models[model]
            if index not in by_index:
                by_index[index] = _begin(partial(self._embed, loading, index))
            return by_index[index]

    def embedder(self, model: str, indexes: Sequence[Index], cancel_scope: CancelScope) -> "Embedder | None":
        """If it is ready for all of them, or gets so within a minute of their start."""
        works = [self.prepare(model, index) for index in indexes]
        latest = max((it.began for it in works), default=0)
        with cancel_scope.child(latest + PATIENCE_SECONDS - time.monotonic()) as limit:
            is_ready = limit.wait(*(it.outcome for it in works if not it.outcome.done()))
        embedders = {it.outcome.result() for it in works} if is_ready else set()
        return embedders.pop() if len(embedders) == 1 else None

    def _embed(self, loading: _Work, index: Index) -> "Embedder | None":
        embedder: Embedder | None = loading.outcome.result()
        if embedder is not None:
            with self._one_at_a_time:
                index.embed(embedder)
        return embedder


def _load(model: str) -> "Embedder":
    from hermes_tasks.catalog.search.semantic import Embedder

    return Embedder(model)


def _may_be_retried(loading: _Work) -> bool:
    has_failed = loading.outcome.done() and loading.outcome.result() is None
    return has_failed and time.monotonic() > loading.began + RETRY_SECONDS


def _begin(work: Callable[[], object]) -> _Work:
    def run() -> object:
        try:
            return work()
        except Exception as error:
            advice = " Install this package with its extra 'semantic'." * isinstance(error, ImportError)
            logger.error(
                "Semantic search is off, and tools are found by keywords alone: %r.%s", error, advice
            )
            return None

    return _Work(time.monotonic(), run_in_thread("embeddings", run))
