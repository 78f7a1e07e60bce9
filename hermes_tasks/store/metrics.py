"""Reads the figures about the broker that a worker exports as metrics."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from hermes_tasks.store import approvals
from hermes_tasks.store.connection import Store
from hermes_tasks.store.pruning import PruningStatus, read_status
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
"""The most pages of one profile's audit that a reading counts. The rest is left for the next reading."""


class BrokerMetrics(NamedTuple):
    """One reading. Each mapping's keys are the metric's labels: the profile, then the backend or code."""

    own_queue: int
    """The length of the worker's own queue."""
    queues: dict[tuple[str, str], int]
    """The lengths of the shared queues."""
    held_back: dict[tuple[str], int]
    """The calls that wait for a slot."""
    approvals: dict[tuple[str], int]
    failures: dict[tuple[str, str], int]
    memory_ratio: float
    beat_age_seconds: float
    pruning: PruningStatus
    """That of the worker's snapshot store."""


def read(store: Store, own_queue: str, backends: Mapping[str, str], others: list[str]) -> BrokerMetrics:
    """Take a reading. `backends` maps each profile that the worker serves to its backend.

    Failures are counted for the profiles in `others` too, since those may have no worker to report them.
    """
    open_approvals = _count_open_approvals(store)
    failures = {
        (profile, code): count
        for profile in (*backends, *others)
        for code, count in _count_failures(store, profile).items()
    }
    with store.commands() as commands:
        memory, (now, _) = commands.info("memory"), commands.time()
        leases = read_records(
            store, "lease", commands.zrange(store.key("leases"), 0, -1), "started swept queue store"
        )
        store_id = next((it["store"] for it in leases.values() if it["queue"] == own_queue), None)
        sweeps = [int(lease["swept"]) for lease in leases.values() if lease["swept"]]
        if sweeps:
            last_beat = max(sweeps)
        else:  # beat has been missing since the first worker started
            last_beat = min((int(lease["started"]) for lease in leases.values()), default=now * 1000)
        return BrokerMetrics(
            own_queue=commands.llen(own_queue),
            queues={it: commands.llen(".".join((store.address.namespace, *it))) for it in backends.items()},
            held_back={(it,): commands.zcard(store.key("profile", it, "waiting")) for it in backends},
            approvals={(it,): open_approvals[it] for it in backends},
            failures=failures,
            memory_ratio=memory["used_memory"] / memory["maxmemory"] if memory.get("maxmemory") else 0,
            beat_age_seconds=max(0, now - last_beat // 1000),
            pruning=read_status(store, store_id or ""),
        )


def _count_open_approvals(store: Store) -> Counter[str]:
    requests = read_records(store, "approval", approvals.open_request_ids(store), "call")
    call_ids = [request["call"] for request in requests.values()]
    calls = read_records(store, "call", call_ids, "profile")
    return Counter(calls[call_id]["profile"] for call_id in call_ids if call_id in calls)


def _count_failures(store: Store, profile: str) -> dict[str, int]:
    for _ in range(MAX_AUDIT_PAGES):
        has_more, counts = store.run("count_failures", profile=profile, codes=FLEET_FAILURES)
        if not has_more:
            break
    return dict(zip(FLEET_FAILURES, counts, strict=True))
