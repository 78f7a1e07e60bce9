"""Reading many records at once, outside a script."""

from typing import Any

from hermes_tasks.model.formats import FORMAT, NewerFormatError
from hermes_tasks.store.connection import Store, log_store_error


def read_records(store: Store, kind: str, ids: list[str], fields: str) -> dict[str, dict[str, Any]]:
    """The records that still have the first of `fields`. One of the wrong type is logged and left out."""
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
    for record_id, (*_, found) in rows:
        if int(found or 0) > FORMAT:
            raise NewerFormatError(f"The record {store.key(kind, record_id)}", found)
    return {record_id: dict(zip(names, values, strict=True)) for record_id, values in rows if values[0]}
