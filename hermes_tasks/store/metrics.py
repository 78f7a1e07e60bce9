"""What a worker's metrics say of the broker."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from hermes_tasks.store import approvals
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

FLEET_FAILURES = (
    "overloaded",
    "queue_timeout",
    "no_worker",
    "backend_unavailable",
    "workspace_unreachable",
    "environment_lost",
    "worker_lost",
    "broker_reset",
)
MAX_AUDIT_PAGES = 100
"""Of one profile's audit in one reading. The rest is left for the next."""


class BrokerMetrics(NamedTuple):
    """Each mapping is by profile, and then by backend or code."""

    own_queue: int
    queues: dict[tuple[str, str], int]
    held_back: dict[tuple[str], int]
    approvals: dict[tuple[str], int]
    failures: dict[tuple[str, str], int]
    memory_ratio: float
    beat_age_seconds: float


def read(store: Store, own_queue: str, backends: Mapping[str, str], others: list[str]) -> BrokerMetrics:
    """`backends` has those of the worker's profiles. The `others` may have no worker to tell of failures."""
    parents = [
        it["call"]
        for it in read_records(store, "approval", approvals.open_request_ids(store), "call").values()
    ]
    asking = read_records(store, "call", parents, "profile")
    asked = Counter(asking[it]["profile"] for it in parents if it in asking)
    failures = {
        (it, code): count for it in (*backends, *others) for code, count in _failures(store, it).items()
    }
    with store.commands() as commands:
        memory, (now, _) = commands.info("memory"), commands.time()
        leases = read_records(store, "lease", commands.zrange(store.key("leases"), 0, -1), "started swept")
        # Until a first sweep, beat has been missing for as long as there has been a worker to miss it.
        sweeps = [int(it["swept"]) for it in leases.values() if it["swept"]]
        last_beat = (
            max(sweeps) if sweeps else min((int(it["started"]) for it in leases.values()), default=now * 1000)
        )
        return BrokerMetrics(
            own_queue=commands.llen(own_queue),
            queues={it: commands.llen(".".join((store.address.namespace, *it))) for it in backends.items()},
            held_back={(it,): commands.zcard(store.key("profile", it, "waiting")) for it in backends},
            approvals={(it,): asked[it] for it in backends},
            failures=failures,
            memory_ratio=memory["used_memory"] / memory["maxmemory"] if memory.get("maxmemory") else 0,
            beat_age_seconds=max(0, now - last_beat // 1000),
        )


def _failures(store: Store, profile: str) -> dict[str, int]:
    for _ in range(MAX_AUDIT_PAGES):
        has_more, *counts = store.run("count_failures", profile, *FLEET_FAILURES)
        if not has_more:
            break
    return dict(zip(FLEET_FAILURES, counts, strict=True))
