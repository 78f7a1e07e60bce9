"""The bookkeeping of the disk quota: how much a session holds, and how much it may hold."""

from __future__ import annotations

import os
import resource
import time

from ..protocol import process_tree
from .disk_usage import MIB, UsageScan
from .free_space import CLOCK_MARGIN, FreeSpaceMonitor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SLACK_BYTES = MIB
"""What a session that is over its quota may still write. git and package managers write as they delete."""
MAX_EXCESS_BYTES = 32 * MIB
"""After a session has added this much while over its quota, its commands cannot write at all."""


class DiskAccount:
    """Combines the latest scan of a session's files with the samples of free space that were taken since.

    The session's ceiling is its quota, or its share of the free space while the disk is nearly full.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._limit: int = settings["limits"]["disk"]
        self.space = FreeSpaceMonitor([*self._own_folders(), *settings["limits"]["borrowed"]], self._limit)
        self.used = 0
        """The bytes that the latest scan found."""
        self.tolerated = 0
        """While the session is over its ceiling, it may keep this much, plus `SLACK_BYTES`."""
        self.share: int | None = None
        """What the session may hold while its disk is nearly full. It is None at other times."""
        self._started_at = self.scanned_at = self.space.had_room_at
        self.scan_seconds = 0.0
        self._free_at_sharing = 0
        """The lowest free space from which the share was computed."""
        self._first_excess: int | None = None
        """The lowest usage since the session went over its ceiling."""

    @property
    def ceiling(self) -> int:
        return self._limit if self.share is None else min(self._limit, self.share)

    @property
    def is_exceeded(self) -> bool:
        return self.used > self.ceiling

    @property
    def headroom(self) -> int:
        """The bytes that the session could add, as of the latest scan, before its jobs are stopped."""
        allowed = self.tolerated + SLACK_BYTES if self.is_exceeded else self.ceiling
        return allowed - self.used

    @property
    def needs_share(self) -> bool:
        """Whether a disk has become nearly full, and the session's share has yet to be computed."""
        return self.share is None and self.space.get_shortage()[0] > 0

    @property
    def is_scan_due(self) -> bool:
        """Whether the session may have gone over its ceiling, or back under it, since the latest scan."""
        if self.space.taken > self.headroom or (self.is_exceeded and self.space.freed):
            return True
        return self.needs_share

    def sample(self) -> None:
        """Sample the free space, and drop the share if the disk has much more room again."""
        self.space.sample()
        if self.share is not None:
            shortage, free = self.space.get_shortage()
            if shortage <= 0 or free > 2 * self._free_at_sharing + SLACK_BYTES:
                self.share = None
                self.update_excess()

    def begin_scan(self, changed_from: float, *, release: bool) -> UsageScan:
        """Return a scan for the caller to run and pass to `finish_scan`. Call `sample` first."""
        space, needs_share = self.space, self.needs_share
        space.taken = space.freed = 0
        return UsageScan(
            self._own_folders(),
            self._settings["limits"]["borrowed"] if space.taken_total > SLACK_BYTES else [],
            started_at=self._started_at,
            recent_from=max(changed_from, space.had_room_at - 1) if needs_share else changed_from,
            release=release,
            # A running program could notice a change of mode, so unlock only if the contents could matter.
            unlock=needs_share or self.used + space.taken_total > self.ceiling,
        )

    def finish_scan(self, scan: UsageScan, started_at: float, used_before: int, headroom_before: int) -> None:
        # The session is not charged more for changed files in borrowed folders than the disks have lost.
        used = scan.own + min(scan.added, self.space.taken_total)
        if scan.is_complete:
            self.used = used
        else:
            self.used = max(used, self.used)
            self.space.taken += headroom_before + 1  # this makes another scan due
        self.scanned_at, self.scan_seconds = started_at - CLOCK_MARGIN, time.time() - started_at
        self.sample()
        self._update_share(max(0, min(scan.recent, self.used - used_before, self.space.taken_since_had_room)))

    def get_file_size_limit(self) -> list[int] | None:
        """Return the soft and hard RLIMIT_FSIZE for a new job, or None if the session is within its quota."""
        if self._first_excess is None:
            return None
        if self.used - self._first_excess > MAX_EXCESS_BYTES:
            return [0, 0]
        return [SLACK_BYTES, resource.getrlimit(resource.RLIMIT_FSIZE)[1]]

    def update_excess(self) -> None:
        """Record that the session is over its ceiling, or lift RLIMIT_FSIZE if it no longer is."""
        if self.is_exceeded:
            self._first_excess = min(self.used, self._first_excess or self.used)
        elif self._first_excess is not None:
            self._first_excess = None
            process_tree.set_soft_limit(resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def describe_ceiling(self) -> str:
        if self.ceiling < self._limit:
            return "the session's share of a disk that is nearly full"
        return f"the session's disk quota of {self._limit // MIB:,} MiB (terminal.container_disk)"

    def _update_share(self, recent: int) -> None:
        """On a nearly full disk, let the session add a quarter of the free space, or a 64th if it is large.

        `recent` is the most that the session can have added since the disk last had room. Whatever part of
        that went into the disk's reserve is treated as still free, and so counts against the share.
        """
        shortage, free = self.space.get_shortage()
        if shortage <= 0:
            return
        from_reserve = 0
        if self.share is None:
            self._free_at_sharing, from_reserve = free, min(recent, shortage)
        self._free_at_sharing = min(self._free_at_sharing, free)
        available = free + from_reserve
        share = self.used - from_reserve + available // (4 if self.used < available else 64)
        self.share = share if self.share is None else min(self.share, share)

    def _own_folders(self) -> list[str]:
        limits = self._settings["limits"]
        folders = [*map(self._settings.get, ("own_workspace", "own_home")), *limits["scratch"]]
        return [os.path.expanduser(it) for it in folders if it and it not in limits["borrowed"]]
