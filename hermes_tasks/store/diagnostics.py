"""What `doctor` asks the broker."""

import json
from contextlib import suppress
from typing import Any

from redis.exceptions import ResponseError

from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records


def server_info(store: Store) -> dict[str, Any]:
    """Its `INFO`, and `appendfsync` where the user may ask for that."""
    with store.commands() as commands:
        facts = dict(commands.info())
        with suppress(ResponseError):
            facts |= commands.config_get("appendfsync")
    return facts


def check_scripts(store: Store) -> None:
    """Raises unless scripts can read the namespace's keys and the server's state. It writes nothing."""
    store.run("check_server")
    store.run("read_tool_manifest", "default", "")


def seconds_since_beat(store: Store) -> float | None:
    with store.commands() as commands:
        tick, (seconds, microseconds) = commands.hget(store.key("pulse"), "beat"), commands.time()
    return None if tick is None else seconds + microseconds / 1e6 - int(tick) / 1000


def places_by_profile(store: Store) -> dict[str, dict[str, str]]:
    """For each profile that has been published, the live workers that serve it and the place of each."""
    with store.commands() as commands:
        found: dict[str, dict[str, str]] = {name: {} for name in commands.hkeys(store.key("offers"))}
        leases = commands.zrangebyscore(store.key("leases"), commands.time()[0] * 1000, "+inf")
    for record in read_records(store, "lease", leases, "name profiles").values():
        for profile, served in json.loads(record["profiles"]).items():
            found.setdefault(profile, {})[record["name"]] = served["place"]
    return found
