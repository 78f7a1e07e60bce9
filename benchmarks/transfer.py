"""Moves a large file both ways, and measures the time and the peak memory of each process on its path.

    python benchmarks/transfer.py [--site local|docker|ssh] [--megabytes 1000]

It uses the tests' services: Redis from broker_config/, and a dockerd or an sshd of its own. Linux only.
"""

import argparse
import hashlib
import logging
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hermes_tasks.protocol import process_tree
from support.every_site import SITES
from support.machine import Sleeper, open_folder
from support.services import Fleet
from support.sessions import keep_busy
from support.waiting import eventually

SAMPLE_INTERVAL = 0.25
MIB = 1024 * 1024


def kilobytes(pid, name):
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1])
    return 0


def guest_of(session):
    """Find the guest among a command's ancestors, because in a container it has another process id."""
    sleeper = Sleeper()
    call = keep_busy(session, sleeper)
    (command,) = eventually(sleeper.processes)
    guest = [it for it in command.parents() if "-I" in it.cmdline() and "-S" in it.cmdline()][-1]
    call.cancel()
    call.result()
    return guest


def measure(move, processes, guest):
    """Measure peak memory by the kernel's high-water marks. The guest's processes are added up."""

    def everyone():
        return {**processes, "guest": [it.pid for it in (guest, *guest.children(recursive=True))]}

    def sample():
        while not done.wait(SAMPLE_INTERVAL):
            for name, pids in everyone().items():
                peaks[name] = max(peaks[name], sum(kilobytes(it, "VmHWM") for it in pids))

    def cpu_seconds():
        return {
            name: sum(sum(psutil.Process(it).cpu_times()[:4]) for it in pids)
            for name, pids in everyone().items()
        }

    before, peaks, done = {}, defaultdict(int), threading.Event()
    for name, pids in everyone().items():
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the mark
        before[name] = sum(kilobytes(it, "VmRSS") for it in pids)
    cpu_before = cpu_seconds()
    sampler, began = threading.Thread(target=sample), time.perf_counter()
    sampler.start()
    try:
        size = move().size
    finally:
        seconds = time.perf_counter() - began
        done.set()
        sampler.join()
    memory = ", ".join(f"{it} {before[it] / 1024:.0f} -> {peaks[it] / 1024:.0f}" for it in before)
    cpu = ", ".join(f"{name} {it - cpu_before[name]:.1f}" for name, it in cpu_seconds().items())
    speed = f"{seconds:.1f} s, {size / seconds / 1e6:.0f} MB/s"
    return f"{speed}\n  MiB before -> peak: {memory}\n  CPU seconds: {cpu}"


def latency(session, goes_on=lambda: True):
    times = []
    while len(times) < 100 and (not times or goes_on()):
        began = time.perf_counter()
        assert session.call("read_file", {"path": "small"}).status == "ok"
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.02)
    return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms, of {len(times)}"


def latency_during(session, move, *paths):
    """Measure a call's latency during a transfer, which is stopped once there are enough samples."""
    has_begun, is_enough = threading.Event(), threading.Event()

    def progress(*_):
        has_begun.set()
        if is_enough.is_set():
            raise InterruptedError

    with ThreadPoolExecutor(1) as thread, suppress(InterruptedError):
        moving = thread.submit(move, *paths, progress=progress)
        has_begun.wait(30)
        found = latency(session, moving.running)
        is_enough.set()
        moving.result()
    return found


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--site", choices=["local", "docker", "ssh"], default="local")
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    logging.getLogger("support").setLevel(logging.ERROR)
    process_tree.adopt_orphans()
    with SITES[options.site]() as site, open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        source, back = folder / "source", folder / "back"
        with source.open("wb") as file:
            for _ in range(options.megabytes):
                file.write(os.urandom(1_000_000))
        worker, session = fleet.worker(profiles={"default": {}}), fleet.client().session("benchmark")
        session.call("write_file", {"path": "small", "content": "text"})
        processes = {
            "client": [os.getpid()],
            "Redis": [fleet.redis.process.pid],
            "worker": [worker.process.pid],
        }
        guest = guest_of(session)
        print("upload:  ", measure(lambda: session.upload(source, "big"), processes, guest))
        print("download:", measure(lambda: session.download("big", back), processes, guest))
        assert digest(source) == digest(back)
        print(f"Redis's append-only file: {fleet.redis.admin.info()['aof_current_size'] / MIB:.2f} MiB")

        print("read_file alone:", latency(session))
        print("  during an upload:", latency_during(session, session.upload, source, "big"))
        print("  during a download:", latency_during(session, session.download, "big", back))
        session.close()
        worker.stop()


if __name__ == "__main__":
    main()
