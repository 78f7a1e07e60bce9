"""What a finished call costs in Redis: the growth of its used_memory, with the audit and all bookkeeping."""

import argparse
import sys
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path

import redis
from services import Fleet

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.storage import build_log, noise


def cases(count):
    """Yield each case: its name, the files to write first, and the calls to make."""
    texts = (it.read_text() for it in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    heads = ["".join(it.splitlines(True)[:500]) for it in texts if it.count("\n") >= 500][:count]
    reads = [("read_file", {"path": str(number), "limit": 500}) for number in range(len(heads))]

    def commands(command, times=count):
        return [("terminal", {"command": command})] * times

    yield "A command with no output", {}, commands("true", 5 * count)
    yield "A read of 4 KB", {str(number): it[:4096] for number, it in enumerate(heads)}, 5 * reads
    yield "A read of 500 lines", {str(number): it for number, it in enumerate(heads)}, reads
    yield "50 KB of build output", {"f": build_log()}, commands("cat f")
    yield "50 KB of random base64", {"f": noise()}, commands("cat f")
    yield "1.1 MB of zero bytes", {}, commands("head -c 1100000 /dev/zero", 10)
    yield "1.1 MB of random bytes", {}, commands("head -c 1100000 /dev/urandom", 10)


def stored_bytes(server):
    time.sleep(2)  # Redis counts its clients' buffers once a second
    memory = server.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100)
    with ExitStack() as stack:
        fleet = Fleet(stack)
        server = stack.enter_context(redis.Redis.from_url(fleet.server))
        for name, files, calls in cases(parser.parse_args().calls):
            folder = fleet.folder / name
            folder.mkdir()
            for path, content in files.items():
                (folder / path).write_text(content)
            session = fleet.session(cwd=str(folder))
            for call in calls[:3]:  # Redis also keeps each script that it is sent
                session.call(*call)
            before = stored_bytes(server)
            for call in calls:
                result = session.call(*call)
                assert result.status == "ok", result
            print(f"{name:28}{(stored_bytes(server) - before) / len(calls) / 1000:8.1f} KB", flush=True)


if __name__ == "__main__":
    main()
