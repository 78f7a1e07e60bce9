"""Reads the workers, queues, environments and calls that the `status` and `calls` commands show."""

import json
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from hermes_tasks.store import approvals, pruning
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

Row = dict[str, Any]


def status(store: Store) -> dict[str, list[Row]]:
    """Return the rows of each section of `status`."""
    with store.commands() as commands:
        now = _server_time(commands)
        leases = dict(commands.zrange(store.key("leases"), 0, -1, withscores=True))
        fields = (
            "name queue host pid concurrency profiles started sources warm store shares_store store_status"
        )
        records = read_records(store, "lease", list(leases), f"{fields} withdrawn")
        workers = []
        queues: set[str] = set()
        for lease, record in records.items():
            profiles = json.loads(record["profiles"])
            queues.add(record["queue"])
            queues.update(
                f"{store.address.namespace}.{name}.{it['backend']}" for name, it in profiles.items()
            )
            workers.append(
                {
                    "name": record["name"],
                    "alive": leases[lease] > now,
                    "state": record["withdrawn"] or "serving",
                    "host": record["host"],
                    "pid": int(record["pid"]),
                    "profiles": sorted(profiles),
                    "running": commands.scard(store.key("lease", lease, "calls")),
                    "concurrency": int(record["concurrency"]),
                    "warm": int(record["warm"] or 0),
                    "started": _format_time(record["started"]),
                }
            )
        ids = commands.zrange(store.key("environments"), 0, -1)
        environments = read_records(store, "environment", ids, "facts holder created").values()
        return {
            "workers": sorted(workers, key=lambda worker: worker["name"]),
            "stores": [
                _describe_store(store, record)
                for record in sorted(records.values(), key=lambda it: it["name"])
                if record["store_status"]
            ],
            "queues": [{"name": name, "length": commands.llen(name)} for name in sorted(queues)],
            "environments": [
                _describe_environment(it, records.get(it["holder"], {}).get("name"))
                for it in sorted(environments, key=lambda it: int(it["created"]))
            ],
            "approvals": [
                it.model_dump(mode="json", include={"id", "profile", "session", "tool", "text", "expires"})
                for it in approvals.open_requests(store)
            ],
            "sources": [
                {"worker": record["name"], **source}
                for record in sorted(records.values(), key=lambda it: it["name"])
                for source in json.loads(record["sources"] or "[]")
            ],
        }


def _describe_store(store: Store, lease: Row) -> Row:
    identity = {"store_id": lease["store"] or None, "shared": bool(lease["shares_store"])}
    problems = pruning.read_status(store, lease["store"] or "").problems
    return {"worker": lease["name"], **json.loads(lease["store_status"]), **identity, "problems": problems}


def _describe_environment(record: Row, worker: str | None) -> Row:
    spec = json.loads(record["facts"])  # the stored name of the spec
    return {
        "id": spec["id"],
        "profile": spec["profile"],
        "session": spec["name"],
        "backend": spec["backend"],
        "worker": worker,
        "created": _format_time(record["created"]),
    }


def list_calls(store: Store, latest: int) -> list[Row]:
    """Describe the `latest` most recent calls and every unfinished one, newest first."""
    with store.commands() as commands:
        ids = commands.lrange(store.key("recent"), 0, min(latest, 10**6) - 1)
    return describe_calls(store, [*ids, *unfinished_calls(store)])


def unfinished_calls(store: Store) -> dict[str, str]:
    """Return the state of each unfinished call, `queued` or `running`, by its id."""
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        pipeline.zrange(store.key("queued"), 0, -1)
        pipeline.zrange(store.key("approvals"), 0, -1)
        for lease in commands.zrange(store.key("leases"), 0, -1):
            pipeline.smembers(store.key("lease", lease, "calls"))
        queued, requests, *running = pipeline.execute()
    running.append(it for it in requests if "." not in it)  # a nested call's id has a dot
    return dict.fromkeys(queued, "queued") | dict.fromkeys(chain(*running), "running")


def describe_calls(store: Store, ids: list[str]) -> list[Row]:
    """Return a row for each of these calls that still has a record, newest first."""
    with store.commands() as commands:
        now = _server_time(commands)
    records = read_records(
        store, "call", ids, "state status tool profile name worker created started finished"
    )
    return [
        {
            "id": call_id,
            "tool": call["tool"],
            "profile": call["profile"],
            "session": call["name"],
            "status": describe_status(call),
            "worker": call["worker"],
            "created": _format_time(call["created"]),
            "duration": _duration(call, now),
        }
        for call_id, call in sorted(records.items(), key=lambda item: -int(item[1]["created"]))
    ]


def describe_status(call: Row) -> str:
    """Return `queued`, `running` or the result's status. A call that awaits approval counts as running."""
    return str(call["status"] or ("running" if call["state"] == "awaiting" else call["state"]))


def _duration(call: Row, now: int) -> float | None:
    if not call["started"]:
        return None
    return (int(call["finished"] or now) - int(call["started"])) / 1000


def _server_time(commands: Any) -> int:
    """Return Redis's time in milliseconds."""
    seconds, microseconds = commands.time()
    return int(seconds * 1000 + microseconds // 1000)


def _format_time(milliseconds: str | float) -> str:
    return datetime.fromtimestamp(float(milliseconds) / 1000, UTC).isoformat(timespec="seconds")
