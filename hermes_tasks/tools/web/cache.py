"""An in-memory cache of a worker's recent searches and pages."""

import hashlib
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from hermes_tasks.common.payload import Payload
from hermes_tasks.tools.context import ToolContext

T = TypeVar("T")
_MAX_ENTRIES = 256
_MAX_BYTES = 16 * 1024 * 1024


class _CacheEntry(NamedTuple, Generic[T]):
    value: T
    size: int
    expires: float


class Cache(Generic[T]):
    """A size-limited cache whose entries expire. Entries are kept apart by profile and by settings."""

    def __init__(self) -> None:
        self._entries: dict[bytes, _CacheEntry[T]] = {}
        self._lock = threading.Lock()

    async def get(self, context: ToolContext, subject: str, fetch: Callable[[], Awaitable[T]]) -> T:
        """Return the cached value for a URL or a query, or else fetch it. Failures are not cached."""
        key = _key(context, subject)
        with self._lock:
            entry = self._entries.get(key)
        if entry and entry.expires > time.monotonic():
            return entry.value
        value = await fetch()
        self._store(
            key, _CacheEntry(value, _size_of(value), time.monotonic() + context.profile.web.cache_seconds)
        )
        return value

    def _store(self, key: bytes, entry: _CacheEntry[T]) -> None:
        """Add an entry, and drop those that have expired or no longer fit."""
        now, bytes_left = time.monotonic(), _MAX_BYTES
        with self._lock:
            self._entries.pop(key, None)
            newest_first, self._entries = {key: entry, **self._entries}, {}
            for name, it in newest_first.items():
                if it.expires > now and it.size <= bytes_left and len(self._entries) < _MAX_ENTRIES:
                    self._entries[name] = it
                    bytes_left -= it.size


def _key(context: ToolContext, subject: str) -> bytes:
    web, security = context.profile.web, context.profile.security
    secret = web.api_key and web.api_key.get_secret_value()
    fields = (context.profile_name, web.model_dump_json(), secret, security.model_dump_json(), subject)
    return hashlib.sha256(ascii(fields).encode()).digest()


def _size_of(value: object) -> int:
    if isinstance(value, Payload):
        return value.size
    return sys.getsizeof(value) + (sum(map(_size_of, value)) if isinstance(value, tuple | list) else 0)
