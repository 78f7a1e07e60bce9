"""A deploy under load: each worker in turn is replaced by one with other guest code, and no call fails."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from chaos.callers import Callers, finish
from chaos.history import History
from chaos.workloads import Work
from support.changed_code import changed_site, is_fixed
from support.waiting import eventually, output_until

THREADS = 4
PROFILES = {"default": {"code_execution": {"max_tool_calls": 1000}}}
# These print numbered lines until the deploy is over, so they outlast every grace period.
COMMAND = """echo {token} >> {ledger}
for ((i = 1; ; i++)); do echo "line $i"; [ -e {done} ] && break; sleep .2; done; echo $i > {done}.{token}"""
PROGRAM = """
import itertools, os
terminal("echo {token} >> {ledger}; echo {token}.1 >> {ledger}")
print("line 1", flush=True)
for number in itertools.count(2):
    result = terminal(f"echo {token}.{{number}} >> {ledger}; sleep .3; echo line {{number}}")
    print(result["output"], flush=True)
    if os.path.exists("{done}"):
        break
open("{done}.{token}", "w").write(str(number))
"""


def start_long_call(session, tool, history, done):
    entry = history.begin()
    name, template = ("command", COMMAND) if tool == "terminal" else ("code", PROGRAM)
    entry.work = Work(tool, {name: template.format(token=entry.token, ledger=history.ledger, done=done)})
    entry.call = session.submit(tool, entry.work.arguments)
    output_until(entry.call, "line 1")
    return entry


def finish_long_call(entry, done):
    finish(entry)
    assert entry.outcome == "ok", entry
    lines, tool = int(done.with_suffix(f".{entry.token}").read_text()), entry.work.tool
    entry.work = Work(tool, entry.work.arguments, lines, nested_calls=lines if tool == "execute_code" else 0)


# Where workers share a disk, the first has a grace period that the test would not sit through.
@pytest.mark.parametrize(
    "workers",
    [{"a": ("state", 600), "b": ("state", 1)}, {"a": ("state-a", 1), "b": ("state-b", 1)}],
    ids=["one disk", "a disk each"],
)
def test_a_rolling_restart_fails_no_call(fleet, workers):
    def start(name, site=None):
        state, grace = workers[name]
        pool = {"backends": ["local"], "grace_seconds": grace}
        return fleet.start_worker(name, state=state, pool=pool, profiles=PROFILES, site=site)

    old = {name: start(name) for name in workers}
    new_version, history, done = changed_site(fleet), History(fleet.folder / "ledger"), fleet.folder / "done"
    for worker in old.values():
        worker.ready()
    client, long_calls = fleet.client(), []
    callers = Callers(client, ["default"], history, slow_share=0.3, interferes=False)
    sessions = list(callers.sessions.values())
    # The calls of a new session go to either worker, so open sessions until both have some.
    while {next(it.call.events()).worker for it in long_calls} != workers.keys():
        sessions.append(client.session(f"long-{len(sessions)}"))
        long_calls += [
            start_long_call(sessions[-1], it, history, done) for it in ("terminal", "execute_code")
        ]

    def wait_for_more_calls():
        count = callers.made + 2 * THREADS
        eventually(lambda: callers.made >= count or any(it.done() for it in running), "more calls")

    callers.allow(math.inf)
    with ThreadPoolExecutor(THREADS) as threads:
        running = [threads.submit(callers.run, number) for number in range(THREADS)]
        try:
            for name, worker in old.items():
                wait_for_more_calls()
                assert worker.stop() == 0
                start(name, new_version).ready()
            wait_for_more_calls()
        finally:
            callers.allow(0, is_last=True)
            done.touch()
    for caller in running:
        caller.result()
    for entry in long_calls:
        finish_long_call(entry, done)

    assert history.check().keys() == {"ok"}, [it for it in history.entries if it.outcome != "ok"]
    assert all(is_fixed(session) for session in sessions)
    assert [worker.log for worker in fleet.workers if "Traceback" in worker.log] == []
