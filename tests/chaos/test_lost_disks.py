"""A seeded mix of faults against three workers that share only a store. `make chaos` runs a long one."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from chaos.faults import shuffled_cycles
from chaos.file_history import FileHistory
from chaos.machines import Machines
from chaos.stored import StoredFiles
from chaos.writers import Writers
from hermes_tasks.snapshots.errors import SnapshotStoreError
from support.machine import need
from support.waiting import eventually

THREADS = 6
TERMINAL = {"lifetime_seconds": 4, "reattach_seconds": 2, "snapshot_retention_seconds": 5}
PROFILES = {"plain": {"terminal": TERMINAL}, "sandbox": {"terminal": TERMINAL | {"confine": None}}}
POOL = {"backends": ["local"], "grace_seconds": 10, "eviction_seconds": 1}
TIMINGS = {
    "save_delay": 0.6,
    "save_interval": 2,
    "save_retry_interval": 0.5,
    "guest_ping_interval": 0.2,
    "store_probe_interval": 2,
    "copy_survey_interval": 0.5,
    "pruning_interval": 4,
    "collection_grace": 4,
    "unreachable_timeout": 5,
}


@pytest.mark.timeout(3600)
@pytest.mark.usefixtures("short_leases")
def test_every_saved_write_is_kept_and_every_other_loss_has_its_notice(fleet, timings, pytestconfig):
    need("bwrap")
    timings(**TIMINGS)
    rounds, seed = (pytestconfig.getoption(f"chaos_{it}") for it in ("disk_rounds", "seed"))
    run, rng = Run(fleet, seed), random.Random(seed)
    cycles = [itertools.chain(it, shuffled_cycles(it, rng)) for it in (Machines.STOPS, Machines.CRASHES)]

    with run.writing():
        for number in range(rounds):
            run.inject(next(cycles[number % 2]), with_outage=number % 3 == 1)
        # A crash can miss every unsaved write, so go on until one has not.
        for _ in range(10):
            if run.has_lost_writes():
                break
            run.inject("destroy", with_outage=True)
        run.destroy_when_saved()

    run.check()
    assert run.history.count_losses()["lost writes"]


class Run:
    """Three machines, and the writers that keep them busy."""

    def __init__(self, fleet, seed):
        self.history, self._began = FileHistory(), time.monotonic()
        self._fleet, self._seed, self._rng, self._running = fleet, seed, random.Random(seed), []
        self._ledger, self._recovered = fleet.folder / "ledger", set()
        fleet.beat()
        self._machines = Machines(fleet, self.history, seed, profiles=PROFILES, pool=POOL)
        self._machines.on_crash = self._note_what_is_saved
        self._stored = StoredFiles(self._machines.store)
        self._writers = Writers(fleet.client(), self.history, self._ledger)

    @contextmanager
    def writing(self):
        with ThreadPoolExecutor(THREADS + 1) as self._threads:
            self._running = [
                self._threads.submit(self._writers.run, f"{self._seed} {it}", list(PROFILES)[it % 2])
                for it in range(THREADS)
            ]
            try:
                yield
            finally:
                self._writers.stop()
        for writer in self._running:
            writer.result()

    def inject(self, kind, *, with_outage):
        """Inject a fault of the worker that has just run a command.

        An outage of the store overlaps a crash. It ends just before any other fault, which could not
        otherwise keep its promise.
        """
        if kind in ("destroy", "stop"):
            self._wait_for_recovered_snapshots()
        self._wait_for_commands(3 * THREADS)
        print(f"{time.strftime('%T')}: {kind}{', with an outage of the store' * with_outage}")
        if with_outage:
            seconds = self._rng.uniform(1, 5)
            outage = self._threads.submit(self._take_store_away, seconds)
            time.sleep(self._rng.uniform(0, seconds))
            if kind not in Machines.CRASHES:
                outage.result()
        name = self._writers.last_worker
        print(f"    {time.strftime('%T')}: {name}")
        assert self._machines.workers[name].process.poll() is None, "It has exited by itself."
        getattr(self._machines, kind)(name)
        if with_outage:
            outage.result()

    def has_lost_writes(self):
        if not self.history.count_losses()["lost writes"]:
            with self._writers.paused():  # an idle session may not have found its loss yet
                pass
        return self.history.count_losses()["lost writes"] > 0

    def destroy_when_saved(self):
        """Check that a pause gets every session saved, and then that a disk can go with no loss."""
        with self._writers.paused():
            eventually(lambda: not self._list_unsaved(), lambda: f"saves of {self._list_unsaved()}")
            self._wait_for_recovered_snapshots()
            self._machines.destroy(self._writers.last_worker)

    def check(self):
        self._writers.look_at_all()
        self._wait_for_recovered_snapshots()
        self._machines.stop_all()
        self._machines.record_stalls()
        self.history.check()
        self._check_store()
        runs = Counter(self._ledger.read_text().split())
        assert [token for token, count in runs.items() if count > 1] == [], "These ran twice."
        assert [it.log for it in self._fleet.workers if "hermes_tasks/" in it.log] == [], (
            "A traceback of ours."
        )
        print(f"Seed {self._seed}, {time.monotonic() - self._began:.0f} s\n{dict(self.history.counts)}")
        print(f"Collections: {self._stored.count_collections()}")
        print(self.history.count_losses() | {"files found in recovered snapshots": len(self._recovered)})

    def _check_store(self):
        """Check that every head and snapshot is whole, and has the files that it should."""
        assert self._list_unsaved() == []
        kept = {it.root: it for it in self.history.sessions if not it.is_deleted}
        for root in {*self._stored.list_roots(), *kept}:
            head, snapshots = self._stored.read_head(root), self._stored.read_snapshots(root)
            if root in kept:
                assert kept[root].snapshots == {it: snapshots.get(it) for it in kept[root].snapshots}
            else:
                assert (head, snapshots) == ({}, {}), f"The deleted session {root} is in the store."

    def _list_unsaved(self):
        records = [it.record for it in self._writers.subjects.values()]
        return [it for it in records if self._stored.read_head(it.root) != it.files]

    def _wait_for_recovered_snapshots(self):
        def is_recovered(session, path, digests):
            with suppress(SnapshotStoreError):  # it is being deleted
                snapshots = self._stored.read_snapshots(session.root, only_named=True)
                return any(files.get(path) in digests for files in snapshots.values())

        def list_missing():
            return [it for it in self.history.list_recoverable() if not is_recovered(*it)]

        self._recovered.update((it.root, path) for it, path, _ in self.history.list_recoverable())
        eventually(lambda: not list_missing(), lambda: f"snapshots with {list_missing()}", 60)

    def _note_what_is_saved(self):
        for subject in list(self._writers.subjects.values()):
            with suppress(
                SnapshotStoreError
            ):  # it has been deleted, or its head has moved and been collected
                subject.record.mark_saved(self._stored.read_head(subject.record.root))

    def _take_store_away(self, seconds):
        with self._machines.store_away():
            time.sleep(seconds)

    def _wait_for_commands(self, count):
        wanted = self.history.counts["ok"] + count

        def is_done():
            for writer in self._running:
                if writer.done():
                    writer.result()
            return self.history.counts["ok"] >= wanted

        eventually(is_done, "more commands", 180)
