"""Runs costly calls, many at once, beside a quiet session, and measures what they do to the worker.

    python benchmarks/neighbours.py [--calls 32] [--together] [--json] [INPUT ...]

Each input of `hostile_inputs.py` gets a new worker with default settings, and each call its own session.
A heartbeat is due a second after the last that Redis saw. `late` is the longest wait past that, and `busy`
the most CPU time that the worker used in such a wait, which other load on the machine does not inflate.
It needs Linux, and exits with 1 if any input is past a bound.
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import hostile_answers
from hostile_inputs import INPUTS
from services import Fleet
from watching import outcome, watching

from hermes_tasks import Client

MAX_MEGABYTES = 250
MAX_LATE_SECONDS = 1
CALL_TIMEOUT = 900
ANSWERS = hostile_answers.__file__
SOURCES = {
    "plugin": {"plugins": {"large": {"path": ANSWERS}}},
    "mcp": {"mcp_servers": {"large": {"command": sys.executable, "args": [ANSWERS]}}},
}


def gateway_answer(kind: str, padding: list | None = None):
    """Answers with a large value."""
    return hostile_answers.make(kind)


def run(session, given, arguments, folder):
    if given.tool == "upload":
        session.upload(folder / "large")
    elif given.tool == "download":
        session.download("large", folder / f"copy-{session.id}")
    else:
        return outcome(session.call(given.tool, arguments, timeout=CALL_TIMEOUT))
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
                # A client each, or threads that are busy encoding would keep each other from its connections.
                client = stack.enter_context(Client(f"{fleet.server}/0"))
                session = client.session(str(len(jobs)), gateway_tools=tools, on_approval=approve_tools)
                sessions.callback(session.close)
                if given.tool not in ("tool_call", "run_code"):
                    assert outcome(session.call("terminal", {"command": given.setup or "true"})) == "ok"
                jobs.append((name, (session, given, arguments, fleet.folder)))
        with watching(fleet) as figures, ThreadPoolExecutor(len(jobs)) as threads:
            began = time.monotonic()
            running = [(name, threads.submit(run, *job)) for name, job in jobs]
            while wait([it for _, it in running], 1).not_done:
                if fleet.worker.poll() is not None:  # another ends the calls that are left
                    fleet.worker = fleet.start_service(*fleet.worker.args[3:-2])
            outcomes = [(name, it.result()) for name, it in running]
            seconds = time.monotonic() - began
    return {
        "input": " ".join(names),
        "seconds": round(seconds, 1),
        **figures,
        "wrong": Counter(f"{name}: {it}" for name, it in outcomes if it not in INPUTS[name].ends),
    }


def approve_tools(request):
    return "deny" if request.tool == "terminal" else "once"


def is_within_bounds(row):
    is_unharmed = not row["reaped"] and set(row["quiet"]) == {"ok"} and not row["wrong"]
    return is_unharmed and row["megabytes"] < MAX_MEGABYTES and row["busy"] < MAX_LATE_SECONDS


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
        if not is_within_bounds(row):
            line += f"   OVER {trouble}"
        print(json.dumps(row) if options.json else line)
        sys.stdout.flush()
    sys.exit(not all(map(is_within_bounds, rows)))


if __name__ == "__main__":
    main()
