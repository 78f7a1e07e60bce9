"""Ends a call on which a script has failed, so that nobody waits for it for ever."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hermes_tasks.model.errors import HermesTasksError, StoreError
from hermes_tasks.store.connection import Store


def abort(store: Store, call_id: str, lease: str = "") -> str | None:
    """End a call as lost, and return its final status. Return None if it runs under another lease."""
    status: str | None = store.run("abort", call_id=call_id, lease=lease)
    return status


@contextmanager
def abort_on_error(store: Store, call_id: str) -> Iterator[None]:
    """On a `StoreError`, end whatever part of a queued call has been stored, and raise the error again."""
    try:
        yield
    except StoreError:
        with suppress(HermesTasksError):
            abort(store, call_id)
        raise
