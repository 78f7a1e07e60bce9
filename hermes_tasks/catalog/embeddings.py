"""Computes the embeddings for semantic search in background threads."""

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

READY_TIMEOUT = 60
"""Seconds from the start of an embedding job during which a search waits for it."""
RETRY_INTERVAL = 300
"""Seconds before a model that failed to load is tried again."""
logger = logging.getLogger(__name__)


class _EmbeddingJob(NamedTuple):
    started_at: float
    future: "Future[Any]"
    """The result is None if the job failed."""


class EmbeddingCache:
    """Loads each embedding model once per worker, and embeds each search index once per model."""

    def __init__(self) -> None:
        self._models: dict[str, tuple[_EmbeddingJob, WeakKeyDictionary[Index, _EmbeddingJob]]] = {}
        self._lock = threading.Lock()
        self._embed_lock = threading.Lock()

    def prepare(self, model: str, index: Index) -> _EmbeddingJob:
        """Start loading the model and embedding the index, unless that has already begun."""
        with self._lock:
            if model not in self._models or _is_retry_due(self._models[model][0]):
                self._models[model] = _start_job(partial(_load_embedder, model)), WeakKeyDictionary()
            loading, by_index = self._models[model]
            if index not in by_index:
                by_index[index] = _start_job(partial(self._embed, loading, index))
            return by_index[index]

    def get_embedder(
        self, model: str, indexes: Sequence[Index], cancel_scope: CancelScope
    ) -> "Embedder | None":
        """Return the embedder once all the indexes are embedded, or None after a failure or a timeout."""
        jobs = [self.prepare(model, index) for index in indexes]
        latest = max((it.started_at for it in jobs), default=0)
        with cancel_scope.child(latest + READY_TIMEOUT - time.monotonic()) as timeout_scope:
            is_ready = timeout_scope.wait(*(it.future for it in jobs if not it.future.done()))
        embedders = {it.future.result() for it in jobs} if is_ready else set()
        return embedders.pop() if len(embedders) == 1 else None

    def _embed(self, loading: _EmbeddingJob, index: Index) -> "Embedder | None":
        embedder: Embedder | None = loading.future.result()
        if embedder is not None:
            with self._embed_lock:
                index.embed(embedder)
        return embedder


def _load_embedder(model: str) -> "Embedder":
    from hermes_tasks.catalog.search.semantic import Embedder

    return Embedder(model)


def _is_retry_due(loading: _EmbeddingJob) -> bool:
    has_failed = loading.future.done() and loading.future.result() is None
    return has_failed and time.monotonic() > loading.started_at + RETRY_INTERVAL


def _start_job(work: Callable[[], object]) -> _EmbeddingJob:
    def run() -> object:
        try:
            return work()
        except Exception as error:
            is_missing = isinstance(error, ImportError)
            advice = " Install this package with its extra 'semantic'." if is_missing else ""
            logger.error(
                "Semantic search is off, and tools are found by keywords alone: %r.%s", error, advice
            )
            return None

    return _EmbeddingJob(time.monotonic(), run_in_thread("embeddings", run))
