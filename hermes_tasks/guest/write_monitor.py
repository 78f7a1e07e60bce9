"""Finds the jobs that are writing, so that the disk quota stops only those."""

from __future__ import annotations

import signal

from ..protocol import process_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .job import Job

MIN_BLAMED_BYTES = 64 * 1024


class JobActivity:
    """A sample of a job's I/O. Its `signature` changes whenever one of the job's processes runs."""

    def __init__(self, job: Job) -> None:
        self.written = 0
        self.signature = []
        for pid in job.processes():
            words = process_tree.read_proc_file(pid, "io").split()
            counts = dict(zip(words[::2], map(int, words[1::2])))
            self.written += max(counts.get(b"wchar:", 0), counts.get(b"write_bytes:", 0))
            self.signature.append(
                (
                    pid,
                    counts,
                    process_tree.read_stat(pid)[7:15],
                    process_tree.read_proc_file(pid, "schedstat"),
                )
            )


class WriteMonitor:
    """Compares each job's activity with a baseline, and pauses or stops the jobs that wrote too much."""

    def __init__(self, list_jobs: Callable[[], list[Job]]) -> None:
        self._list_jobs = list_jobs
        self._before: dict[Job, JobActivity] = {}
        self._paused: list[int] = []

    def reset(self) -> None:
        """Take a new baseline."""
        self._before = {job: JobActivity(job) for job in self._list_jobs()}

    def active(self) -> dict[Job, int]:
        """Return the jobs that have run since `reset`, with the bytes that each wrote, to files or not."""
        found = {}
        for job in self._list_jobs():
            before, now = self._before.get(job), JobActivity(job)
            if job.on_quota_exceeded is not None and (before is None or before.signature != now.signature):
                found[job] = now.written - (before.written if before else 0)
        return found

    def pause(self, max_bytes: int) -> None:
        """Send SIGSTOP to the jobs that have written more than `max_bytes`."""
        for job, written in self.active().items():
            # Parents are stopped first and resumed last, so that a shell never sees its child stop.
            for pid in job.processes() if written > max_bytes else ():
                if process_tree.read_stat(pid)[:1] != [b"T"] and process_tree.send_signal(
                    pid, signal.SIGSTOP
                ):
                    self._paused.append(pid)

    def resume(self) -> None:
        while self._paused:
            process_tree.send_signal(self._paused.pop(), signal.SIGCONT)

    def stop(self, growth: int, notice: str, *, any_active: bool) -> bool:
        """Stop the jobs that account for `growth`, and return whether there were any.

        Empty files and `fallocate` do not show up as writes. If no writer is found and `any_active` is set,
        stop every job that has run.
        """
        active = self.active()
        minimum = max(MIN_BLAMED_BYTES, growth // max(4, 2 * len(active)))
        culprits = [job for job, written in active.items() if written >= minimum]
        if not culprits and any_active:
            culprits = list(active)
        for job in culprits:
            job.notices.append(notice)
            if job.on_quota_exceeded is not None:
                job.on_quota_exceeded()
        return bool(culprits)
