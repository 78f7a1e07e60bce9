"""Stores what must be known of background processes after their environment is gone.

Callers mask everything that they pass in.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from redis.client import NEVER_DECODE

from hermes_tasks.store.connection import Store
from hermes_tasks.store.packing import pack, unpack

ProcessFields = dict[str, Any]
_FETCH_BATCH_SIZE = 4
_DROPPED_LOG = "Its output was dropped to keep the session within its storage budget."


def record_start(
    store: Store, environment: str, session_ref: str, process: ProcessFields, call_id: str, notify: bool
) -> None:
    """Record a running process, so that its session learns of its end even if the guest dies."""
    # `shell` is the stored name of the session ref.
    start = {"shell": session_ref, "process": process, "call_id": call_id, "notify": notify}
    store.run(
        "record_process_start",
        environment_id=environment,
        process_id=process["id"],
        start_json=_to_json(start),
    )


def record_end(
    store: Store, environment: str, session_ref: str, process: ProcessFields, event: ProcessFields | None
) -> None:
    """Store a process that has ended, and emit `event` to its session if there is one."""
    store.run(
        "record_process_end",
        environment_id=environment,
        session_ref=session_ref,
        process_id=process["id"],
        # The log is stored separately, and replaces this text for as long as it is kept.
        process_json=_to_json(process | {"output": _DROPPED_LOG}),
        event=None if event is None else _to_json(event),
        log=pack(process["output"].encode()),
    )


def read_ended(store: Store, session_ref: str, is_wanted: Callable[[str], bool]) -> Iterator[ProcessFields]:
    """Yield a session's processes that ended in the last 30 minutes and whose id is wanted.

    They are fetched a few at a time, since each comes with its log.
    """
    session = store.key("session", session_ref.partition(".")[0])
    with store.commands() as commands:
        ids = list(filter(is_wanted, commands.zrange(f"{session}:processes", 0, -1)))
    for start in range(0, len(ids), _FETCH_BATCH_SIZE):
        batch = ids[start : start + _FETCH_BATCH_SIZE]
        keys = [f"{session}:process:{it}{suffix}" for it in batch for suffix in ("", ":log")]
        with store.commands() as commands:
            stored = commands.execute_command("MGET", *keys, **{NEVER_DECODE: True})
        for process, log in zip(stored[::2], stored[1::2], strict=True):
            if process:
                yield json.loads(process) | ({"output": unpack(log).decode()} if log else {})


def _to_json(fields: ProcessFields) -> str:
    return json.dumps(fields, ensure_ascii=False)
