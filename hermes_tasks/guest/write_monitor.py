"""Tells which of a session's jobs are writing, so that the quota stops those and leaves the others alone."""

from __future__ import annotations

import signal

from ..protocol import process_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .jobs import Job, KeeperPool

MIN_BLAMED_BYTES = 64 * 1024


class Activity:
    """What a job has done. Its `marks` change whenever one of its processes runs."""

    def __init__(self, job: Job) -> None:
        self.written = 0
        self.marks = []
        for pid in job.processes():
            words = process_tree.read_proc_file(pid, "io").split()
            counts = dict(zip(words[::2], map(int, words[1::2])))
            self.written += max(counts.get(b"wchar:", 0), counts.get(b"write_bytes:", 0))
            self.marks.append(
                (
                    pid,
                    counts,
                    process_tree.read_stat(pid)[7:15],
                    process_tree.read_proc_file(pid, "schedstat"),
                )
            )


class Writers:
    def __init__(self, pool: KeeperPool) -> None:
        self._pool = pool
        self._before: dict[Job, Activity] = {}
        self._paused: list[int] = []

    def reset(self) -> None:
        self._before = {job: Activity(job) for job in self._pool.jobs()}

    def active(self) -> dict[Job, int]:
        """The jobs that have run since `reset`, each with the bytes that it wrote, to files or elsewhere."""
        found = {}
        for job in self._pool.jobs():
            before, now = self._before.get(job), Activity(job)
            if job.stop_writing is not None and (before is None or before.marks != now.marks):
                found[job] = now.written - (before.written if before else 0)
        return found

    def pause(self, most: int) -> None:
        """Suspends the jobs that have written more than `most` bytes."""
        for job, written in self.active().items():
            # Parents stop first and go on last, so a shell never sees that its child was stopped.
            for pid in job.processes() if written > most else ():
                if process_tree.read_stat(pid)[:1] != [b"T"] and process_tree.send_signal(
                    pid, signal.SIGSTOP
                ):
                    self._paused.append(pid)

    def resume(self) -> None:
        while self._paused:
            process_tree.send_signal(self._paused.pop(), signal.SIGCONT)

    def stop(self, growth: int, notice: str, *, any_active: bool) -> bool:
        """Stops the jobs that account for `growth`, and says whether there were any.

        Empty files and `fallocate` show no writer. With `any_active`, it then stops each job that has run.
        """
        active = self.active()
        least = max(MIN_BLAMED_BYTES, growth // max(4, 2 * len(active)))
        blamed = [job for job, written in active.items() if written >= least] or [*active] * any_active
        for job in blamed:
            job.notices.append(notice)
            if job.stop_writing is not None:
                job.stop_writing()
        return bool(blamed)
