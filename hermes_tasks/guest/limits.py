"""Enforces limits on memory and processes where no cgroup does, and explains any limit that is hit."""

from __future__ import annotations

import os
import re
import resource
import signal
import time
from contextlib import contextmanager, suppress

from ..protocol import process_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, Iterator

    from .job import Job
    from .loop import EventLoop, Timer

MIN_INTERVAL, MAX_INTERVAL = 0.1, 1.0
RESERVED_PROCESSES = 8
"""Room for the guest, its launcher, and a small command: a subreaper, a shell and a pipeline."""
SHARED_HEADROOM = 4
"""Where sessions share RLIMIT_NPROC's count, the rlimit is others' threads plus this many times the limit.

Polling enforces the actual limit, and kills another session's runaway job before it uses up this headroom.
"""
# Where a container finds its own cgroup's counters, on version 2 and on version 1.
_EVENT_FILES = ("memory.events", "pids.events", "memory/memory.oom_control", "pids/pids.events")
_OUT_OF_MEMORY = "A process was killed, because the session ran out of memory."
_RESERVING = "If the program only reserves that much, as a sanitizer does, run `ulimit -d unlimited` first."
# An rlimit has no counter, so only a program's error messages show that it was hit.
_NO_MEMORY = (
    rb"(?i)MemoryError|(?:cannot|unable to|failed to) allocate|out of memory"
    rb"|allocation (?:of|failed)|bad_alloc"
)
_NO_PROCESS = (
    rb"(?i)(?:fork|thread|spawn|BlockingIOError).*(?:temporarily unavailable|EAGAIN)"
    rb"|can't start new thread|cannot fork|create (?:new OS|native) thread"
)


class ResourceLimits:
    """Applies rlimits to new subreapers, polls the jobs' usage, and writes the notices about limits.

    Rlimits alone are not enough. They apply to one process or to a whole user, and root ignores RLIMIT_NPROC.
    """

    def __init__(self, loop: EventLoop, list_jobs: Callable[[], list[Job]], settings: dict[str, Any]) -> None:
        limits = settings["limits"]
        self._loop = loop
        self._list_jobs = list_jobs
        self._memory: int = limits["memory"]
        self._processes: int = limits["processes"]
        self._enforces_memory = bool(self._memory) and "memory" not in limits["in_cgroup"]
        self._enforces_processes = bool(self._processes) and "pids" not in limits["in_cgroup"]
        self._shares_nproc_count = self._enforces_processes and not _has_own_nproc_count(
            limits["worker_namespaces"]
        )
        self._sees_others = _namespace("pid") == limits["worker_namespaces"].get("pid")
        self._other_threads = self._machine_threads = 0
        # A sandboxed guest is sent these descriptors, because it cannot open the files.
        files = settings.get("files") or {"events": _open_event_files()}
        self._event_files: list[int] = files["events"]
        self._kills_seen_fd: int | None = files.get("kills_seen")
        self._oom_score_fd: int | None = _open_oom_score() or files.get("score")
        self._events = self._read_events()
        self._timer: Timer | None = None
        self._notices: list[str] = []
        self._sizes_past_limit: dict[int, int] = {}
        """Each process's memory at the previous poll, if the total was over the limit."""

    @contextmanager
    def raised_oom_score(self) -> Iterator[None]:
        """Raise the OOM score during a fork, so that the kernel kills the child before the guest."""
        current = process_tree.read_proc_file(os.getpid(), "oom_score_adj")
        self._set_oom_score(b"1000")
        try:
            yield
        finally:
            self._set_oom_score(current)

    def apply_rlimits(self) -> None:
        """Set the rlimits. This runs in a new subreaper, so the guest itself is not limited."""
        if self._enforces_memory:
            # RLIMIT_AS would count the memory that node, Go and the JVM reserve and never use. RLIMIT_DATA
            # still counts the JVM's initial heap, a 64th of the machine's memory, so allow for that. Polling
            # enforces the exact limit.
            first_heap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 64
            _lower_rlimit(resource.RLIMIT_DATA, self._memory + first_heap)
        if self._shares_nproc_count:
            # Reserve a quarter of the user's threads for the worker.
            current = resource.getrlimit(resource.RLIMIT_NPROC)[0]
            _lower_rlimit(
                resource.RLIMIT_NPROC, self._shared_limit, current * 3 // 4 if current > 0 else None
            )
        elif self._enforces_processes:
            _lower_rlimit(resource.RLIMIT_NPROC, self._processes, self._processes)

    @property
    def _shared_limit(self) -> int:
        return self._other_threads + SHARED_HEADROOM * self._processes

    def make_room(self) -> None:
        """Kill the largest leftover job if leftovers leave too few processes for a new command.

        Otherwise the session would be stuck, because killing them would itself take a command.
        """
        self._update_shared_limit()
        leftovers = [job for job in self._list_jobs() if job.exit_code is not None]
        if not (leftovers and self._processes):
            return
        # Running commands are not counted. They end or can be cancelled, so they are no reason to kill a
        # leftover server.
        running = {pid for job in self._list_jobs() if job.exit_code is None for pid in job.processes()}
        if (
            self._processes
            <= _count_threads(set(process_tree.list_descendants()) - running) + RESERVED_PROCESSES
        ):
            max(leftovers, key=lambda job: _count_threads(job.processes())).abort()
            self._notices.append(
                f"Processes left by an earlier command were killed. {self._describe_process_limit()}"
            )

    def would_kill_job(self, added_bytes: int) -> bool:
        """Return whether the kernel might kill a job if the guest itself used this much more memory."""
        if not self._memory or self._enforces_memory or not self._list_jobs():
            return False
        pids, room = [os.getpid(), *process_tree.list_descendants()], self._memory - added_bytes
        return all(sum(map(measure, pids)) << 10 > room for measure in (_resident_size, _proportional_size))

    def before_job(self) -> tuple[list[int], list[str]]:
        """Start polling. Return the cgroup's counters for `explain`, and any pending notices."""
        if self._timer is None and (self._enforces_memory or self._enforces_processes):
            self._timer = self._loop.call_later(MIN_INTERVAL, self._poll)
        notices, self._notices = self._notices, []
        return self._events, notices

    def explain(self, job: Job, output: bytes, *, is_background: bool) -> list[str]:
        """Return a notice for each limit that was hit while the job ran.

        `output` is the end of its output.
        """
        previous, self._events = self._events, self._read_events()
        before = job.cgroup_counts_at_start or previous
        if is_background and not job.was_killed:  # events that were already reported belonged to another job
            before = previous if job.exit_code else self._events
        killed, refused = (now > then for now, then in zip(self._events, before))
        notices = []
        if killed:
            notices.append(f"{_OUT_OF_MEMORY} {self._describe_memory_limit()}")
        elif job.exit_code and self._enforces_memory and re.search(_NO_MEMORY, output):
            notices.append(
                f"It seems to have run out of memory. {self._describe_memory_limit()} {_RESERVING}"
            )
        if refused:
            notices.append(f"A process or a thread could not be started. {self._describe_process_limit()}")
        elif job.exit_code and self._enforces_processes and re.search(_NO_PROCESS, output):
            notices.append(
                f"It seems that a process or a thread could not be started. {self._describe_process_limit()}"
            )
        return notices

    def _describe_memory_limit(self) -> str:
        limit = f"The session's limit is {self._memory >> 20:,} MiB (terminal.container_memory)."
        return limit if self._memory else "The machine had no more."

    def _describe_process_limit(self) -> str:
        limit = f"The session's limit is {self._processes:,} processes and threads (terminal.max_processes)."
        return limit if self._processes else "The machine allows no more."

    def _set_oom_score(self, score: bytes) -> None:
        if self._oom_score_fd is not None:
            with suppress(OSError):
                os.write(self._oom_score_fd, score)

    def _read_events(self) -> list[int]:
        """Return how many processes the cgroup has killed for memory, and how many forks it has refused."""
        counts = [0, 0]
        for fd in self._event_files:
            with suppress(OSError):
                if found := re.search(rb"\Amax (\d+)|^oom_kill (\d+)", os.pread(fd, 4096, 0), re.M):
                    if found[1] is not None:
                        counts[1] = int(found[1])
                    else:
                        counts[0] = int(found[2])
        if counts[0] and self._kills_seen_fd is not None:
            # From this count, the worker can tell whether a later OOM kill hit the guest itself.
            with suppress(OSError):
                os.pwrite(self._kills_seen_fd, b"%d" % counts[0], 0)
        return counts

    def _update_shared_limit(self) -> None:
        """Adjust RLIMIT_NPROC to the user's other threads, where the kernel counts all of them together."""
        if not self._shares_nproc_count:
            return
        machine = _machine_threads()
        if machine and abs(machine - self._machine_threads) <= self._processes // 2:
            return
        self._machine_threads = machine
        users = _count_threads(_list_pids(), os.getuid()) if self._sees_others else machine
        self._other_threads = max(0, users - _count_threads([os.getpid(), *process_tree.list_descendants()]))
        process_tree.set_soft_limit(resource.RLIMIT_NPROC, self._shared_limit)

    def _poll(self) -> None:
        """Check the session's usage, and schedule the next poll: sooner for new jobs or near a limit."""
        self._timer, started = None, time.process_time()
        self._update_shared_limit()
        job_by_pid = {pid: job for job in self._list_jobs() for pid in job.processes()}
        fullness = self._check_processes(job_by_pid) if self._enforces_processes and job_by_pid else 0.0
        if self._enforces_memory:
            fullness = max(fullness, self._check_memory(job_by_pid))
        if jobs := self._list_jobs():  # a job may have no process yet
            is_young = any(time.monotonic() - job.started_at < 5 for job in jobs)
            interval = MIN_INTERVAL if is_young or fullness > 0.5 else MAX_INTERVAL
            interval = max(interval, min(MAX_INTERVAL, 50 * (time.process_time() - started)))
            self._timer = self._loop.call_later(MIN_INTERVAL if fullness > 1 else interval, self._poll)

    def _check_processes(self, job_by_pid: dict[int, Job]) -> float:
        """Kill the largest job if there are too many threads. Return the fraction of the limit in use."""
        threads = _count_threads(job_by_pid)
        if threads > self._processes:
            job = max(set(job_by_pid.values()), key=lambda job: _count_threads(job.processes()))
            job.notices.append(
                f"It was killed, because it had too many processes. {self._describe_process_limit()}"
            )
            job.abort()
        return threads / self._processes

    def _check_memory(self, job_by_pid: dict[int, Job]) -> float:
        """Kill the largest processes until the rest fit. Return the fraction of the limit in use."""
        sizes = {pid: _resident_size(pid) for pid in job_by_pid}
        # Counting shared pages only once is slower, so do it only now.
        if sum(sizes.values()) << 10 > self._memory:
            sizes = {pid: _proportional_size(pid) for pid in job_by_pid}
        fullness = (sum(sizes.values()) << 10) / self._memory
        earlier, self._sizes_past_limit = self._sizes_past_limit, sizes if fullness > 1 else {}
        # Act only on memory that two polls in a row have seen. A single poll counts pages twice if a process
        # that shares them exits meanwhile, or is between vfork and exec.
        confirmed = {pid: min(size, earlier[pid]) for pid, size in sizes.items() if pid in earlier}
        while sum(confirmed.values()) << 10 > self._memory:
            pid = max(confirmed, key=confirmed.__getitem__)
            del confirmed[pid]
            job_by_pid[pid].notices.append(f"{_OUT_OF_MEMORY} {self._describe_memory_limit()}")
            process_tree.send_signal(pid, signal.SIGKILL)
        return fullness


def _resident_size(pid: int) -> int:
    return _parse_anonymous_kib(process_tree.read_proc_file(pid, "status"), b"Rss")


def _proportional_size(pid: int) -> int:
    """Return a process's KiB with shared pages divided up, or its resident size if that is hidden."""
    return _parse_anonymous_kib(process_tree.read_proc_file(pid, "smaps_rollup"), b"Pss_") or _resident_size(
        pid
    )


def _parse_anonymous_kib(text: bytes, prefix: bytes) -> int:
    """Return the KiB of memory that no file on disk backs."""
    return sum(map(int, re.findall(rb"^%s(?:Anon|Shmem):\s+(\d+)" % prefix, text, re.M)))


def _lower_rlimit(kind: int, soft: int, hard: int | None = None) -> None:
    """Lower an rlimit. Neither the soft nor the hard limit is ever raised."""
    current_soft, current_hard = resource.getrlimit(kind)

    def minimum(*values: int | None) -> int:
        finite = (it for it in values if it is not None and it != resource.RLIM_INFINITY)
        return min(finite, default=resource.RLIM_INFINITY)

    with suppress(OSError, ValueError, OverflowError):
        resource.setrlimit(kind, (minimum(soft, hard, current_soft), minimum(hard, current_hard)))


def _namespace(kind: str) -> int | None:
    with suppress(OSError):
        return os.stat(f"/proc/self/ns/{kind}").st_ino
    return None


def _has_own_nproc_count(worker_namespaces: dict[str, int]) -> bool:
    """Return whether RLIMIT_NPROC counts only this guest, as in a user namespace since Linux 5.14."""
    version = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    return version >= [5, 14] and _namespace("user") not in (None, worker_namespaces.get("user"))


def _list_pids() -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return []


def _count_threads(pids: Iterable[int], user: int | None = None) -> int:
    count = 0
    for pid in pids:
        with suppress(OSError):
            status = os.stat(f"/proc/{pid}/task")
            count += max(1, status.st_nlink - 2) if user in (None, status.st_uid) else 0
    return count


def _machine_threads() -> int:
    with suppress(OSError, ValueError, IndexError), open("/proc/loadavg", "rb") as file:
        return int(file.read().split()[3].partition(b"/")[2])
    return 0


def _open_event_files() -> list[int]:
    """Open the root cgroup's event counters. Only in a container is that cgroup the session's own."""
    found = []
    for name in _EVENT_FILES:
        with suppress(OSError):
            found.append(os.open(f"/sys/fs/cgroup/{name}", os.O_RDONLY))
    return found


def _open_oom_score() -> int | None:
    """Open `oom_score_adj` for writing.

    The file belongs to root while the guest is not dumpable, so the guest becomes dumpable for a moment. No
    job is running yet that could exploit this.
    """
    process_tree.prctl(process_tree.PR_SET_DUMPABLE, 1)
    try:
        return os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    except OSError:
        return None
    finally:
        process_tree.prctl(process_tree.PR_SET_DUMPABLE, 0)
