"""Times uploads and downloads beside those of a past release, and fails if a target is missed.

    python benchmarks/beside_release.py [--release 3d85525] [--site local] [--megabytes 500] [--rounds 3]

Each version has its own Redis, worker and client, and they take turns. The release comes from the
repository's history. Linux only.
"""

import argparse
import filecmp
import json
import logging
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hermes_tasks.protocol import process_tree
from support.every_site import SITES
from support.machine import open_folder
from support.services import Fleet, clean_environment
from upgrade.releases import RELEASES, Release, UpgradedFleet

MIN_SPEEDUP = 3
MAX_GUEST_SECONDS_PER_GB = 4
PROFILES = {"default": {}}
CLIENT = """
import json, sys, time, hermes_tasks
with hermes_tasks.Client() as client:
    session = client.session("benchmark")
    for line in sys.stdin:
        direction, *paths = json.loads(line)
        began = time.perf_counter()
        getattr(session, direction)(*paths)
        print(time.perf_counter() - began, flush=True)
    session.close()
"""


def cpu_seconds(*processes):
    return sum(sum(it.cpu_times()[:4]) for it in processes)


class Version:
    """One version's fleet, and a client in a process of its own."""

    def __init__(self, fleet, worker, python):
        self.fleet, self.worker = fleet, worker
        self.client = subprocess.Popen(
            [*python, "-c", CLIENT],
            env=clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def move(self, direction, source, destination):
        print(json.dumps([direction, str(source), str(destination)]), file=self.client.stdin, flush=True)
        return float(self.client.stdout.readline())

    def measure(self, direction, source, destination, gigabytes):
        """Return the speed in MB/s, and each process's CPU seconds for a GB."""
        before = self._cpu_seconds()
        seconds = self.move(direction, source, destination)
        spent = {name: (it - before[name]) / gigabytes for name, it in self._cpu_seconds().items()}
        return {"MB/s": 1000 * gigabytes / seconds, **spent}

    def close(self):
        self.client.communicate()
        self.worker.stop()

    def _cpu_seconds(self):
        (pid_file,) = self.fleet.folder.glob("*/guests/*/*/pid")
        guest = psutil.Process(int(pid_file.read_text().split()[0]))
        return {
            "client": cpu_seconds(psutil.Process(self.client.pid)),
            "Redis": cpu_seconds(psutil.Process(self.fleet.redis.process.pid)),
            "worker": cpu_seconds(psutil.Process(self.worker.process.pid)),
            "guest": cpu_seconds(guest, *guest.children(recursive=True)),
        }


def start_versions(stack, commit, site):
    release = Release(commit, stack.enter_context(open_folder()))
    old = stack.enter_context(closing(UpgradedFleet(release, stack.enter_context(open_folder()), site)))
    new = stack.enter_context(closing(Fleet(stack.enter_context(open_folder()), site)))
    versions = {
        commit: Version(old, old.start_old_worker(profiles=PROFILES).ready(), release.python),
        "current": Version(new, new.worker(profiles=PROFILES), [sys.executable]),
    }
    return {name: stack.enter_context(closing(it)) for name, it in versions.items()}


def run_rounds(versions, folder, megabytes, rounds):
    source, back = folder / "source", folder / "back"
    source.touch()
    for version in versions.values():
        version.move("upload", source, "big")  # starts the environment
    with source.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(1_000_000))
    samples = defaultdict(list)
    for number in range(rounds):
        for name, version in versions.items():
            # A new name, because replacing a file waits for the disk.
            for direction, *paths in [("upload", source, f"big{number}"), ("download", f"big{number}", back)]:
                samples[direction, name].append(version.measure(direction, *paths, megabytes / 1000))
            assert filecmp.cmp(source, back, shallow=False)
            back.unlink()
            next(version.fleet.folder.glob(f"*/workspaces/*/*/big{number}")).unlink()
    return {
        key: {column: statistics.median(it[column] for it in rows) for column in rows[0]}
        for key, rows in samples.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--release", default=RELEASES[1])
    parser.add_argument("--site", choices=["local", "confined"], default="local")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("support").setLevel(logging.ERROR)
    process_tree.adopt_orphans()
    with SITES[options.site]() as site, open_folder() as folder, ExitStack() as stack:
        versions = start_versions(stack, options.release, site)
        medians = run_rounds(versions, folder, options.megabytes, options.rounds)

    print("Medians. The columns after MB/s are CPU seconds for a GB.")
    for (direction, name), row in sorted(medians.items()):
        print(f"{direction:9}{name:9}", "  ".join(f"{column} {it:6.1f}" for column, it in row.items()))
    is_met = True
    for direction in ("upload", "download"):
        current = medians[direction, "current"]
        speedup = current["MB/s"] / medians[direction, options.release]["MB/s"]
        is_met &= speedup >= MIN_SPEEDUP and current["guest"] <= MAX_GUEST_SECONDS_PER_GB
        print(
            f"{direction}: {speedup:.1f} times as fast (target {MIN_SPEEDUP}), "
            f"{current['guest']:.1f} s in the guest (target {MAX_GUEST_SECONDS_PER_GB})"
        )
    sys.exit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
