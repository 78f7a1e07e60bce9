"""Adds up the CPU time of the environment's commands and programs, for the session's usage.

Workers are only ever told the total since the guest started, so a report may be lost or repeated.
"""

from __future__ import annotations

import os
import resource

from ..protocol import process_tree
from .loop import EventLoop, Timer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .job import Job

REPORT_INTERVAL = 5.0


class CpuMeter:
    """Keeps the total. A call's reply carries it, and what no reply has carried is sent as an event."""

    def __init__(self, loop: EventLoop, list_jobs: Callable[[], list[Job]]) -> None:
        self.seconds = 0.0
        self.send_event: Callable[[int], bool] = lambda _: False
        """Sends the total in milliseconds, and returns whether a worker was attached."""
        self._loop = loop
        self._list_jobs = list_jobs
        self._reported_ms = 0
        self._timer: Timer | None = None

    def record(self, job: Job, subreaper_seconds: float) -> None:
        """Take a reading of a job's subreaper. What it has gained since the last reading is the job's."""
        gained = max(0.0, subreaper_seconds - job.clock.seconds)
        job.clock.seconds += gained
        if job.is_metered:
            self.seconds += gained

    def measure_running_jobs(self) -> None:
        """Add the time of the processes that still run. A subreaper reports only those that it has reaped."""
        for job in self._list_jobs():
            if job.is_metered:
                self.record(job, _read_tree_seconds(job.clock.pid))

    def take_report(self) -> int:
        """Return the total in milliseconds, for a reply."""
        self._reported_ms = int(self.seconds * 1000)
        return self._reported_ms

    def schedule_report(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(REPORT_INTERVAL, self._report)

    def _report(self) -> None:
        self._timer = None
        self.measure_running_jobs()
        total_ms = int(self.seconds * 1000)
        if total_ms > self._reported_ms and self.send_event(total_ms):
            self._reported_ms = total_ms
        if total_ms > self._reported_ms or any(job.is_metered for job in self._list_jobs()):
            self.schedule_report()


def read_reaped_seconds() -> float:
    """Return the CPU time of all the children that this process has reaped."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _read_tree_seconds(pid: int) -> float:
    """Return the CPU time of a process and its descendants, including those that they have reaped."""
    # Parents come first, so a child that is reaped meanwhile is missed, and not counted twice.
    pids = [pid, *process_tree.list_descendants(pid)]
    ticks = sum(int(field) for it in pids for field in process_tree.read_stat(it)[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")
