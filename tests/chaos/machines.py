"""Faults of machines that share only a store. Each method also repairs its fault."""

import ctypes
import itertools
import random
import re
import shutil
import signal
import time
from contextlib import contextmanager
from datetime import datetime

from chaos.file_history import Fault
from hermes_tasks.common.timings import TIMINGS
from support.machine import end_guests
from support.waiting import TIMEOUT, eventually

NAMES = ("one", "two", "three")
LAPSED_LEASE = re.compile(r"^(.{19}).* The broker no longer knows this worker", re.MULTILINE)


def exchange(one, other):
    """Swap two paths atomically."""
    at_cwd, rename_exchange = -100, 2
    assert ctypes.CDLL(None).renameat2(at_cwd, bytes(one), at_cwd, bytes(other), rename_exchange) == 0


class Machines:
    """Three workers, each with a state folder of its own as its disk."""

    CRASHES = ["destroy", "reboot", "freeze", "kill_worker"]
    STOPS = ["drain", "stop", "restart"]

    def __init__(self, fleet, history, seed, **options):
        self.workers = {}
        self.store = fleet.folder / "store"
        self.on_crash = lambda: None
        self._fleet, self._history, self._options = fleet, history, options
        self._rng, self._numbers = random.Random(seed), itertools.count()
        self._disks, self._runs = {}, []
        self._placeholder = fleet.folder / "placeholder"
        self._placeholder.touch()
        for name in NAMES:
            self._launch(name)
        for worker in self.workers.values():
            worker.ready()

    def destroy(self, name):
        """Kill a worker and its guests, and delete its disk. A new machine takes its place."""
        with self._crash(name, deletes_disk=True):
            self._replace(name)

    def reboot(self, name):
        """Kill a worker and its guests. Its disk comes back, usually after its sessions have moved."""
        with self._crash(name):
            self._power_off(name)
            time.sleep(self._outage_seconds())
            self._start(name)

    def kill_worker(self, name):
        """Kill only the worker. Its guests go on, whether or not their sessions move."""
        with self._crash(name):
            self.workers[name].process.kill()
            self.workers[name].process.wait()
            self.on_crash()
            time.sleep(self._outage_seconds())
            self._start(name)

    def freeze(self, name):
        with self._crash(name):
            self.workers[name].process.send_signal(signal.SIGSTOP)
            try:
                self.on_crash()
                time.sleep(TIMINGS.lease * self._rng.uniform(1.4, 2.4))
            finally:
                self.workers[name].process.send_signal(signal.SIGCONT)

    def restart(self, name):
        """Stop a worker with SIGTERM, and restart its machine."""
        with self._history.fault("stop", name):
            assert self.workers[name].stop() == 0
            self._end_guests(name)
            self._start(name)

    def stop(self, name):
        """Stop a worker with SIGTERM, and replace its machine. Only its stale copies may be lost."""
        with self._history.fault("stop", name, deletes_disk=True):
            assert self.workers[name].stop() == 0
            self._replace(name)

    def drain(self, name):
        """Drain a worker, and then replace its machine with no further warning."""
        with self._history.fault("stop", name):
            done = self._fleet.command("drain", name)
            assert done.returncode == 0, done
            self._replace(name)

    @contextmanager
    def store_away(self):
        """Put a file in the store's place. After a plain rename, a write could make the folder anew."""
        with self._history.fault("outage"):
            exchange(self.store, self._placeholder)
            try:
                yield
            finally:
                exchange(self.store, self._placeholder)

    def stop_all(self):
        for worker in self.workers.values():
            worker.process.terminate()
        assert [it.process.wait(TIMEOUT) for it in self.workers.values()] == [0] * len(NAMES)

    def record_stalls(self):
        """Count it as a crash if a worker has lost its lease by itself, as on a very busy machine."""
        for name, worker in self._runs:
            for logged in LAPSED_LEASE.findall(worker.log):
                at = datetime.fromisoformat(logged).timestamp()
                own = [it for it in self._history.faults if (it.kind, it.worker) == ("crash", name)]
                if not any(it.overlaps(at, at + 1) for it in own):
                    print(f"{logged}: {name} had lost its lease with no fault.")
                    self._history.faults.append(Fault("crash", name, at - 2 * TIMINGS.lease, at + 1))

    @contextmanager
    def _crash(self, name, **options):
        """Record a crash, which lasts at least until the fleet has noticed it."""
        with self._history.fault("crash", name, **options) as fault:
            yield
            time.sleep(max(0, fault.began + TIMINGS.lease - time.time()))

    def _replace(self, name):
        self._power_off(name)
        self._delete_disk(name)
        self._start(name)

    def _power_off(self, name):
        self.workers[name].process.kill()
        self.workers[name].process.wait()
        self._end_guests(name)
        self.on_crash()

    def _end_guests(self, name):
        end_guests(self._fleet.folder.glob(f"{self._disks[name]}/guests/*/*/pid"))

    def _delete_disk(self, name):
        # `guests` stays, because the fleet removes the cgroups that are recorded there when it closes.
        for path in (self._fleet.folder / self._disks.pop(name)).iterdir():
            if path.name != "guests":
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

    def _outage_seconds(self):
        return TIMINGS.lease * self._rng.choice([0, 1.2, 1.2]) * self._rng.uniform(0.9, 1.1)

    def _launch(self, name):
        disk = self._disks.setdefault(name, f"disk-{next(self._numbers)}")
        self.workers[name] = self._fleet.start_worker(name, state=disk, store=self.store, **self._options)
        self._runs.append((name, self.workers[name]))
        return self.workers[name]

    def _start(self, name):
        """Start a worker, and retry if it refuses a store that is away, as a service manager would."""

        def attempt():
            worker = self._launch(name)
            eventually(lambda: "is ready" in worker.log or worker.process.poll() is not None, "its start", 90)
            return worker.process.poll() is None

        eventually(attempt, "the worker to start", 90)
