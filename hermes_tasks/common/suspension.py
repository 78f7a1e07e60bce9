"""Tracks when a call only waits for a person or a gateway, so that its concurrency slot can be reused."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Suspension:
    """Counts the waits of one call, including those of the calls nested in it.

    `on_change` is called with True when the first wait begins, and with False when the last wait ends.
    """

    def __init__(self, on_change: Callable[[bool], object], parent: "Suspension | None" = None) -> None:
        self._on_change = on_change
        self._parent = parent
        self._waits = 0
        self._lock = threading.Lock()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep this call and its ancestors from counting against a concurrency limit during the block."""
        self._add_waits(1)
        try:
            yield
        finally:
            self._add_waits(-1)

    def _add_waits(self, count: int) -> None:
        if self._parent is not None:
            self._parent._add_waits(count)
        with self._lock:
            was_suspended = self._waits > 0
            self._waits += count
            is_suspended = self._waits > 0
        if is_suspended != was_suspended:
            self._on_change(is_suspended)
