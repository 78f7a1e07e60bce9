"""Celery's revoke as it travels through Redis, so that it takes no connection besides the store's."""

import json
from base64 import b64decode, b64encode

from redis.connection import parse_url

from hermes_tasks.model.address import BrokerAddress

TASK_NAMES = ("execute_code", "run_code", "call_tool")
"""The tasks that carry calls. They differ only in name, so that Celery's monitors can tell programs apart."""


def control_channel(address: BrokerAddress, exchange: str) -> str:
    """Where kombu publishes the remote-control commands of applications with that `control_exchange`."""
    database = parse_url(address.server_url).get("db", 0)  # type: ignore[no-untyped-call]
    return f"/{database}.{exchange}.pidbox"


def build_revoke_message(exchange: str, task_id: str) -> str:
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
    try:
        command = json.loads(b64decode(json.loads(message)["body"]))
        ids = command["arguments"]["task_id"] if command["method"] in ("revoke", "terminate") else []
    except (ValueError, KeyError, TypeError):  # another application's, in a format of its own
        return []
    return list(map(str, ids if isinstance(ids, list) else [ids]))
