"""Reads records with plain commands, where no script is needed."""

from typing import Any

from redis.client import NEVER_DECODE

from hermes_tasks.model.formats import FORMAT, NewerFormatError
from hermes_tasks.store.connection import Store, log_store_error


def read_records(store: Store, kind: str, ids: list[str], fields: str) -> dict[str, dict[str, Any]]:
    """Read the hashes `<kind>:<id>` in one round trip. `fields` has the names, separated by spaces.

    A record that lacks the first field is left out. So is a key of the wrong type, which is logged.
    """
    names = [*fields.split(), "format"]
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        for record_id in ids:
            pipeline.hmget(store.key(kind, record_id), names)
        rows = []
        for record_id, row in zip(ids, pipeline.execute(raise_on_error=False), strict=True):
            if not isinstance(row, Exception):
                rows.append((record_id, row))
            elif str(row).startswith("WRONGTYPE"):
                log_store_error(f"The record {store.key(kind, record_id)} is damaged: {row}")
            else:
                raise row
    for record_id, (*_, stored_format) in rows:
        if int(stored_format or 0) > FORMAT:
            raise NewerFormatError(f"The record {store.key(kind, record_id)}", stored_format)
    return {record_id: dict(zip(names, values, strict=True)) for record_id, values in rows if values[0]}


def read_large_field(store: Store, key: str, field: str) -> bytes | None:
    """Read one field of a hash as bytes, and leave no copy of it in the connection."""
    with store.commands() as commands, commands.client() as connection:
        data: bytes | None = connection.execute_command("HGET", key, field, **{NEVER_DECODE: True})
        connection.ping()  # the parser keeps its buffer until the next reply
    return data
