"""Reads what `doctor` needs to know from the broker."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records
from hermes_tasks.store.workers import UNREACHED


def server_info(store: Store) -> dict[str, Any]:
    """Return the server's `INFO`, with its `appendfsync` setting if the user may read that."""
    with store.commands() as commands:
        info = dict(commands.info())
        with suppress(ResponseError):
            info |= commands.config_get("appendfsync")
    return info


def check_scripts(store: Store) -> None:
    """Raise an error unless scripts can read the server's state and the namespace's keys. Write nothing."""
    store.run("check_server")
    store.run("read_tool_manifest", profile="default", session_key="")


def seconds_since_beat(store: Store) -> float | None:
    """Return the time since beat's last tick, or None if there has been none lately."""
    with store.commands() as commands:
        last_tick = commands.hget(store.key("pulse"), "beat")
        seconds, microseconds = commands.time()
    return None if last_tick is None else seconds + microseconds / 1e6 - int(last_tick) / 1000


class WorkerFiles(NamedTuple):
    """Where a live worker keeps the workspaces and the snapshots of one profile."""

    worker: str
    place: str
    store: str
    shares_store: bool


def files_by_profile(store: Store) -> dict[str, list[WorkerFiles]]:
    """Return the live workers of each profile whose sessions have workspaces, if they know their places."""
    found: dict[str, list[WorkerFiles]] = {}
    for record in _read_live_leases(store, "name profiles store shares_store"):
        for profile, served in json.loads(record["profiles"]).items():
            if served["workspace"] == "own" and served["place"] != UNREACHED and record["store"]:
                files = WorkerFiles(
                    record["name"], served["place"], record["store"], bool(record["shares_store"])
                )
                found.setdefault(profile, []).append(files)
    return found


def places_by_profile(store: Store) -> dict[str, dict[str, str]]:
    """Return for each published profile the names of the live workers that serve it, with their places."""
    with store.commands() as commands:
        found: dict[str, dict[str, str]] = {name: {} for name in commands.hkeys(store.key("offers"))}
    for record in _read_live_leases(store, "name profiles"):
        for profile, served in json.loads(record["profiles"]).items():
            found.setdefault(profile, {})[record["name"]] = served["place"]
    return found


def _read_live_leases(store: Store, fields: str) -> list[dict[str, Any]]:
    with store.commands() as commands:
        leases = commands.zrangebyscore(store.key("leases"), commands.time()[0] * 1000, "+inf")
    return list(read_records(store, "lease", leases, fields).values())
