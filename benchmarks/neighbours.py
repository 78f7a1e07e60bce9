"""Runs costly calls, many at once, beside a quiet session, and measures what they do to the worker.

    python benchmarks/neighbours.py [--calls 32] [--json] [INPUT ...]

Each input of `hostile_inputs.py` gets a new worker with default settings, and each call its own session.
A heartbeat is due a second after the last that Redis saw. `late` is the longest wait past that, and `busy`
the most CPU time that the worker used in such a wait, which other load on the machine does not inflate.
It needs Linux, and exits with 1 if any input is past a bound.
"""

import argparse
import json
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import hostile_answers
import psutil
import redis
from hostile_inputs import INPUTS
from services import Fleet

MOST_MEGABYTES = 250
MOST_LATE_SECONDS = 1
KILLED_AT_MEGABYTES = 1500
"""So that a worker without bounds cannot exhaust the machine."""
CALL_SECONDS = 900
ANSWERS = hostile_answers.__file__
SOURCES = {
    "plugin": {"plugins": {"large": {"path": ANSWERS}}},
    "mcp": {"mcp_servers": {"large": {"command": sys.executable, "args": [ANSWERS]}}},
}


class Watch:
    """Follows a worker's memory and heartbeats, and keeps a quiet session calling, until it is left."""

    def __init__(self, fleet, session):
        self.megabytes = self.late = self.busy = self.slowest_quiet = 0
        self.is_reaped = False
        self.quiet = Counter()
        self._fleet = fleet
        self._worker = psutil.Process(fleet.worker.pid)
        self._redis = redis.Redis.from_url(fleet.server)
        self._session = session
        self._session.call("terminal", {"command": "true"})
        self._done = threading.Event()
        self._threads = ThreadPoolExecutor()

    def __enter__(self):
        self._work = [self._threads.submit(it) for it in (self._follow, self._call_quietly)]
        return self

    def __exit__(self, *_):
        self._done.set()
        for work in self._work:
            work.result()

    def _follow(self):
        ((lease, lapses_at),) = self._redis.zrange("hermes:leases", 0, -1, withscores=True)
        seen_at, cpu_when_due = time.monotonic(), None
        while not self._done.wait(0.02):
            status = Path(f"/proc/{self._worker.pid}/status").read_text()
            self.megabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
            if self.megabytes > KILLED_AT_MEGABYTES:
                self._worker.kill()
                # Another ends the calls that are left, and closes the sessions.
                self._fleet.start_service(*self._fleet.worker.args[3:-2])
                return
            score, cpu = self._redis.zscore("hermes:leases", lease), sum(self._worker.cpu_times()[:2])
            if cpu_when_due is None and time.monotonic() > seen_at + 1:
                cpu_when_due = cpu
            self.busy = max(self.busy, cpu - (cpu_when_due or cpu))
            if score is None:
                self.is_reaped, self.late = True, max(self.late, time.monotonic() - seen_at - 1)
            elif score != lapses_at:
                self.late = max(self.late, (score - lapses_at) / 1000 - 1)
                lapses_at, seen_at, cpu_when_due = score, time.monotonic(), None

    def _call_quietly(self):
        while not self._done.wait(0.2) or not self.quiet:
            began = time.monotonic()
            self.quiet[ending(self._session.call("terminal", {"command": "echo quiet"}, timeout=60))] += 1
            self.slowest_quiet = max(self.slowest_quiet, time.monotonic() - began)


def ending(result):
    return result.error.code if result.error else result.status


def gateway_answer(kind: str, padding: list | None = None):
    """Answers with a large value."""
    return hostile_answers.make(kind)


def run(session, given, arguments, folder):
    if given.tool == "upload":
        session.upload(folder / "large")
    elif given.tool == "download":
        session.download("large", folder / f"copy-{session.id}")
    else:
        return ending(session.call(given.tool, arguments, timeout=CALL_SECONDS))
    return "ok"


def measure(names, calls):
    """Runs the inputs on one worker, all at once, and each `calls` times."""
    with ExitStack() as stack, ExitStack() as sessions:
        # The gigabyte is for the arguments that wait in Redis, of which the default admits only sixteen.
        profile = {"limits": {"argument_megabytes": 1024}}
        for source, settings in SOURCES.items():
            if any(name.startswith(source) for name in names):
                profile |= settings
        fleet = Fleet(stack, {"default": profile})
        with (fleet.folder / "large").open("wb") as file:
            file.truncate(20_000_000)
        jobs = []
        for name in names:
            given, tools = INPUTS[name], [gateway_answer] if name.startswith("gateway") else None
            arguments = given.arguments()
            for _ in range(calls):
                session = fleet.client.session(str(len(jobs)), gateway_tools=tools, on_approval=approve_tools)
                sessions.callback(session.close)
                assert ending(session.call("terminal", {"command": given.setup or "true"})) == "ok"
                jobs.append((name, (session, given, arguments, fleet.folder)))
        quiet = fleet.client.session("quiet")
        sessions.callback(quiet.close)
        began = time.monotonic()
        with Watch(fleet, quiet) as watch, ThreadPoolExecutor(len(jobs)) as threads:
            running = [(name, threads.submit(run, *job)) for name, job in jobs]
            endings = [(name, it.result()) for name, it in running]
            seconds = time.monotonic() - began
            time.sleep(1.2)  # for the heartbeat that was due meanwhile
    return {
        "input": " ".join(names),
        "megabytes": round(watch.megabytes),
        "late": round(watch.late, 2),
        "busy": round(watch.busy, 2),
        "reaped": watch.is_reaped,
        "seconds": round(seconds, 1),
        "slowest_quiet": round(watch.slowest_quiet, 1),
        "quiet": watch.quiet,
        "wrong": Counter(f"{name}: {it}" for name, it in endings if it not in INPUTS[name].ends),
    }


def approve_tools(request):
    return "deny" if request.tool == "terminal" else "once"


def is_within_bounds(row):
    is_unharmed = not row["reaped"] and set(row["quiet"]) == {"ok"} and not row["wrong"]
    return is_unharmed and row["megabytes"] < MOST_MEGABYTES and row["busy"] < MOST_LATE_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"of: {', '.join(INPUTS)}")
    parser.add_argument("--calls", type=int, default=32, help="of each input")
    parser.add_argument("--together", action="store_true", help="run all the inputs on one worker at once")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    names, rows = options.inputs or list(INPUTS), []
    if unknown := set(names) - set(INPUTS):
        parser.error(f"there is no input {', '.join(unknown)}")
    for group in [names] if options.together else [[it] for it in names]:
        rows.append(row := measure(group, options.calls))
        line = (
            "{input:20} {megabytes:5} MB   late {late:5.2f} s   busy {busy:5.2f} s   took {seconds:5.1f} s   "
            "slowest quiet call {slowest_quiet:4.1f} s"
        ).format(**row)
        trouble = {"reaped": row["reaped"], "quiet": dict(row["quiet"]), **row["wrong"]}
        print(json.dumps(row) if options.json else line + f"   OVER {trouble}" * (not is_within_bounds(row)))
        sys.stdout.flush()
    sys.exit(not all(map(is_within_bounds, rows)))


if __name__ == "__main__":
    main()
