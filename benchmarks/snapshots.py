"""Times snapshots and restores of a real workspace beside git and restic, and measures their peak memory.

    python benchmarks/snapshots.py [--turns 3] [--ten-times] [--workspace FOLDER]

The workspace has a virtual environment, `node_modules` and a git clone, so building it needs pip, npm and
their registries. `--workspace` keeps it for the next run. The session runs on `local` with default settings,
and the store is the worker's own folder. Linux only.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from services import Fleet
from timing import HEADING, Row, check, timed

PYTHON_PACKAGES = [
    "django==5.1.4",
    "requests==2.32.3",
    "numpy==2.1.3",
    "pytest==8.3.4",
    "lxml==5.3.0",
    "pillow==11.0.0",
    "cryptography==44.0.0",
]
NODE_PACKAGES = ["typescript@5.7.2", "eslint@8.57.1", "webpack@5.97.1", "lodash@4.17.21", "rxjs@7.8.1"]
EDITS = 10
SAMPLE_INTERVAL = 0.02
MAX_MEMORY_GROWTH = 1.5
"""Memory counts as flat if ten times the files take at most this many times as much."""


def run(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def build_workspace(folder):
    if (folder / "clone").exists():
        return
    folder.mkdir(exist_ok=True)
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *PYTHON_PACKAGES)
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder, *NODE_PACKAGES)
    run("git", "clone", "--no-local", Path(__file__).parents[1], folder / "clone")


def list_files(folder):
    return sorted(it for it in folder.rglob("*") if it.is_file() and not it.is_symlink())


def edit(folder):
    for path in sorted((folder / "clone/hermes_tasks").rglob("*.py"))[:EDITS]:
        with path.open("a") as file:
            file.write("# An edit.\n")


def timed_alone(work, *arguments):
    """Time work after earlier writes have reached the disk, so that it does not pay for them."""
    os.sync()
    return timed(work, *arguments) / 1000


class Workspace:
    """A session in a profile of its own, so that nothing of its files is stored yet."""

    def __init__(self, fleet, profile):
        self.session = fleet.session(profile=profile)
        self.empty = self.session.snapshot()
        self.session.write_bytes(profile, b"")
        (marker,) = fleet.folder.glob(f"state/workspaces/*/*/{profile}")
        marker.unlink()
        self.folder = marker.parent


def time_ours(fleet, profile, source):
    workspace = Workspace(fleet, profile)
    session, folder = workspace.session, workspace.folder
    run("cp", "-a", f"{source}/.", folder)
    times = {"first": timed_alone(session.snapshot, "first")}
    edit(folder)
    times["edited"] = timed_alone(session.snapshot, "edited")
    check(len(session.changes("first").modified) == EDITS, "the changes")
    times["undo"] = timed_alone(session.restore, "first")
    session.restore(workspace.empty)
    check(not any(folder.iterdir()), "the empty workspace")
    times["restore"] = timed_alone(session.restore, "first")
    run("diff", "-r", "--no-dereference", source, folder)
    session.delete()
    return times


def time_git(source, scratch):
    """git takes the nested clone as one pointer, so it has less to do than the others."""
    variables = os.environ | {"GIT_DIR": str(scratch / "git"), "GIT_CONFIG_GLOBAL": os.devnull}
    options = ["-c", "user.name=benchmark", "-c", "user.email=", "-c", "gc.auto=0"]

    def git(folder, *commands):
        for command in commands:
            run("git", *options, f"--work-tree={folder}", *command.split(), cwd=folder, env=variables)

    (scratch / "checkout").mkdir()
    git(source, "init")
    return {
        "first": timed_alone(git, source, "add -Af", "commit -qm first"),
        "restore": timed_alone(git, scratch / "checkout", "checkout -qf HEAD -- ."),
    }


def time_restic(source, scratch):
    variables = os.environ | {"RESTIC_PASSWORD": "benchmark", "RESTIC_CACHE_DIR": str(scratch / "cache")}

    def restic(*arguments):
        run("restic", "--quiet", "--repo", scratch / "restic", *arguments, env=variables)

    run("cp", "-a", source, folder := scratch / "files")
    restic("init")
    times = {"first": timed_alone(restic, "backup", folder)}
    edit(folder)
    return times | {"edited": timed_alone(restic, "backup", folder)}


def compare_times(fleet, source, turns):
    samples = defaultdict(list)
    for turn in range(turns):
        with tempfile.TemporaryDirectory() as scratch:
            measured = {
                "ours": time_ours(fleet, f"turn-{turn}", source),
                "git": time_git(source, Path(scratch)),
                "restic": time_restic(source, Path(scratch)),
            }
        for who, times in measured.items():
            for work, seconds in times.items():
                samples[who, work].append(seconds)
    median = {key: statistics.median(values) for key, values in samples.items()}
    print(f"Undoing {EDITS} edits: {median['ours', 'undo']:.2f} s")
    print(f"restic's first backup: {median['restic', 'first']:.2f} s")
    compared = [
        ("A first snapshot, and git add -Af with a commit", "first", "git", 1),
        ("A full restore, and git checkout", "restore", "git", 1),
        (f"A snapshot after {EDITS} edits, and restic", "edited", "restic", 0.25),
    ]
    return [Row(it, median["ours", work], median[peer, work], "s", most) for it, work, peer, most in compared]


@contextmanager
def peak_memory(worker, state_folder):
    """Yield the peak resident memory of the worker, and of its largest child and guest process, in MiB."""
    peaks, done = defaultdict(float), threading.Event()

    def sample():
        guests = [int(it.read_text().split()[0]) for it in state_folder.glob("guests/*/*/pid")]
        kinds = {it.pid: "child" for it in psutil.Process(worker.pid).children(recursive=True)}
        for pid in guests:
            kinds |= {it.pid: "guest" for it in (psutil.Process(pid), *psutil.Process(pid).children(True))}
        for pid, kind in (kinds | {worker.pid: "worker"}).items():
            with suppress(OSError, IndexError):
                kilobytes = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
                peaks[kind] = max(peaks[kind], kilobytes / 1024)

    def keep_sampling():
        while not done.wait(SAMPLE_INTERVAL):
            with suppress(psutil.Error, OSError):
                sample()

    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # resets the mark
    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()


def measure_memory(fleet, source, copies):
    workspace, files = Workspace(fleet, f"memory-{copies}"), list_files(source)
    for number in range(copies):
        run("cp", "-a", source, copy := workspace.folder / str(number))
        for path in files if number else []:  # equal files would be stored only once
            with suppress(PermissionError), (copy / path.relative_to(source)).open("a") as file:
                file.write(f"\n{number}")
    with peak_memory(fleet.worker, fleet.folder / "state") as peaks:
        snapshot = workspace.session.snapshot()
        check(not workspace.session.changes(snapshot), "the changes")
        workspace.session.restore(workspace.empty)
        workspace.session.restore(snapshot)
    workspace.session.delete()
    print(f"Peak MiB at {copies}x:", ", ".join(f"{kind} {size:.0f}" for kind, size in sorted(peaks.items())))
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--turns", type=int, default=3, help="how many times to measure each time")
    parser.add_argument(
        "--ten-times", action="store_true", help="also measure memory with ten times the files"
    )
    parser.add_argument("--workspace", type=Path, help="where to build the workspace, or where it was built")
    options = parser.parse_args()
    for program in ("git", "restic", "npm"):
        if not shutil.which(program):
            parser.error(f"{program} is not installed")
    with ExitStack() as stack:
        source = (options.workspace or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        build_workspace(source)
        files = list_files(source)
        print(f"{len(files):,} files, {sum(it.stat().st_size for it in files) / 1e6:,.0f} MB")
        profiles = ["memory-1", "memory-10", *(f"turn-{it}" for it in range(options.turns))]
        fleet = Fleet(stack, {name: {} for name in profiles})
        rows = compare_times(fleet, source, options.turns)
        small = measure_memory(fleet, source, 1)
        if options.ten_times:
            for kind, size in sorted(measure_memory(fleet, source, 10).items()):
                rows.append(
                    Row(f"The {kind}'s memory at 10x, and at 1x", size, small[kind], "MiB", MAX_MEMORY_GROWTH)
                )
    print(HEADING, *rows, sep="\n")
    sys.exit(0 if all(it.holds for it in rows) else 1)


if __name__ == "__main__":
    main()
