"""Hands running calls over, and reads what a takeover needs. `lua/lib/recovery.lua` has the design."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store
from hermes_tasks.store.packing import STREAMS


def record_environment(
    store: Store,
    call: ClaimedCall,
    environment: str | None,
    notices: Sequence[str] = (),
    *,
    is_told: bool = True,
) -> bool:
    """Record the environment that a call is about to use. Return whether the call is still this worker's.

    `is_told` says that the session now has the notices about that environment.
    """
    key, _, token = call.session.session_ref.partition(".")
    return bool(
        store.run(
            "record_call_environment",
            call_id=call.id,
            lease=call.lease,
            environment_id=environment,
            notices=json.dumps(notices),
            session_key=key,
            token=token if is_told else None,
        )
    )


def list_movable(store: Store, lease: str) -> list[list[str]]:
    """Return the ids of a withdrawn worker's calls that another worker can take now, grouped by session."""
    return list(store.run("list_movable_calls", lease=lease))


def hand_over(store: Store, lease: str, last_nested: Mapping[str, int | None]) -> list[str]:
    """Give up the recoverable ones of these calls, and return their ids.

    `last_nested` maps each call's id to the number of its last nested call to start, if that is known.
    """
    offers = [(call_id, "" if number is None else number) for call_id, number in last_nested.items()]
    return list(store.run("hand_over", lease=lease, offers=offers))


def find_ended(store: Store, call_ids: Sequence[str]) -> list[str]:
    """Return those of the calls that are not running on any worker, and wait for no takeover."""
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        for call_id in call_ids:
            pipeline.hget(store.key("call", call_id), "state")
        return [it for it, state in zip(call_ids, pipeline.execute(), strict=True) if state != "running"]


def read_audit_entries(store: Store, call_id: str) -> dict[str, dict[str, Any]]:
    """Return the audit entries of a running call and its nested calls by id. An ended call's is empty."""
    with store.commands() as commands:
        stored = commands.hgetall(store.key("call", call_id, "audited"))
    return {audited_id: json.loads(entry or "{}") for audited_id, entry in stored.items()}


def read_output_lengths(store: Store, call_id: str) -> dict[str, int]:
    """Return how many characters of each output stream a running call's stored events have."""
    return dict(zip(STREAMS, store.run("read_output_lengths", call_id=call_id), strict=True))
