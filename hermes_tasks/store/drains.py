"""Asks a worker to drain, and carries its progress back to the command that asked."""

import json
from typing import Literal, NamedTuple

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

REQUEST = "drain"
"""A worker gets the message `<request id> drain <timeout>`. The timeout is empty if none was given."""


class DrainReport(Message):
    """How far a drain is. It is stored in the worker's lease."""

    requests: list[str]
    """The ids of the latest requests that this drain answers."""
    state: Literal["running", "finished", "abandoned"] = "running"
    """After `abandoned`, the worker is in service."""
    calls: int = 0
    environments: int = 0
    environments_with_jobs: int = 0
    workspaces: int = 0
    released: int = 0
    unmoved: int = 0
    """The sessions that have yet to be moved from the default store."""
    seconds_left: int = 0
    """Until calls and background processes are ended."""
    problems: list[str] = []
    """Why the disk cannot go."""
    notes: list[str] = []


class LiveWorker(NamedTuple):
    """A worker whose lease has not lapsed."""

    name: str
    host: str
    queue: str
    state_id: str
    places: dict[str, str]
    """By profile."""
    store: str
    withdrawal: str | None
    report: DrainReport | None


def list_live_workers(store: Store) -> list[LiveWorker]:
    with store.commands() as commands:
        seconds, microseconds = commands.time()
        leases = commands.zrangebyscore(store.key("leases"), seconds * 1000 + microseconds // 1000, "+inf")
    # `seat` is the stored name of the worker id.
    records = read_records(store, "lease", leases, "name host queue seat profiles store withdrawn drain")
    return [
        LiveWorker(
            name=it["name"],
            host=it["host"],
            queue=it["queue"],
            state_id=it["seat"].partition("/")[0],
            places={name: served["place"] for name, served in json.loads(it["profiles"]).items()},
            store=it["store"],
            withdrawal=it["withdrawn"],
            report=it["drain"] and DrainReport.model_validate_json(it["drain"]),
        )
        for it in records.values()
    ]


def request(store: Store, queue: str, request_id: str, timeout: float | None) -> None:
    """Send a request. It can be missed, and is safe to repeat."""
    with store.commands() as commands:
        commands.publish(queue, f"{request_id} {REQUEST} {'' if timeout is None else timeout}")


def report(store: Store, lease: str, progress: DrainReport) -> None:
    store.run("report_drain", lease=lease, report_json=progress.model_dump_json())


def leave_environment(store: Store, lease: str, environment_id: str) -> None:
    """Stop being an environment's holder, so that another worker's next sweep attaches to it."""
    store.run("leave_environment", lease=lease, environment_id=environment_id)


def list_calls(store: Store, lease: str) -> dict[str, str | None]:
    """Return the calls that a worker is running, each with its environment, if it has one."""
    with store.commands() as commands:
        ids = list(commands.smembers(store.key("lease", lease, "calls")))
    return {
        it: call["environment"] for it, call in read_records(store, "call", ids, "state environment").items()
    }
