"""A session's gateway tools, and errands: calls of them on their way to the gateway and back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Literal, NamedTuple

from pydantic import TypeAdapter
from redis.client import NEVER_DECODE

from hermes_tasks.common.payload import Payload
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.listing import Listing
from hermes_tasks.store.connection import Store, make_digest
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.records import read_records

TOPIC = "errands"
_NO_ROOM = json.dumps(
    {
        "code": "limit_exceeded",
        "message": "The tool ran, but the session has no room left for its result. Ask for less at once.",
    }
)


class GatewayCallProgress(NamedTuple):
    state: Literal["offered", "taken", "done", "withdrawn", "abandoned", "lost"]
    heartbeats: object = 0
    outcome: str = ""
    """Empty if it is too large to come unasked. `fetch_outcome` fetches it."""
    outcome_bytes: int = 0


class GatewayCall(NamedTuple):
    session: str
    """The root's key."""
    profile: str
    caller: str
    tool: str
    arguments: str


@cache
def _listings() -> TypeAdapter[list[Listing]]:
    return TypeAdapter(list[Listing])


def set_tools(store: Store, session: str, channel: str, listings: list[Listing]) -> None:
    text = _listings().dump_json(listings, exclude_defaults=True).decode()
    store.run("set_gateway_tools", session, channel, make_digest(text) if listings else "", text)


def get_tools(store: Store, session: str) -> tuple[str, list[Listing]]:
    """With their digest."""
    record = read_records(store, "session", [session], "gateway_digest gateway_tools").get(session)
    return (
        (record["gateway_digest"], _listings().validate_json(record["gateway_tools"])) if record else ("", [])
    )


def advance_call(
    store: Store,
    gateway_call_id: str,
    lease: str,
    tool: str = "",
    arguments: bytes = b"",
    *,
    withdraws: bool = False,
) -> GatewayCallProgress:
    """`lua/scripts/advance_gateway_call.lua` explains it."""
    parent = gateway_call_id.partition(".")[0]
    reply = store.run("advance_gateway_call", parent, lease, gateway_call_id, tool, arguments, int(withdraws))
    if reply[0] == "overloaded":
        raise limit_error(json.loads(reply[2]))
    return GatewayCallProgress(*reply)


def fetch_outcome(store: Store, gateway_call_id: str) -> Payload:
    """Returns a large outcome, or nothing if it is gone, and frees the room that it took in Redis."""
    with store.commands() as commands, commands.client() as connection:
        data = connection.execute_command(
            "HGET", store.key("errand", gateway_call_id), "outcome", **{NEVER_DECODE: True}
        )
        connection.ping()  # the parser keeps its buffer until the next reply
    with suppress(BrokerUnavailableError):  # it expires soon in any case
        store.run("delete_gateway_call", gateway_call_id)
    return Payload(data or b"")


def claim_call(store: Store, gateway_call_id: str, channel: str) -> GatewayCall | None:
    taken = store.run("claim_gateway_call", gateway_call_id, channel)
    return None if taken is None else GatewayCall(*taken)


def renew_calls(store: Store, ids: Iterable[str]) -> list[str]:
    """Gives those that nobody waits for any more."""
    return list(store.run("renew_gateway_calls", *ids))


def finish_call(store: Store, gateway_call_id: str, channel: str, outcome: str) -> None:
    store.run("finish_gateway_call", gateway_call_id, channel, outcome, _NO_ROOM)
