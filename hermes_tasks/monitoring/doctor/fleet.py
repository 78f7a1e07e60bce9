"""Checks the broker, and the workers and beat as the broker has recorded them."""

import time
from collections.abc import Iterator
from typing import Any

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.monitoring.doctor import exposure
from hermes_tasks.monitoring.doctor.findings import CheckResult
from hermes_tasks.store import diagnostics, fleet_status
from hermes_tasks.store.connection import RETRY_INTERVAL, SUITABLE_BROKERS, Store, UnsuitableBrokerError
from hermes_tasks.store.workers import UNREACHED

NEARLY_FULL = 0.9
_RUN_DOCTOR_THERE = "Run `hermes-tasks doctor` on that worker's machine, with its options."


def check_broker(store: Store) -> Iterator[CheckResult]:
    try:
        yield from _check_server(store)
    except UnsuitableBrokerError as error:
        yield CheckResult("fault", str(error).removesuffix(SUITABLE_BROKERS).strip(), SUITABLE_BROKERS)


def _check_server(store: Store) -> Iterator[CheckResult]:
    info = diagnostics.server_info(store)
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < 7:
        yield CheckResult("fault", f"It is Redis {version}.", "Use Redis 7 or later, or Valkey.")
    elif info.get("cluster_enabled"):
        yield CheckResult("fault", "It is part of a cluster.", "Use one server, or several under Sentinel.")
    elif info.get("role") != "master":
        yield CheckResult(
            "fault", "It is not a master.", "Give the master's URL, or a redis+sentinel:// one."
        )
    else:
        diagnostics.check_scripts(store)
        kind = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {version}"
        yield CheckResult("ok", f"{kind} answers at {store.address}.")
    yield from _check_memory(info)
    yield from _check_persistence(info)
    yield from exposure.check_exposure(store, info)


def _check_memory(info: dict[str, Any]) -> Iterator[CheckResult]:
    if (policy := info.get("maxmemory_policy")) is None:
        yield CheckResult(
            "warning", "It does not show its maxmemory-policy.", "Make sure that it is noeviction."
        )
    elif policy != "noeviction":
        yield CheckResult(
            "fault",
            f"Its maxmemory-policy is {policy}, so it may forget calls when it is full.",
            "Set `maxmemory-policy noeviction` in its configuration.",
        )
    share = info["used_memory"] / info["maxmemory"] if info.get("maxmemory") else 0
    if share >= NEARLY_FULL:
        message = f"It uses {share:.0%} of its memory, and takes no new call when it is full."
        yield CheckResult("fault" if share >= 1 else "warning", message, "Raise its maxmemory.")


def _check_persistence(info: dict[str, Any]) -> Iterator[CheckResult]:
    fix = "Set `appendonly yes` and `appendfsync always`, as in broker_config/redis.conf."
    if not info.get("aof_enabled"):
        yield CheckResult(
            "warning", "It has no append-only file, so a restart loses calls and sessions.", fix
        )
    elif info.get("aof_last_write_status") != "ok":
        yield CheckResult("fault", "It cannot write its append-only file.", "Make room on its disk.")
    elif (when := info.get("appendfsync")) is None:
        yield CheckResult(
            "ok", "It has an append-only file. This user may not see whether appendfsync is always."
        )
    elif when != "always":
        yield CheckResult(
            "warning", f"Its appendfsync is {when}, so after a crash a call may start twice.", fix
        )


def check_workers(store: Store) -> Iterator[CheckResult]:
    status = fleet_status.status(store)
    if alive := [it["name"] for it in status["workers"] if it["alive"]]:
        yield CheckResult("ok", f"Alive: {', '.join(alive)}.")
    else:
        message = f"No worker is alive in the namespace {store.address.namespace}."
        yield CheckResult("fault", message, "Start one with `hermes-tasks worker`, or check --namespace.")
    for name in (it["name"] for it in status["workers"] if it["alive"] and it["state"] == "drained"):
        yield CheckResult("warning", f"{name} is drained, and takes no calls.", "Stop it, or restart it.")
    for name in (it["name"] for it in status["workers"] if not it["alive"]):
        yield CheckResult("warning", f"{name} has stopped answering.", "Read its log, and start it again.")
    for profile, places in sorted(diagnostics.places_by_profile(store).items()):
        if alive and not places:
            fix = "If it is in use, start a worker whose pool has it."
            yield CheckResult("warning", f"No worker serves the profile {profile}.", fix)
        for name in (name for name, place in places.items() if place == UNREACHED):
            yield CheckResult(
                "fault", f"{name} cannot reach the backend of the profile {profile}.", _RUN_DOCTOR_THERE
            )
    for source in (it for it in status["sources"] if it["state"] == "down"):
        which = f"{source['toolset']} of the profile {source['profile']}"
        yield CheckResult(
            "fault", f"{which} is down on {source['worker']}. {source['reason']}", _RUN_DOCTOR_THERE
        )


def check_beat(store: Store) -> Iterator[CheckResult]:
    # A beat that has only just started has not ticked yet, so wait for more than one interval.
    deadline = time.monotonic() + 1.5 * TIMINGS.sweep_interval
    while (age := diagnostics.seconds_since_beat(store)) is None or age > 2 * TIMINGS.sweep_interval:
        if time.monotonic() > deadline:
            message = "No beat is running, so idle environments and leftovers are never removed."
            yield CheckResult("fault", message, "Start one with `hermes-tasks beat`.")
            return
        time.sleep(RETRY_INTERVAL)
    yield CheckResult("ok", "It is ticking.")
