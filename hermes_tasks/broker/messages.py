"""Celery's message formats, for code that writes or reads them on the store's own Redis connections.

This module imports neither Celery nor kombu, so a client can use it without loading them. A task's message is
built in Lua, by `push_task` in `store/lua/lib/routing.lua`, so that it is stored atomically with its call.
"""

import json
from base64 import b64decode, b64encode

from redis.connection import parse_url

from hermes_tasks.model.address import BrokerAddress

TASK_NAMES = ("execute_code", "run_code", "call_tool")
"""The tasks that carry calls. They differ only in name, so that Celery's monitors can tell programs apart."""


def control_channel(address: BrokerAddress, exchange: str) -> str:
    """Return the pub/sub channel of remote-control commands for applications with this `control_exchange`."""
    database = parse_url(address.server_url).get("db", 0)  # type: ignore[no-untyped-call]
    return f"/{database}.{exchange}.pidbox"


def build_revoke_message(exchange: str, task_id: str) -> str:
    """Return the control message that `app.control.revoke(task_id)` would publish."""
    command = {"method": "revoke", "arguments": {"task_id": task_id}, "destination": None}
    return json.dumps(
        {
            "body": b64encode(json.dumps(command).encode()).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {},
            "properties": {
                "body_encoding": "base64",
                "delivery_tag": task_id,
                "delivery_info": {"exchange": f"{exchange}.pidbox", "routing_key": ""},
            },
        }
    )


def parse_revoked_ids(message: str) -> list[str]:
    """Return the ids of the tasks that a control message revokes or terminates."""
    try:
        command = json.loads(b64decode(json.loads(message)["body"]))
        ids = command["arguments"]["task_id"] if command["method"] in ("revoke", "terminate") else []
    except (ValueError, KeyError, TypeError):  # another application's message, in another format
        return []
    return list(map(str, ids if isinstance(ids, list) else [ids]))
