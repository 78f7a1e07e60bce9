"""Fetches the large arguments that a claim leaves in a call's record."""

from hermes_tasks.common.payload import Payload
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_large_field


def fetch_arguments(store: Store, call_id: str) -> Payload | None:
    """Return a call's arguments, or None if the call has ended. Fetching takes three times their size."""
    data = read_large_field(store, store.key("call", call_id), "arguments")
    return None if data is None else Payload(data)
