"""A session's disk quota, kept without privilege on any file system.

While a job runs, the guest samples the disk's free space. It counts the session's files only when the disk
has lost more than the session had left, and then stops the jobs that wrote too much.
"""

from __future__ import annotations

import os
import resource
import time

from ..protocol import process_tree
from .disk_usage import MIB, UsageScan, estimate_disk_usage, estimate_freed_bytes, find_disks
from .requests import Request, RequestError, encode_error
from .write_monitor import WriteMonitor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Generator, Iterator

    from .jobs import JobRunner
    from .loop import Timer

MAX_WRITE_RATE = 2048 * MIB
"""In bytes a second. Samples are so close that such a writer cannot use up the headroom between two."""
MIN_INTERVAL, MAX_INTERVAL = 0.01, 0.25
QUIET_SECONDS, QUIET_INTERVAL = 5, 0.1
"""After that long with no new job and none seen writing, samples are at least this far apart."""
SLICE_SECONDS = 0.01
SLOW_COUNT_SECONDS = 0.5
SLACK_BYTES = MIB
"""What a session past its quota may still write, since git and package managers write as they delete."""
MAX_EXCESS_BYTES = 32 * MIB
"""Once it has added this much while past its quota, its commands can write nothing."""


class DiskQuota:
    def __init__(self, runner: JobRunner, settings: dict[str, Any]) -> None:
        self._runner = runner
        self._settings = settings
        self._limit: int = settings["limits"]["disk"]
        self._disks = find_disks([*self._own_folders(), *settings["limits"]["borrowed"]])
        self._writers = WriteMonitor(runner)
        self._started_at = self._had_room_at = self._counted_at = (
            time.time() - 0.02
        )  # a file's clock is coarse
        self._used = 0
        self._is_counted = False
        self._count_seconds = 0.0
        # What the disks have lost and gained since the last count, and lost in all, while jobs ran.
        self._taken = self._freed = self._taken_total = 0
        self._taken_since_had_room = 0
        self._share: int | None = None
        """What the session may hold while its disk is nearly full."""
        self._free_at_sharing = 0
        """The least free space that the share was worked out from."""
        self._first_excess: int | None = None
        self._tolerated_usage = 0
        """Past its quota, what it held when it was last stopped."""
        self._has_released = False
        self._timer: Timer | None = None
        self._is_counting = False
        self._rest_until = self._polled_at = self._busy_at = time.monotonic()
        self._waiting: list[Callable[[], object]] = []

    @property
    def _ceiling(self) -> int:
        return self._limit if self._share is None else min(self._limit, self._share)

    @property
    def _is_exceeded(self) -> bool:
        return self._used > self._ceiling

    @property
    def _headroom(self) -> int:
        return (self._tolerated_usage + SLACK_BYTES if self._is_exceeded else self._ceiling) - self._used

    def before_job(self) -> list[int] | None:
        """Starts watching. Past the quota, it returns the job's soft and hard limits on a file's size."""
        self._busy_at = time.monotonic()
        if not self._is_counting:
            if self._timer is None:
                self._restart_sampling()
            self._schedule()
        if self._first_excess is None:
            return None
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        return [0, 0] if self._used - self._first_excess > MAX_EXCESS_BYTES else [SLACK_BYTES, hard]

    def after_job(self, notices: list[str], callback: Callable[[], object]) -> None:
        """Calls `callback` once `notices` says whether the session is past its quota: usually at once."""

        def add_notices() -> None:
            if self._has_released:
                self._has_released = False
                notices.append(
                    "Space that a file had set aside was given back, "
                    f"since it went past {self._describe_limit()}."
                )
            if self._is_exceeded:
                notices.append(self._describe_excess())
            callback()

        self._sample()
        if self._is_exceeded:
            self._count_then(add_notices)
        elif self._is_count_due():
            self._count_without_delaying(add_notices)
        else:
            add_notices()

    def admit_edit(self, request: Request, callback: Callable[[], object]) -> None:
        """An edit that adds nothing is always allowed."""
        steps = [step for step in request.arguments["steps"] if step["action"] != "move"]
        written = sum(estimate_disk_usage(len(step["data"])) for step in steps if step["action"] == "write")
        self.admit(request, written - sum(estimate_freed_bytes(step["path"]) for step in steps), callback)

    def admit(self, request: Request, size: int, callback: Callable[[], object]) -> None:
        """Calls `callback` if the session may add `size` bytes, and otherwise fails the request."""

        def decide() -> None:
            try:
                if size > 0 and self._used + size > self._ceiling:
                    raise self.build_error()
                if not request.finished:
                    callback()
                    self.record_change(size)
            except Exception as error:
                request.finish(encode_error(error))

        if self._timer is None and not self._is_counting:
            self._restart_sampling()
        else:
            self._sample()
        if size > 0 and (self._used + self._taken + size > self._ceiling or self._is_count_due()):
            request.on_cancel = lambda: request.finish({"kind": "stopped"})
            is_small = size <= min(SLACK_BYTES, self._ceiling - self._used)
            (self._count_without_delaying if is_small else self._count_then)(decide)
        else:
            decide()

    def record_change(self, size: int) -> None:
        """Notes bytes that the session may have added or freed. The sums are upper bounds.

        What the session is known to have written is added too, since a sample misses as much of that as
        others have deleted meanwhile.
        """
        self._taken += max(0, size)
        self._taken_total += max(0, size)
        self._taken_since_had_room += max(0, size)
        self._freed += max(0, -size)

    @property
    def room(self) -> int:
        """The most that the session may be able to add."""
        return self._ceiling - max(0, self._used - self._freed)

    def build_error(self) -> RequestError:
        message = (
            f"Nothing was written, because it would go past {self._describe_limit()}. "
            f"The session holds {self._used / MIB:,.1f} MiB. Delete files first."
        )
        return RequestError(message, "limit_exceeded")

    def _describe_limit(self) -> str:
        if self._ceiling < self._limit:
            return "the session's share of a disk that is nearly full"
        return f"the session's disk quota of {self._limit // MIB:,} MiB (terminal.container_disk)"

    def _describe_excess(self) -> str:
        return (
            f"Its files take {self._used / MIB:,.1f} MiB, which is past {self._describe_limit()}. "
            "Writing is limited until you delete some, or kill the processes that hold deleted ones open."
        )

    def _own_folders(self) -> list[str]:
        limits = self._settings["limits"]
        folders = [*map(self._settings.get, ("own_workspace", "own_home")), *limits["scratch"]]
        return [os.path.expanduser(it) for it in folders if it and it not in limits["borrowed"]]

    def _restart_sampling(self) -> None:
        """No job has run since the last sample, so what the disks have lost since is not the session's."""
        for disk in self._disks:
            disk.sample()
        self._sample()
        if not self._is_counted:
            self._start_count()

    def _sample(self) -> None:
        for disk in self._disks:
            self.record_change(disk.sample())
        shortage, free = self._shortage()
        if shortage <= 0:
            self._had_room_at, self._taken_since_had_room = time.time(), 0
        if self._share is not None and (shortage <= 0 or free > 2 * self._free_at_sharing + SLACK_BYTES):
            self._share = None
            self._update_excess()

    def _shortage(self) -> tuple[int, int]:
        """How far the fullest disk is into its reserve, and what it has free."""
        return max(((disk.reserve - disk.free, disk.free) for disk in self._disks), default=(-self._limit, 0))

    def _is_count_due(self) -> bool:
        if self._taken > self._headroom or (self._is_exceeded and self._freed):
            return True
        return self._share is None and self._shortage()[0] > 0

    def _is_count_stale(self) -> bool:
        """What others delete hides as much of what the session writes, so a rare count is needed anyway."""
        seconds = max(2, 100 * self._count_seconds, 20 * self._headroom / MAX_WRITE_RATE)
        return time.monotonic() - self._polled_at > seconds

    def _schedule(self) -> None:
        """It never puts a sample off, or a stream of new jobs could."""
        interval = self._interval()
        if self._timer is not None:
            interval = min(interval, self._timer.when - time.monotonic())
            self._timer.cancel()
        self._timer = self._runner.loop.call_later(interval, self._poll)

    def _interval(self) -> float:
        room = self._headroom - self._taken
        if self._share is None:
            room = min(room, -self._shortage()[0])
        minimum = QUIET_INTERVAL if time.monotonic() - self._busy_at > QUIET_SECONDS else MIN_INTERVAL
        return min(MAX_INTERVAL, max(minimum, room / MAX_WRITE_RATE))

    def _poll(self) -> None:
        self._timer = None
        if self._is_counting:
            return
        self._sample()
        interval = self._interval()
        if self._is_count_due() or self._is_count_stale():
            active, self._polled_at = self._writers.active(), time.monotonic()
            if sum(active.values()) > SLACK_BYTES:
                self._busy_at = self._polled_at
            # Other sessions' writing must not keep this one counting.
            if sum(active.values()) > self._headroom or (active and time.monotonic() > self._rest_until):
                self._start_count()
                return
            interval = max(interval, MAX_INTERVAL / 5)
        if self._runner.jobs():
            self._timer = self._runner.loop.call_later(interval, self._poll)

    def _count_then(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)
        if not self._is_counting:
            self._start_count()

    def _count_without_delaying(self, callback: Callable[[], object]) -> None:
        """Others' writing may be all that made a count due, so `callback` does not wait for a slow one."""
        if self._count_seconds < SLOW_COUNT_SECONDS:
            self._count_then(callback)
        else:
            callback()
            self._count_then(lambda: None)

    def _start_count(self) -> None:
        self._is_counting = True
        self._advance(self._count_and_enforce())

    def _advance(self, steps: Iterator[None]) -> None:
        """Counts for a moment, and then lets the loop answer requests."""
        deadline = time.monotonic() + SLICE_SECONDS
        for _ in steps:
            if time.monotonic() > deadline:
                self._runner.loop.call_later(0, lambda: self._advance(steps))
                return
        self._is_counting = False
        if self._waiting:
            self._start_count()
        elif self._runner.jobs():
            self._schedule()  # the headroom has changed

    def _count_and_enforce(self) -> Iterator[None]:
        # Whoever comes later may have changed a folder that has been counted, and waits for the next count.
        waiting, self._waiting = self._waiting, []
        before, was_counted, was_exceeded = self._used, self._is_counted, self._is_exceeded
        threshold, changed_from = self._used + self._headroom, self._counted_at
        try:
            scan = yield from self._measure(changed_from, before)
            is_too_much = self._used > max(self._ceiling, threshold if was_exceeded else 0)
            is_preallocated = is_too_much and scan.preallocated > (self._used - self._ceiling) // 2
            if is_too_much and was_counted:
                # If a job has just ended, it was probably the writer.
                any_active = (was_exceeded or is_preallocated) and not waiting
                notice = f"It was killed, because it wrote past {self._describe_limit()}."
                if self._writers.stop(self._used - before, notice, any_active=any_active):
                    self._writers.resume()
                    yield from self._measure(changed_from, before)
            if is_preallocated:
                held, self._share = self._used, None
                yield from self._measure(changed_from, before, release=True)
                self._has_released = self._used < held
        finally:
            self._writers.resume()
        if is_too_much or self._used < self._tolerated_usage or not was_exceeded:
            self._tolerated_usage = self._used
        self._is_counted = True
        self._update_excess()
        self._writers.reset()
        self._rest_until = time.monotonic() + (9 if self._used <= before else 1) * self._count_seconds
        for callback in waiting:
            callback()

    def _measure(
        self, changed_from: float, used_before: int, *, release: bool = False
    ) -> Generator[None, None, UsageScan]:
        self._sample()
        headroom, started = self._headroom, time.time()
        self._taken = self._freed = 0
        is_short = self._share is None and self._shortage()[0] > 0
        scan = UsageScan(
            self._own_folders(),
            self._settings["limits"]["borrowed"] if self._taken_total > SLACK_BYTES else [],
            started_at=self._started_at,
            recent_from=max(changed_from, self._had_room_at - 1) if is_short else changed_from,
            release=release,
            # A running program could notice, so it is done only when such a folder could hide too much.
            unlock=is_short or self._used + self._taken_total > self._ceiling,
        )
        poll_at = time.monotonic() + SLICE_SECONDS
        for _ in scan.steps():
            # A long count must not give a fast writer time.
            if time.monotonic() > poll_at:
                poll_at = time.monotonic() + 5 * SLICE_SECONDS
                if self._is_counted:
                    self._writers.pause(SLACK_BYTES if is_short else headroom)
            yield None
        # A borrowed file that has changed was not all written by the session.
        used = scan.own + min(scan.added, self._taken_total)
        self._used = used if scan.is_complete else max(used, self._used)
        self._taken += 0 if scan.is_complete else headroom + 1
        self._counted_at, self._count_seconds = started - 0.02, time.time() - started
        self._sample()
        self._set_share(max(0, min(scan.recent, self._used - used_before, self._taken_since_had_room)))
        return scan

    def _set_share(self, recent: int) -> None:
        """On a nearly full disk, each session may add a part of what is free, and a large one less.

        `recent` is the most that the session can have added since the disk last had room.
        """
        shortage, free = self._shortage()
        if shortage <= 0:
            return
        blame = 0
        if self._share is None:
            self._free_at_sharing, blame = free, min(recent, shortage)
        self._free_at_sharing = min(self._free_at_sharing, free)
        share = self._used - blame + (free + blame) // (4 if self._used < free + blame else 64)
        self._share = share if self._share is None else min(self._share, share)

    def _update_excess(self) -> None:
        if self._is_exceeded:
            self._first_excess = min(self._used, self._first_excess or self._used)
        elif self._first_excess is not None:
            self._first_excess = None
            process_tree.set_soft_limit(resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE)[0])
