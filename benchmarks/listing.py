"""What listing sessions costs in CPU time and in Redis's memory, at two sizes of fleet."""

import argparse
import time
from contextlib import ExitStack

import redis
from services import Fleet

SESSIONS_PER_USER = 10


def measure(server, work, repeats=1):
    """Return what `work` returns, and the CPU milliseconds that one run takes in the client and in Redis."""

    def read_clocks():
        cpu = server.info("cpu")
        return time.process_time(), cpu["used_cpu_user"] + cpu["used_cpu_sys"]

    before = read_clocks()
    for _ in range(repeats):
        value = work()
    return value, *((end - start) * 1000 / repeats for start, end in zip(before, read_clocks(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=100_000)
    total = parser.parse_args().sessions
    with ExitStack() as stack:
        fleet = Fleet(stack)
        client, server = fleet.client, stack.enter_context(redis.Redis.from_url(fleet.server))
        client.session("first").delete()
        empty_bytes = server.info("memory")["used_memory"]

        def count(**labels):
            return sum(1 for _ in client.sessions(labels=labels))

        for start, end in ((0, total // 10), (total // 10, total)):
            for number in range(start, end):
                labels = {"user": f"u{number // SESSIONS_PER_USER}", "plan": "free"}
                client.session(f"chat-{number}", labels=labels).close()
            each = (server.info("memory")["used_memory"] - empty_bytes) / end
            print(f"{end:,} closed sessions with two labels, of {each:.0f} bytes each")
            for name, work, expected, repeats in (
                ("One user's sessions", lambda: count(user="u7", plan="free"), SESSIONS_PER_USER, 200),
                ("The first page", lambda: next(client.sessions()).id, f"chat-{end - 1}", 50),
                ("All sessions", count, end, 1),
            ):
                value, client_ms, redis_ms = measure(server, work, repeats)
                assert value == expected, value
                print(f"  {name:22} client {client_ms:8.2f} ms   Redis {redis_ms:8.2f} ms", flush=True)


if __name__ == "__main__":
    main()
