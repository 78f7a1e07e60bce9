"""Follows a worker's memory and heartbeats, and keeps a quiet session calling.

It runs in a process of its own, since the threads that send the costly calls would make it miss heartbeats.
"""

import multiprocessing
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import redis

from hermes_tasks import Client

KILLED_AT_MEGABYTES = 1500
"""The worker is killed at this size, so that it cannot exhaust the machine."""


def outcome(result):
    return result.error.code if result.error else result.status


@contextmanager
def watching(fleet):
    """Watch the worker during the block. The yielded dictionary has the figures afterwards."""
    context, figures = multiprocessing.get_context("spawn"), {}
    ours, theirs = context.Pipe()
    watcher = context.Process(target=_watch, args=(fleet.server, fleet.worker.pid, theirs), daemon=True)
    watcher.start()
    theirs.close()
    ours.recv()
    yield figures
    time.sleep(1.2)  # for the heartbeat that was due meanwhile
    ours.send("stop")
    figures |= ours.recv()
    watcher.join()


def _watch(server, pid, pipe):
    with Client(f"{server}/0") as client, closing(client.session("quiet")) as session:
        session.call("terminal", {"command": "true"})
        with ThreadPoolExecutor() as threads:
            heartbeats = threads.submit(_follow, redis.Redis.from_url(server), psutil.Process(pid), pipe)
            pipe.send("ready")
            figures = _call_quietly(session, pipe) | heartbeats.result()
    pipe.send(figures)


def _follow(broker, worker, pipe):
    ((lease, lapses_at),) = broker.zrange("hermes:leases", 0, -1, withscores=True)
    seen_at, cpu_when_due = time.monotonic(), None
    megabytes, late, busy, is_reaped = 0, 0, 0, False
    while not pipe.poll(0.02):
        status = Path(f"/proc/{worker.pid}/status").read_text()
        megabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
        if megabytes > KILLED_AT_MEGABYTES:
            worker.kill()
            break
        score, cpu = broker.zscore("hermes:leases", lease), sum(worker.cpu_times()[:2])
        if score not in (None, lapses_at):
            late = max(late, (score - lapses_at) / 1000 - 1)
            lapses_at, seen_at, cpu_when_due = score, time.monotonic(), None
        elif time.monotonic() > seen_at + 1:
            cpu_when_due = cpu_when_due or cpu
            busy = max(busy, cpu - cpu_when_due)
        if score is None:
            is_reaped, late = True, max(late, time.monotonic() - seen_at - 1)
    return {
        "megabytes": round(megabytes),
        "late": round(late, 2),
        "busy": round(busy, 2),
        "reaped": is_reaped,
    }


def _call_quietly(session, pipe):
    outcomes, slowest = Counter(), 0
    while not pipe.poll(0.2) or not outcomes:
        began = time.monotonic()
        outcomes[outcome(session.call("terminal", {"command": "echo quiet"}, timeout=120))] += 1
        slowest = max(slowest, time.monotonic() - began)
    return {"quiet": outcomes, "slowest_quiet": round(slowest, 1)}
