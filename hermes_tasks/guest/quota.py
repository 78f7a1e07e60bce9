"""Enforces a session's disk quota, on any file system and without privileges.

While a job runs, the guest samples the disk's free space (`free_space.py`). It scans the session's files
(`disk_usage.py`) when the disk has lost more than the session had left (`disk_account.py`). If the scan finds
too much, the guest stops the jobs that wrote it (`write_monitor.py`).
"""

from __future__ import annotations

import time

from .disk_account import SLACK_BYTES, DiskAccount
from .disk_usage import MIB, UsageScan, estimate_disk_usage, estimate_freed_bytes
from .requests import Request, RequestError, encode_error
from .write_monitor import WriteMonitor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Generator, Iterator

    from .job import Job
    from .loop import EventLoop, Timer

MAX_WRITE_RATE = 2048 * MIB
"""In bytes per second. Samples are spaced so that a writer this fast cannot use up the headroom unnoticed."""
MIN_INTERVAL, MAX_INTERVAL = 0.01, 0.25
QUIET_SECONDS, QUIET_INTERVAL = 5, 0.1
"""After `QUIET_SECONDS` with no new job and no writing, samples are at least `QUIET_INTERVAL` apart."""
SLICE_SECONDS = 0.01
"""How long a scan runs before it lets the event loop handle requests."""
SLOW_SCAN_SECONDS = 0.5


class DiskQuota:
    """Decides when to sample and when to scan, refuses writes that would not fit, and stops writing jobs.

    A scan runs in slices on the event loop, so the methods that may need a scan take a callback.
    """

    def __init__(self, loop: EventLoop, list_jobs: Callable[[], list[Job]], settings: dict[str, Any]) -> None:
        self._loop = loop
        self._list_jobs = list_jobs
        self._account = DiskAccount(settings)
        self._writers = WriteMonitor(list_jobs)
        self._has_scanned = self._is_scanning = False
        self._has_released = False
        """Whether preallocated space was released, and no job has reported that yet."""
        self._timer: Timer | None = None
        self._rest_until = self._checked_writers_at = self._busy_at = time.monotonic()
        self._waiting: list[Callable[[], object]] = []
        """The callbacks to call after the next scan."""

    @property
    def room(self) -> int:
        """An upper bound on the bytes that the session may add."""
        account = self._account
        return account.ceiling - max(0, account.used - account.space.freed)

    def before_job(self) -> list[int] | None:
        """Start sampling. Return the job's soft and hard RLIMIT_FSIZE if the session is over its quota."""
        self._busy_at = time.monotonic()
        if not self._is_scanning:
            if self._timer is None:
                self._restart_sampling()
            self._schedule_poll()
        return self._account.get_file_size_limit()

    def after_job(self, notices: list[str], callback: Callable[[], object]) -> None:
        """Add any notices about the quota to `notices`, and call `callback`. This rarely has to wait."""
        account = self._account

        def add_notices() -> None:
            if self._has_released:
                self._has_released = False
                notices.append(
                    "Space that a file had set aside was given back, "
                    f"since it went past {account.describe_ceiling()}."
                )
            if account.is_exceeded:
                notices.append(
                    f"Its files take {account.used / MIB:,.1f} MiB, "
                    f"which is past {account.describe_ceiling()}. Writing is limited "
                    "until you delete some, or kill the processes that hold deleted ones open."
                )
            callback()

        account.sample()
        if account.is_exceeded:
            self._scan_then(add_notices)
        elif account.is_scan_due:
            self._scan_without_delaying(add_notices)
        else:
            add_notices()

    def admit_edit(self, request: Request, callback: Callable[[], object]) -> None:
        """Like `admit`, for the net size of an edit's steps. An edit that adds nothing is always allowed."""
        steps = [step for step in request.arguments["steps"] if step["action"] != "move"]
        written = sum(estimate_disk_usage(len(step["data"])) for step in steps if step["action"] == "write")
        self.admit(request, written - sum(estimate_freed_bytes(step["path"]) for step in steps), callback)

    def admit(self, request: Request, size: int, callback: Callable[[], object]) -> None:
        """Call `callback` if the session may add `size` bytes. Otherwise, fail the request."""
        account = self._account

        def decide() -> None:
            try:
                if size > 0 and account.used + size > account.ceiling:
                    raise self.build_error()
                if not request.finished:
                    callback()
                    self.record_change(size)
            except Exception as error:
                request.finish(encode_error(error))

        if self._timer is None and not self._is_scanning:
            self._restart_sampling()
        else:
            account.sample()
        if size > 0 and (account.used + account.space.taken + size > account.ceiling or account.is_scan_due):
            request.on_cancel = lambda: request.finish({"kind": "stopped"})
            if size <= min(SLACK_BYTES, account.ceiling - account.used):
                self._scan_without_delaying(decide)
            else:
                self._scan_then(decide)
        else:
            decide()

    def record_change(self, size: int) -> None:
        """Record bytes that the session is known to have written or freed.

        Samples of free space miss the session's writes when another session deletes files at the same time.
        """
        self._account.space.record_change(size)

    def build_error(self) -> RequestError:
        message = (
            f"Nothing was written, because it would go past {self._account.describe_ceiling()}. "
            f"The session holds {self._account.used / MIB:,.1f} MiB. Delete files first."
        )
        return RequestError(message, "limit_exceeded")

    def _restart_sampling(self) -> None:
        # No job has run since the previous sample, so the changes since then are not this session's.
        self._account.space.skip_changes()
        self._account.sample()
        if not self._has_scanned:
            self._start_scan()

    def _schedule_poll(self) -> None:
        """Schedule the next poll. A pending poll is never postponed, or a stream of jobs could prevent it."""
        interval = self._get_poll_interval()
        if self._timer is not None:
            interval = min(interval, self._timer.when - time.monotonic())
            self._timer.cancel()
        self._timer = self._loop.call_later(interval, self._poll)

    def _get_poll_interval(self) -> float:
        account = self._account
        room = account.headroom - account.space.taken
        if account.share is None:
            room = min(room, -account.space.get_shortage()[0])
        minimum = QUIET_INTERVAL if time.monotonic() - self._busy_at > QUIET_SECONDS else MIN_INTERVAL
        return min(MAX_INTERVAL, max(minimum, room / MAX_WRITE_RATE))

    def _poll(self) -> None:
        self._timer = None
        if self._is_scanning:
            return
        self._account.sample()
        interval = self._get_poll_interval()
        if self._account.is_scan_due or self._is_scan_stale():
            active, self._checked_writers_at = self._writers.active(), time.monotonic()
            written = sum(active.values())
            if written > SLACK_BYTES:
                self._busy_at = self._checked_writers_at
            # Scan only if this session's jobs have run, so that other sessions' writes cause no scans.
            if written > self._account.headroom or (active and time.monotonic() > self._rest_until):
                self._start_scan()
                return
            interval = max(interval, MAX_INTERVAL / 5)
        if self._list_jobs():
            self._timer = self._loop.call_later(interval, self._poll)

    def _is_scan_stale(self) -> bool:
        """Return whether an occasional check is due, for writes that others' deletions have hidden."""
        seconds = max(2, 100 * self._account.scan_seconds, 20 * self._account.headroom / MAX_WRITE_RATE)
        return time.monotonic() - self._checked_writers_at > seconds

    def _scan_then(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)
        if not self._is_scanning:
            self._start_scan()

    def _scan_without_delaying(self, callback: Callable[[], object]) -> None:
        """Scan, but call `callback` first if scans are slow. The scan may be due only to others' writes."""
        if self._account.scan_seconds < SLOW_SCAN_SECONDS:
            self._scan_then(callback)
        else:
            callback()
            self._scan_then(lambda: None)

    def _start_scan(self) -> None:
        self._is_scanning = True
        self._run_slice(self._scan_and_enforce())

    def _run_slice(self, steps: Iterator[None]) -> None:
        deadline = time.monotonic() + SLICE_SECONDS
        for _ in steps:
            if time.monotonic() > deadline:
                self._loop.call_later(0, lambda: self._run_slice(steps))
                return
        self._is_scanning = False
        if self._waiting:
            self._start_scan()
        elif self._list_jobs():
            self._schedule_poll()  # the headroom has changed

    def _scan_and_enforce(self) -> Iterator[None]:
        """Scan the session's files. If they take too much, stop the writers and free preallocated space."""
        account = self._account
        # A callback that arrives during this scan waits for the next, since this scan may miss its changes.
        waiting, self._waiting = self._waiting, []
        before, had_scanned, was_exceeded = account.used, self._has_scanned, account.is_exceeded
        threshold, changed_from = account.used + account.headroom, account.scanned_at
        try:
            scan = yield from self._scan(changed_from, before)
            is_too_much = account.used > max(account.ceiling, threshold if was_exceeded else 0)
            is_preallocated = is_too_much and scan.preallocated > (account.used - account.ceiling) // 2
            if is_too_much and had_scanned:
                # A waiting callback means that a job has just ended, and that job was probably the writer.
                any_active = (was_exceeded or is_preallocated) and not waiting
                notice = f"It was killed, because it wrote past {account.describe_ceiling()}."
                if self._writers.stop(account.used - before, notice, any_active=any_active):
                    self._writers.resume()
                    yield from self._scan(changed_from, before)
            if is_preallocated:
                used_before_release, account.share = account.used, None
                yield from self._scan(changed_from, before, release=True)
                self._has_released = account.used < used_before_release
        finally:
            self._writers.resume()
        if is_too_much or account.used < account.tolerated or not was_exceeded:
            account.tolerated = account.used
        self._has_scanned = True
        account.update_excess()
        self._writers.reset()
        # Resting keeps scans to a tenth of the time, or to half of it while the usage is growing.
        self._rest_until = time.monotonic() + (9 if account.used <= before else 1) * account.scan_seconds
        for callback in waiting:
            callback()

    def _scan(
        self, changed_from: float, used_before: int, *, release: bool = False
    ) -> Generator[None, None, UsageScan]:
        account = self._account
        account.sample()
        headroom, started_at = account.headroom, time.time()
        pause_above = SLACK_BYTES if account.needs_share else headroom
        scan = account.begin_scan(changed_from, release=release)
        check_at = time.monotonic() + SLICE_SECONDS
        for _ in scan.steps():
            # Pause fast writers, which could fill the disk during a long scan.
            if time.monotonic() > check_at:
                check_at = time.monotonic() + 5 * SLICE_SECONDS
                if self._has_scanned:
                    self._writers.pause(pause_above)
            yield None
        account.finish_scan(scan, started_at, used_before, headroom)
        return scan
