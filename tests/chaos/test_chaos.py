"""A seeded mix of faults against three workers on three backends. `make chaos` runs a long one."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from chaos.callers import Callers
from chaos.faults import BrokerFaults, WorkerFaults
from chaos.history import History
from support.brokers import KEYS_THAT_NEVER_EXPIRE, Replicated
from support.sessions import Tools
from support.waiting import eventually

THREADS = 12
LIMITS = {"concurrent_calls": 8, "session": {"concurrent_calls": 4, "queued_calls": 6}}
TERMINAL = {"lifetime_seconds": 6, "workspace_retention_seconds": 2}
UNFINISHED_WORK_KEYS = ["queued", "profile:*", "environment*", "lock:*", "lease:*:calls"]
UNFINISHED_WORK_KEYS += [f"session:*:{kind}" for kind in ("calls", "admitted", "waiting")]


@pytest.fixture
def three_sites(sites):
    chosen = {name: sites(name) for name in ("local", "docker", "ssh")}
    yield chosen
    for site in chosen.values():
        site.clear()


def shuffled_cycles(kinds, rng):
    while True:
        yield from rng.sample(kinds, len(kinds))


@pytest.mark.timeout(3600)
def test_every_call_ends_once_and_starts_at_most_once(three_sites, start_fleet, pytestconfig):
    calls, rounds, seed = (pytestconfig.getoption(f"chaos_{it}") for it in ("calls", "rounds", "seed"))
    fleet, began = start_fleet(broker=Replicated), time.monotonic()
    history = History(fleet.folder / "ledger")
    history.ledger.touch()
    history.ledger.chmod(0o666)
    workers = start_workers(fleet, three_sites, history.ledger, seed)
    broker, client = BrokerFaults(fleet, history, seed), fleet.client()
    callers, rng, injected = Callers(client, three_sites, history), random.Random(seed), Counter()
    pairs = zip(shuffled_cycles(workers.KINDS, rng), shuffled_cycles(broker.KINDS, rng), strict=False)

    with ThreadPoolExecutor(THREADS + 1) as threads:
        running = [threads.submit(callers.run, f"{seed} {number}") for number in range(THREADS)]

        def wait_for_calls(count):
            eventually(lambda: callers.made >= count or any(it.done() for it in running), "calls", 180)

        try:
            for number, (on_worker, on_broker) in zip(range(rounds), pairs, strict=False):
                print(f"{time.monotonic() - began:4.0f} s: {on_worker} (worker) and {on_broker} (broker)")
                if on_broker == "fail_over":
                    fleet.redis.add_replica()
                history.compare_with_broker(client)
                callers.allow(calls * (number + 1) // rounds)
                wait_for_calls(calls * (number + rng.uniform(0.2, 0.5)) // rounds)
                worker_fault = threads.submit(getattr(workers, on_worker))
                getattr(broker, on_broker)()
                worker_fault.result()
                injected.update([f"worker: {on_worker}", f"broker: {on_broker}"])
                wait_for_calls(calls * (number + 1) // rounds)
        finally:
            callers.allow(callers.made, is_last=True)
        for caller in running:
            caller.result()

    check_healed(fleet, workers, callers)
    history.compare_with_broker(client)
    check_nothing_is_left(fleet, workers, three_sites)
    outcomes = history.check()
    print(f"Seed {seed}, {time.monotonic() - began:.0f} s\n{dict(injected)}\n{dict(outcomes.most_common())}")
    assert (callers.made, outcomes["ok"] > calls / 3) == (calls, True)


def start_workers(fleet, sites, ledger, seed):
    profiles = {name: {"terminal": it.terminal | TERMINAL, "limits": LIMITS} for name, it in sites.items()}
    profiles["docker"]["terminal"]["docker_volumes"] = [f"{ledger}:{ledger}"]

    def pid_files():
        return [*fleet.folder.glob("*/guests/*/*/pid"), *sites["ssh"].home.glob(".*/*/guests/*/pid")]

    env = sites["docker"].env | sites["ssh"].env
    fleet.beat()
    return WorkerFaults(fleet, pid_files, seed, profiles=profiles, pool={"grace_seconds": 5}, env=env)


def check_healed(fleet, workers, callers):
    def live_workers():
        leases = fleet.redis.admin.zrangebyscore("hermes:leases", time.time() * 1000 + 3000, "+inf")
        return {lease.partition(".")[0] for lease in leases}

    eventually(lambda: live_workers() == workers.workers.keys(), "every worker to be back")
    for session in callers.sessions.values():
        assert Tools(session).sh("echo healed") == "healed"
        session.close()


def check_nothing_is_left(fleet, workers, sites):
    def leftovers():
        on_sites = [it for site in sites.values() for it in site.environments(fleet) + site.workspaces(fleet)]
        return on_sites + fleet.keys(*UNFINISHED_WORK_KEYS)

    eventually(lambda: not leftovers() or time.sleep(0.3), lambda: f"these to go: {leftovers()}", 60)
    assert [worker.stop() for worker in workers.workers.values()] == [0, 0, 0]
    assert fleet.redis.admin.eval(KEYS_THAT_NEVER_EXPIRE, 0, "hermes*") == []
    assert [worker.log for worker in fleet.workers if "hermes_tasks/" in worker.log] == [], (
        "A traceback of ours."
    )
