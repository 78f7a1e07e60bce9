"""Starts jobs under subreapers, and tracks them until their last process has ended.

A job is a command, a Python program, or a function of the guest that runs in a child. This module runs in the
guest's process. `subreaper.py` is the other end of each control socket.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import time
from contextlib import nullcontext, suppress

from ..protocol import process_tree
from . import descriptors, subreaper
from .cpu_meter import CpuMeter, read_reaped_seconds
from .job import Job, SubreaperClock
from .loop import EventLoop, Timer
from .pipes import ChildDescriptors, Pipe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .limits import ResourceLimits
    from .quota import DiskQuota

SUBREAPER_KILL_TIMEOUT = 2.0


class SubreaperHandle:
    """The guest's connection to one subreaper process, which runs one job at a time.

    `kind` is None for a subreaper that runs commands. For a warm interpreter, it identifies the Python and
    its settings, and `watched` has the ctime of each file that the interpreter read at start-up.
    """

    def __init__(self, runner: JobRunner, pid: int, control: socket.socket, kind: object) -> None:
        self.pid = pid
        self.kind = kind
        self.clock = SubreaperClock(pid)
        self.job: Job | None = None
        self.watched: dict[str, int | None] = {}
        self._runner = runner
        self.control = control
        self._unread = b""
        self._kill_timer: Timer | None = None
        self._pipe = Pipe(runner.loop, os.dup(control.fileno()), self._on_data)
        self._pipe.on_close = self._on_exit

    def run(self, description: dict[str, Any], fds: dict[int, int]) -> Job:
        """Start a job. `fds` maps each descriptor number in the job to a descriptor of this process."""
        job, runner = Job(self), self._runner
        if "function" not in description:
            job.on_quota_exceeded, job.is_metered = job.abort, True
            runner.cpu_meter.schedule_report()
        if runner.limits is not None:
            job.cgroup_counts_at_start, job.notices = runner.limits.before_job()
        if runner.quota is not None and (file_size := runner.quota.before_job()) and job.on_quota_exceeded:
            description = {**description, "file_size": file_size}
        with ChildDescriptors(runner.loop) as child_fds:
            holder = child_fds.memory_file(json.dumps({**description, "fds": list(fds)}).encode())
            # If the subreaper has just died, `_on_exit` ends the job when the socket is next read.
            with suppress(ConnectionError):
                descriptors.send(self.control, subreaper.RUN, [holder, *fds.values()])
        self.job = job
        return job

    def send_order(self, order: bytes) -> None:
        self._pipe.write(order)

    def kill_tree(self) -> None:
        """Order the subreaper to kill its job, and kill the subreaper too if it does not do so in time."""
        self.send_order(subreaper.KILL)
        if self._kill_timer is None:
            self._kill_timer = self._runner.loop.call_later(SUBREAPER_KILL_TIMEOUT, self.shut_down)

    def is_usable(self) -> bool:
        """Return whether the subreaper is alive, and none of its watched files has changed."""
        self._pipe.drain()
        return not self._pipe.closed and all(_get_ctime(path) == was for path, was in self.watched.items())

    def shut_down(self) -> None:
        """End the subreaper and any job that it is running."""
        self._pipe.close()

    def _on_data(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for report in map(json.loads, lines):
            if "watched" in report:
                self.watched = report["watched"]
            else:
                self._update(report)

    def _update(self, report: dict[str, Any]) -> None:
        job = self.job
        if job is None:
            return
        if self._runner.quota is not None:
            self._runner.quota.record_change(report.get("written", 0))
        self._runner.cpu_meter.record(job, report.get("cpu_seconds", 0))
        job.pid = report.get("pid", job.pid)
        job.exit_code = report.get("exit_code")
        job.is_tree_gone = report.get("is_tree_gone", False)
        if job.is_tree_gone:
            self.job = None
            if self._kill_timer is not None:
                self._kill_timer.cancel()
                self._kill_timer = None
        job.on_change()
        if job.is_tree_gone:
            job.on_change, job.on_quota_exceeded = lambda: None, None
            self._runner.release(self)

    def _on_exit(self) -> None:
        self.control.close()
        job = self.job
        if job is not None and job.pid and job.exit_code is None:
            process_tree.send_signal(-job.pid, signal.SIGKILL)
        # Only on Linux does the guest inherit the orphans. Elsewhere, let the subreaper kill them as it
        # exits.
        if job is None or process_tree.LINUX:
            process_tree.send_signal(self.pid, signal.SIGKILL)
        reaped_before = read_reaped_seconds()
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        self._runner.forget(self)
        if job is not None:
            exit_code = -signal.SIGKILL if job.exit_code is None else job.exit_code
            cpu_seconds = read_reaped_seconds() - reaped_before  # of the subreaper and its orphans
            self._update({"exit_code": exit_code, "is_tree_gone": True, "cpu_seconds": cpu_seconds})


class JobRunner:
    """Runs jobs under subreapers, and applies the session's resource limits and disk quota to them.

    Starting a subreaper takes milliseconds, so one idle subreaper is kept for commands and one for programs.
    """

    def __init__(self, loop: EventLoop, warm_seconds: float) -> None:
        self.loop = loop
        self._warm_seconds = warm_seconds
        self._idle_timer: Timer | None = None
        self.last_job_ended = 0.0
        self.is_closed = False
        self.limits: ResourceLimits | None = None
        self.quota: DiskQuota | None = None
        self.cpu_meter = CpuMeter(loop, self.jobs)
        self.helpers: dict[int, Callable[[], object]] = {}
        """The guest's own helper processes (`helper_process.py`): for each pid, a function that ends it."""
        self._handles: dict[int, SubreaperHandle] = {}

    def jobs(self) -> list[Job]:
        return [handle.job for handle in self._handles.values() if handle.job is not None]

    def explain(self, job: Job, output: bytes, *, is_background: bool = False) -> list[str]:
        """Return the notices about limits for a job that has ended. `output` is the end of its output."""
        found = self.limits.explain(job, output, is_background=is_background) if self.limits else []
        return list(dict.fromkeys([*job.notices, *found]))

    @property
    def busy(self) -> bool:
        return any(job.counts_as_activity for job in self.jobs())

    def run(self, description: dict[str, Any], fds: dict[int, int]) -> Job:
        """Start a command (`description["argv"]`) or a function of the guest (`description["function"]`)."""
        return self.acquire(None, subreaper.serve_commands).run(description, fds)

    def acquire(self, kind: object, run_subreaper: Callable[[socket.socket], object]) -> SubreaperHandle:
        """Return an idle subreaper of this kind, or fork a new one that calls `run_subreaper`."""
        if self.limits is not None:
            self.limits.make_room()
        for handle in list(self._handles.values()):
            if handle.job is None and handle.kind == kind:
                if handle.is_usable():
                    return handle
                handle.shut_down()
        ours, theirs = socket.socketpair()
        with theirs, self.limits.raised_oom_score() if self.limits else nullcontext():
            pid = os.fork()
            if pid == 0:
                try:
                    # Garbage collection must not close the guest's descriptors, whose numbers are reused in
                    # this child.
                    gc.freeze()
                    if self.limits is not None:
                        self.limits.apply_rlimits()
                    run_subreaper(theirs)
                finally:
                    os._exit(subreaper.CANNOT_START)
        self._handles[pid] = SubreaperHandle(self, pid, ours, kind)
        return self._handles[pid]

    def release(self, newest: SubreaperHandle) -> None:
        """Keep `newest`, which has just become idle, and end any other idle subreaper for the same use."""
        self.last_job_ended = time.monotonic()
        for handle in list(self._handles.values()):
            same_use = (handle.kind is None) == (newest.kind is None)
            if handle is not newest and handle.job is None and same_use:
                handle.shut_down()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(self._warm_seconds, self._stop_idle_interpreters)

    def _stop_idle_interpreters(self) -> None:
        """End idle warm interpreters. One takes half of an idle environment's memory."""
        for handle in list(self._handles.values()):
            if handle.job is None and handle.kind is not None:
                handle.shut_down()

    def forget(self, handle: SubreaperHandle) -> None:
        """Drop a subreaper that has ended, and kill the orphans that the guest has inherited from it."""
        del self._handles[handle.pid]
        process_tree.kill_descendants(exclude={*self._handles, *self.helpers})

    def kill_tagged_jobs(self, tag: object, *, only_leftovers: bool = False) -> None:
        """Kill the jobs with `tag`. With `only_leftovers`, skip those whose first process still runs."""
        for handle in list(self._handles.values()):
            job = handle.job
            if job is not None and tag in job.tags and not (only_leftovers and job.exit_code is None):
                handle.shut_down()

    def export_subreapers(self) -> list[tuple[int, int]]:
        """End the idle subreapers, and return the pid and control socket of each other one.

        While the guest is not busy, those hold only what the start-up files left running, such as ssh-agent.
        """
        for handle in list(self._handles.values()):
            if handle.job is None:
                handle.shut_down()
        return [(pid, handle.control.fileno()) for pid, handle in self._handles.items()]

    def restore_subreapers(self, subreapers: list[tuple[int, int]]) -> None:
        """Take over the subreapers that the guest's previous code exported."""
        for pid, control in subreapers:
            handle = self._handles[pid] = SubreaperHandle(self, pid, socket.socket(fileno=control), None)
            job = handle.job = Job(handle)
            job.exit_code, job.counts_as_activity, job.on_quota_exceeded = 0, False, job.abort
            job.on_change = handle.shut_down  # it runs the previous code, so it must get no further job

    def close(self) -> None:
        self.is_closed = True
        for shut_down in list(self.helpers.values()):
            shut_down()
        self.cpu_meter.measure_running_jobs()
        process_tree.kill_descendants()
        for handle in list(self._handles.values()):
            handle.shut_down()


def _get_ctime(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
