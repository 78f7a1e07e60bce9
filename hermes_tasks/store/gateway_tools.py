"""Stores a session's gateway tools, and carries each call of one from a worker to a client and back.

The worker offers a gateway call and then polls it with `advance_call`. A client claims it, sends heartbeats
while the tool runs, and finishes it. In stored names a gateway call is an `errand`.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from hermes_tasks.common.payload import Payload
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.listing import Listing
from hermes_tasks.store.connection import Store, make_digest
from hermes_tasks.store.limits import limit_error
from hermes_tasks.store.records import read_large_field, read_records

TOPIC = "errands"
"""Starts the message that tells a client of a new or withdrawn gateway call."""
_NO_ROOM_OUTCOME = json.dumps(
    {
        "code": "limit_exceeded",
        "message": "The tool ran, but the session has no room left for its result. Ask for less at once.",
    }
)


class GatewayCallProgress(NamedTuple):
    """The state of a gateway call, as its worker sees it."""

    state: Literal["offered", "taken", "done", "withdrawn", "abandoned", "lost"]
    heartbeats: object = 0
    """This changes with each of the client's heartbeats."""
    outcome: str = ""
    """It is empty if the outcome is large, and must be fetched with `fetch_outcome`."""
    outcome_bytes: int = 0


class GatewayCall(NamedTuple):
    """A gateway call that a client has claimed."""

    session: str
    """The root session's key."""
    profile: str
    caller: str
    """The calling session's name."""
    tool: str
    arguments: str


@cache
def _listings_adapter() -> TypeAdapter[list[Listing]]:
    return TypeAdapter(list[Listing])


def set_tools(store: Store, session: str, channel: str, listings: list[Listing]) -> None:
    """Replace a session's gateway tools, and record the channel of the client that runs them."""
    text = _listings_adapter().dump_json(listings, exclude_defaults=True).decode()
    digest = make_digest(text) if listings else None
    store.run("set_gateway_tools", session_key=session, channel=channel, digest=digest, listings=text)


def get_tools(store: Store, session: str) -> tuple[str, list[Listing]]:
    """Return the digest of a session's gateway tools, and their listings."""
    record = read_records(store, "session", [session], "gateway_digest gateway_tools").get(session)
    if not record:
        return "", []
    return record["gateway_digest"], _listings_adapter().validate_json(record["gateway_tools"])


def advance_call(
    store: Store,
    gateway_call_id: str,
    lease: str,
    tool: str = "",
    arguments: bytes = b"",
    *,
    withdraw: bool = False,
) -> GatewayCallProgress:
    """Offer a new gateway call if `tool` is given, and otherwise poll or withdraw an existing one.

    Raise `CallFailedError` if the session has no room for a new one.
    """
    reply = store.run(
        "advance_gateway_call",
        parent_id=gateway_call_id.partition(".")[0],
        lease=lease,
        gateway_call_id=gateway_call_id,
        tool=tool,
        arguments=arguments,
        withdraw=withdraw,
    )
    state, _, outcome, *_ = reply
    if state == "overloaded":
        raise limit_error(json.loads(outcome))
    return GatewayCallProgress(*reply)


def fetch_outcome(store: Store, gateway_call_id: str) -> Payload:
    """Return a large outcome, and delete it from Redis. The payload is empty if the outcome is gone."""
    data = read_large_field(store, store.key("errand", gateway_call_id), "outcome")
    with suppress(BrokerUnavailableError):  # it expires soon in any case
        store.run("delete_gateway_call", gateway_call_id=gateway_call_id)
    return Payload(data or b"")


def claim_call(store: Store, gateway_call_id: str, channel: str) -> GatewayCall | None:
    """Claim a gateway call for the client with this channel. Return None if it is no longer on offer."""
    claimed = store.run("claim_gateway_call", gateway_call_id=gateway_call_id, channel=channel)
    return None if claimed is None else GatewayCall(*claimed)


def renew_calls(store: Store, ids: Iterable[str]) -> list[str]:
    """Send a heartbeat for these gateway calls, and return those that nobody waits for any more."""
    return list(store.run("renew_gateway_calls", gateway_call_ids=ids))


def finish_call(store: Store, gateway_call_id: str, channel: str, outcome: str) -> None:
    store.run(
        "finish_gateway_call",
        gateway_call_id=gateway_call_id,
        channel=channel,
        outcome=outcome,
        no_room_outcome=_NO_ROOM_OUTCOME,
    )
