"""The errors of the snapshot store. A model may read their messages, so they hold no location or key."""


class SnapshotStoreError(Exception):
    """The store could not do what was asked."""


class StoreUnavailableError(SnapshotStoreError):
    """The store is down, full or too slow, or it refuses the worker. A later attempt may succeed."""


class StoreFullError(StoreUnavailableError):
    """The store has no room for an object. It can still be read, and objects can be deleted."""

    def __init__(self, message: str = "The store is full") -> None:
        super().__init__(message)


class StoreBusyError(StoreUnavailableError):
    """One session's records cannot be read yet. The store itself may be well."""


class BadLocationError(StoreUnavailableError):
    """The location cannot hold a store, as when it names a file or a bucket that does not exist."""


class NewerStoreError(StoreUnavailableError):
    """The store has a format that only a later version knows."""

    def __str__(self) -> str:
        return "The store has format {}, and this version of hermes-tasks knows only format {}".format(
            *self.args
        )


class DamagedObjectError(SnapshotStoreError):
    """An object is missing, or does not match its hash."""

    def __init__(self, key: str, problem: str = "is damaged") -> None:
        super().__init__(key, problem)
        self.key = key
        """The object's name within the store."""
        self._problem = problem

    def __str__(self) -> str:
        return f"The object {self.key} in the store {self._problem}"


class MissingObjectError(DamagedObjectError):
    """An object does not exist."""

    def __init__(self, key: str, problem: str = "is missing") -> None:
        super().__init__(key, problem)
