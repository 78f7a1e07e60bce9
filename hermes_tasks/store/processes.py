"""Background processes, as far as they must outlast their environment. All that is stored is masked."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from redis.client import NEVER_DECODE

from hermes_tasks.store.connection import Store
from hermes_tasks.store.packing import pack, unpack

ProcessFields = dict[str, Any]
_FETCHED_AT_ONCE = 4
_DROPPED_LOG = "Its output was dropped to keep the session within its storage budget."


def record_start(
    store: Store, environment: str, shell: str, process: ProcessFields, call_id: str, notify: bool
) -> None:
    """Its session can then be told of its end even if the guest dies without a word."""
    started = {"shell": shell, "process": process, "call_id": call_id, "notify": notify}
    store.run("update_process", "started", environment, shell, process["id"], _json(started))


def record_end(
    store: Store, environment: str, shell: str, process: ProcessFields, event: ProcessFields | None
) -> None:
    text = "" if event is None else _json(event)
    facts, log = _json(process | {"output": _DROPPED_LOG}), pack(process["output"].encode())
    store.run("update_process", "ended", environment, shell, process["id"], facts, text, log)


def read_ended(store: Store, shell: str, is_wanted: Callable[[str], bool]) -> Iterator[ProcessFields]:
    """Those of a session's processes that ended in the last 30 minutes and whose id is wanted.

    They are fetched a few at a time, since each has its log.
    """
    session = store.key("session", shell.partition(".")[0])
    with store.commands() as commands:
        ids = list(filter(is_wanted, commands.zrange(f"{session}:processes", 0, -1)))
    for start in range(0, len(ids), _FETCHED_AT_ONCE):
        batch = ids[start : start + _FETCHED_AT_ONCE]
        keys = [f"{session}:process:{it}{part}" for it in batch for part in ("", ":log")]
        with store.commands() as commands:
            stored = commands.execute_command("MGET", *keys, **{NEVER_DECODE: True})
        for facts, log in zip(stored[::2], stored[1::2], strict=True):
            if facts:
                yield json.loads(facts) | ({"output": unpack(log).decode()} if log else {})


def _json(facts: ProcessFields) -> str:
    return json.dumps(facts, ensure_ascii=False)
