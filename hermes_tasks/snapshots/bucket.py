"""The interface of what holds a snapshot store's objects: a folder or an S3 bucket."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from hermes_tasks.common.timings import TIMINGS

MIN_BYTES_PER_SECOND = 256 * 1024


class ObjectInfo(NamedTuple):
    """An entry of a listing."""

    key: str
    size: int
    modified: float
    """Unix seconds, on the bucket's own clock."""


class Bucket(ABC):
    """A set of objects that are created and deleted, and never changed.

    A key is a path with `/` between its parts, none of which starts with a dot. A prefix is the key of a
    folder, with or without a `/` at its end, or "" for the whole bucket. Every method is safe to call from
    several threads, takes a bounded time, and raises `StoreUnavailableError` if the bucket is down or full.
    A write that has failed in that way may still take effect.
    """

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Store an object atomically and durably. Return False, and change nothing, if the key exists."""

    @abstractmethod
    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Return an object's bytes, or as many of a range as it has. Raise `MissingObjectError` for none."""

    @abstractmethod
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield the objects at any depth below a prefix, with their whole keys and in no particular order."""

    @abstractmethod
    def list_folders(self, prefix: str) -> Iterator[str]:
        """Yield the names of the folders directly below a prefix. Some may be empty."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, if it exists."""

    def remove_leftovers(self) -> None:  # noqa: B027
        """Remove what writers that crashed have left behind. No listing shows that."""


def check_key(key: str) -> str:
    """Return a key, or raise `ValueError` if it is not valid."""
    if "\0" in key or any(not part or part.startswith(".") for part in key.split("/")):
        raise ValueError(f"{key!r} is not a valid key")
    return key


def check_prefix(prefix: str) -> str:
    """Return a prefix without the `/` at its end, or raise `ValueError` if it is not valid."""
    return prefix and check_key(prefix.removesuffix("/"))


def get_timeout(size: int = 0) -> float:
    """Return how long a request that moves this many bytes may take."""
    return TIMINGS.store_timeout + size / MIN_BYTES_PER_SECOND
