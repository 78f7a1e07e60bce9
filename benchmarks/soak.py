"""Makes many calls of every kind, and fails if the worker's or the client's use of anything keeps growing."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import redis
from services import Fleet

CALLERS, STRETCHES, CALLS_IN_A_SESSION = 8, 10, 250
SETTLED_AFTER = 2
MAX_GROWTH = {"MB": 3, "threads": 4, "descriptors": 4}
FILE = "".join(f"{number:063}\n" for number in range(64))


def converse(client, name):
    """Of each hundred calls, 10 write, 10 are commands, 2 are programs, 1 is cancelled and the rest read."""
    session = client.session(name)
    for turn in range(CALLS_IN_A_SESSION):
        if turn % 10 == 0:
            is_right = session.call("write_file", {"path": "f", "content": FILE}).status == "ok"
        elif turn % 10 == 1:
            call = session.submit("terminal", {"command": f"echo {turn}"}, idempotency_key=str(turn))
            is_right = list(call.events())[-1].result.value["output"] == str(turn)
        elif turn % 50 == 2:
            code = "print(read_file('f')['total_lines'])"
            is_right = session.call("execute_code", {"code": code}).value["output"] == "64\n"
        elif turn % 100 == 3:
            call = session.submit("terminal", {"command": "sleep 60"})
            is_right = call.cancel() and call.result().status == "cancelled"
        else:
            is_right = session.call("read_file", {"path": "f"}).value["total_lines"] == 64
        if not is_right:
            raise AssertionError(f"Call {turn} of session {name} gave a wrong result.")
    session.close()


def use_of(process):
    return {
        "MB": round(process.memory_info().rss / 1e6, 1),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    sessions = max(1, parser.parse_args().calls // STRETCHES // CALLS_IN_A_SESSION)
    samples, began = [], time.monotonic()
    print("  calls seconds | worker MB, threads, descriptors | client MB, threads, descriptors | Redis MB")
    with ExitStack() as stack:
        fleet = Fleet(stack)
        fleet.start_service("beat")
        threads = stack.enter_context(ThreadPoolExecutor(CALLERS))
        server = stack.enter_context(redis.Redis.from_url(fleet.server))
        processes = {"worker": psutil.Process(fleet.worker.pid), "client": psutil.Process()}
        for stretch in range(1, STRETCHES + 1):
            names = [f"{stretch}-{number}" for number in range(sessions)]
            list(threads.map(converse, [fleet.client] * sessions, names))
            samples.append({name: use_of(process) for name, process in processes.items()})
            cells = ["{:9} {:8} {:12}".format(*use.values()) for use in samples[-1].values()]
            progress = f"{stretch * sessions * CALLS_IN_A_SESSION:7} {time.monotonic() - began:7.0f}"
            print(progress, *cells, f"{server.info()['used_memory'] / 1e6:8.0f}", sep=" | ", flush=True)
    grown = [
        f"the {name}'s {what}"
        for name, use in samples[-1].items()
        for what, most in MAX_GROWTH.items()
        if use[what] - samples[SETTLED_AFTER - 1][name][what] > most
    ]
    sys.exit(f"These have grown: {', '.join(grown)}." if grown else 0)


if __name__ == "__main__":
    main()
