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
from hermes_tasks.model.reasons import overloaded
from hermes_tasks.store.connection import Store, digest_of
from hermes_tasks.store.records import read_records

TOPIC = "errands"
_NO_ROOM = json.dumps(
    {
        "code": "limit_exceeded",
        "message": "The tool ran, but the session has no room left for its result. Ask for less at once.",
    }
)


class Progress(NamedTuple):
    state: Literal["offered", "taken", "done", "withdrawn", "abandoned", "lost"]
    beats: object = 0
    outcome: str = ""
    """Empty if it is too large to come unasked. `take_outcome` fetches it."""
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


def give_tools(store: Store, session: str, channel: str, listings: list[Listing]) -> None:
    text = _listings().dump_json(listings, exclude_defaults=True).decode()
    store.run("give_tools", session, channel, digest_of(text) if listings else "", text)


def tools_of(store: Store, session: str) -> tuple[str, list[Listing]]:
    """With their digest."""
    record = read_records(store, "session", [session], "gateway_digest gateway_tools").get(session)
    return (
        (record["gateway_digest"], _listings().validate_json(record["gateway_tools"])) if record else ("", [])
    )


def step(
    store: Store,
    errand_id: str,
    lease: str,
    tool: str = "",
    arguments: bytes = b"",
    *,
    withdraws: bool = False,
) -> Progress:
    """`lua/errand.lua` explains it."""
    parent = errand_id.partition(".")[0]
    reply = store.run("errand", parent, lease, errand_id, tool, arguments, int(withdraws))
    if reply[0] == "overloaded":
        raise overloaded(**json.loads(reply[2]))
    return Progress(*reply)


def take_outcome(store: Store, errand_id: str) -> Payload:
    """Returns a large outcome, or nothing if it is gone, and frees the room that it took in Redis."""
    with store.commands() as commands, commands.client() as connection:
        data = connection.execute_command(
            "HGET", store.key("errand", errand_id), "outcome", **{NEVER_DECODE: True}
        )
        connection.ping()  # the parser keeps its buffer until the next reply
    with suppress(BrokerUnavailableError):  # it expires soon in any case
        store.run("forget_errand", errand_id)
    return Payload(data or b"")


def take(store: Store, errand_id: str, channel: str) -> GatewayCall | None:
    taken = store.run("take_errand", errand_id, channel)
    return None if taken is None else GatewayCall(*taken)


def keep(store: Store, ids: Iterable[str]) -> list[str]:
    """Gives those that nobody waits for any more."""
    return list(store.run("keep_errands", *ids))


def finish(store: Store, errand_id: str, channel: str, outcome: str) -> None:
    store.run("finish_errand", errand_id, channel, outcome, _NO_ROOM)
