"""What an operator sees of the fleet."""

import json
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from hermes_tasks.store import approvals
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

Row = dict[str, Any]


def status(store: Store) -> dict[str, list[Row]]:
    with store.commands() as commands:
        now = _now(commands)
        leases = dict(commands.zrange(store.key("leases"), 0, -1, withscores=True))
        records = read_records(
            store, "lease", list(leases), "name queue host pid concurrency profiles started sources warm"
        )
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
                    "host": record["host"],
                    "pid": int(record["pid"]),
                    "profiles": sorted(profiles),
                    "running": commands.scard(store.key("lease", lease, "calls")),
                    "concurrency": int(record["concurrency"]),
                    "warm": int(record["warm"] or 0),
                    "started": _time(record["started"]),
                }
            )
        ids = commands.zrange(store.key("environments"), 0, -1)
        environments = read_records(store, "environment", ids, "facts holder created").values()
        return {
            "workers": sorted(workers, key=lambda worker: worker["name"]),
            "queues": [{"name": name, "length": commands.llen(name)} for name in sorted(queues)],
            "environments": [
                _environment(it, records.get(it["holder"], {}).get("name"))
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


def _environment(record: Row, worker: str | None) -> Row:
    facts = json.loads(record["facts"])
    return {
        "id": facts["id"],
        "profile": facts["profile"],
        "session": facts["name"],
        "backend": facts["backend"],
        "worker": worker,
        "created": _time(record["created"]),
    }


def list_calls(store: Store, latest: int) -> list[Row]:
    """Every unfinished call and the `latest` of all, newest first."""
    with store.commands() as commands:
        ids = commands.lrange(store.key("recent"), 0, min(latest, 10**6) - 1)
    return describe_calls(store, [*ids, *unfinished_calls(store)])


def unfinished_calls(store: Store) -> dict[str, str]:
    """Each call's id, and whether it is `queued` or `running`."""
    with store.commands() as commands, commands.pipeline(transaction=False) as pipeline:
        pipeline.zrange(store.key("queued"), 0, -1)
        for lease in commands.zrange(store.key("leases"), 0, -1):
            pipeline.smembers(store.key("lease", lease, "calls"))
        queued, *running = pipeline.execute()
    return dict.fromkeys(queued, "queued") | dict.fromkeys(chain(*running), "running")


def describe_calls(store: Store, ids: list[str]) -> list[Row]:
    with store.commands() as commands:
        now = _now(commands)
    records = read_records(
        store, "call", ids, "state status tool profile name worker created started finished"
    )
    return [
        {
            "id": call_id,
            "tool": call["tool"],
            "profile": call["profile"],
            "session": call["name"],
            "status": call["status"] or call["state"],
            "worker": call["worker"],
            "created": _time(call["created"]),
            "duration": call["started"] and (int(call["finished"] or now) - int(call["started"])) / 1000,
        }
        for call_id, call in sorted(records.items(), key=lambda item: -int(item[1]["created"]))
    ]


def _now(commands: Any) -> int:
    seconds, microseconds = commands.time()
    return int(seconds * 1000 + microseconds // 1000)


def _time(milliseconds: str | float) -> str:
    return datetime.fromtimestamp(float(milliseconds) / 1000, UTC).isoformat(timespec="seconds")
