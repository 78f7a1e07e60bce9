"""Ends a call on which a script has failed, so that nobody waits for it for ever."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hermes_tasks.model.errors import HermesTasksError, StoreError
from hermes_tasks.store.connection import Store


def abort(store: Store, call_id: str, lease: str = "") -> str | None:
    """Returns the call's final status, or None if it runs under another lease than the one given."""
    status: str | None = store.run("abort", call_id, lease)
    return status


@contextmanager
def abort_on_error(store: Store, call_id: str) -> Iterator[None]:
    """Lets a `StoreError` through, and first ends whatever part of a queued call has been stored."""
    try:
        yield
    except StoreError:
        with suppress(HermesTasksError):
            abort(store, call_id)
        raise
