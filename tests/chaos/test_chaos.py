"""A seeded mix of faults against three workers on three backends. `make chaos` runs a long one."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from chaos.callers import Callers
from chaos.faults import BrokerFaults, WorkerFaults, shuffled_cycles
from chaos.history import History
from hermes_tasks import BrokerUnavailableError
from hermes_tasks.common.timings import TIMINGS
from support.brokers import KEYS_THAT_NEVER_EXPIRE, Replicated
from support.sessions import Tools
from support.waiting import eventually

THREADS = 12
EXPECTED_ERRORS = ("cancelled", "timeout", "overloaded", "broker_reset")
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


@pytest.mark.timeout(3600)
def test_every_call_ends_once_and_starts_at_most_once(three_sites, start_fleet, pytestconfig):
    calls, rounds, seed = (pytestconfig.getoption(f"chaos_{it}") for it in ("calls", "rounds", "seed"))
    run = Run(start_fleet(broker=Replicated), three_sites, seed, slow_share=0.04)
    broker, rng = BrokerFaults(run.fleet, run.history, seed), random.Random(seed)
    pairs = zip(shuffled_cycles(run.workers.KINDS, rng), shuffled_cycles(broker.KINDS, rng), strict=False)

    with run.calling() as threads:
        for number, (on_worker, on_broker) in zip(range(rounds), pairs, strict=False):
            print(f"{time.strftime('%T')}: {on_worker} (worker) and {on_broker} (broker)")
            if on_broker == "fail_over":
                run.fleet.redis.add_replica()
            run.history.compare_with_broker(run.client)
            run.callers.allow(calls * (number + 1) // rounds)
            run.wait_for_calls(calls * (number + rng.uniform(0.2, 0.5)) // rounds)
            worker_fault = threads.submit(getattr(run.workers, on_worker))
            getattr(broker, on_broker)()
            worker_fault.result()
            run.wait_for_calls(calls * (number + 1) // rounds)

    outcomes = run.check()
    assert (run.callers.made, outcomes["ok"] > calls / 3) == (calls, True)


@pytest.mark.timeout(3600)
@pytest.mark.usefixtures("short_leases")
def test_no_fault_of_a_worker_loses_a_call(three_sites, start_fleet, pytestconfig):
    rounds, seed = (pytestconfig.getoption(f"chaos_{it}") for it in ("worker_rounds", "seed"))
    run = Run(start_fleet(), three_sites, seed, slow_share=0.6)
    kinds = shuffled_cycles(run.workers.RECOVERABLE_KINDS, random.Random(seed))

    with run.calling():
        run.callers.allow(math.inf)
        # A fault can miss every running call, so go on until some have been taken over.
        for number, kind in zip(range(rounds + 10), kinds, strict=False):
            run.wait_for_calls(run.callers.made + 2 * THREADS)
            if number >= rounds and run.history.count_takeovers().keys() >= {"terminal", "execute_code"}:
                break
            print(f"{time.strftime('%T')}: {kind}")
            getattr(run.workers, kind)()

    assert [it for it in run.check() if it.startswith("lost")] == []
    assert run.history.count_takeovers().keys() >= {"terminal", "execute_code"}


class Run:
    """Three workers, and the callers that keep them busy."""

    def __init__(self, fleet, sites, seed, slow_share):
        self.fleet, self.history = fleet, History(fleet.folder / "ledger")
        self.workers, self.client = start_workers(fleet, sites, self.history, seed), fleet.client()
        self.callers = Callers(self.client, sites, self.history, slow_share=slow_share)
        self.workers.provoke_start = self._close_a_session
        self._sites, self._seed, self._began = sites, seed, time.monotonic()
        self._rng, self._running = random.Random(seed), []

    @contextmanager
    def calling(self):
        """Run the callers. Yield a pool that has one more thread."""
        with ThreadPoolExecutor(THREADS + 1) as threads:
            self._running = [threads.submit(self.callers.run, f"{self._seed} {it}") for it in range(THREADS)]
            try:
                yield threads
            finally:
                self.callers.allow(0, is_last=True)
        for caller in self._running:
            caller.result()

    def wait_for_calls(self, count):
        eventually(lambda: self.callers.made >= count or any(it.done() for it in self._running), "calls", 180)

    def check(self):
        """Check the fleet and every call, and return how many calls had each outcome."""
        check_healed(self.fleet, self.workers, self.callers)
        self.history.compare_with_broker(self.client)
        outcomes, takeovers = self.history.check(), self.history.count_takeovers()
        check_nothing_is_left(self.fleet, self.workers, self._sites)
        print(f"Seed {self._seed}, {time.monotonic() - self._began:.0f} s\n{dict(outcomes.most_common())}")
        print(f"Succeeded on another worker than they started on: {dict(takeovers)}")
        for entry in self.history.entries:
            if entry.result and entry.result.error and entry.result.error.code not in EXPECTED_ERRORS:
                print(time.strftime("%T", time.localtime(entry.ended)), entry.result.error)
        return outcomes

    def _close_a_session(self):
        with suppress(BrokerUnavailableError):
            self.callers.close(self._rng.choice(list(self.callers.sessions)))


def start_workers(fleet, sites, history, seed):
    ledger = history.ledger
    profiles = {name: {"terminal": it.terminal | TERMINAL, "limits": LIMITS} for name, it in sites.items()}
    profiles["docker"]["terminal"]["docker_volumes"] = [f"{ledger}:{ledger}"]

    def pid_files():
        return [*fleet.folder.glob("*/guests/*/*/pid"), *sites["ssh"].home.glob(".*/*/guests/*/pid")]

    env = sites["docker"].env | sites["ssh"].env
    fleet.beat()
    return WorkerFaults(
        fleet, history, pid_files, seed, profiles=profiles, pool={"grace_seconds": 5}, env=env
    )


def check_healed(fleet, workers, callers):
    def live_workers():
        leases = fleet.redis.admin.zrangebyscore(
            "hermes:leases", (time.time() + 0.6 * TIMINGS.lease) * 1000, "+inf"
        )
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
