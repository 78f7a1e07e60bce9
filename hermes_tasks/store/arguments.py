"""Fetching the large arguments that a claim leaves in a call's record."""

from redis.client import NEVER_DECODE

from hermes_tasks.common.payload import Payload
from hermes_tasks.store.connection import Store


def fetch_arguments(store: Store, call_id: str) -> Payload | None:
    """Returns None if the call has ended. It takes three times their size while it runs."""
    with store.commands() as commands, commands.client() as connection:
        data = connection.execute_command(
            "HGET", store.key("call", call_id), "arguments", **{NEVER_DECODE: True}
        )
        connection.ping()  # the parser keeps its buffer until the next reply
    return None if data is None else Payload(data)
