"""Watches the free space of a session's disks, which is much cheaper than scanning the session's files."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from .disk_usage import ENTRY_BYTES, MIB

MAX_RESERVE_BYTES = 2048 * MIB
CLOCK_MARGIN = 0.02
"""File timestamps come from a coarse clock, and can be this many seconds behind `time.time()`."""


class Disk:
    """One file system. Sampling its free space takes one system call, however many files it has.

    Free inodes count as `ENTRY_BYTES` each. The disk is nearly full when less than `reserve` is free.
    """

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_PATH)
        self._last = info = os.fstatvfs(self._fd)
        size = info.f_blocks * info.f_frsize
        self.reserve = min(MAX_RESERVE_BYTES, min(size, info.f_files * ENTRY_BYTES or size) // 10)

    @property
    def free(self) -> int:
        free = self._last.f_bavail * self._last.f_frsize
        return min(free, self._last.f_favail * ENTRY_BYTES) if self._last.f_files else free

    def sample(self) -> int:
        """Return the net bytes that all users of the disk have taken since the previous sample."""
        before = self._last
        with suppress(OSError):
            self._last = os.fstatvfs(self._fd)
        taken = (before.f_bfree - self._last.f_bfree) * before.f_frsize
        return taken + (before.f_ffree - self._last.f_ffree) * ENTRY_BYTES


def find_disks(folders: list[str]) -> list[Disk]:
    """Return the distinct writable file systems that hold `folders`."""
    by_device = {}
    for folder in folders:
        with suppress(OSError):
            if not os.statvfs(folder).f_flag & os.ST_RDONLY:
                by_device[os.stat(folder).st_dev] = folder
    return [Disk(folder) for folder in by_device.values()]


class FreeSpaceMonitor:
    """Adds up how much space the disks lose and regain while the session's jobs run.

    Other sessions write to the same disks, so the sums are upper bounds on what this session did.
    """

    def __init__(self, folders: list[str], quota_bytes: int) -> None:
        self.taken = self.freed = 0
        """Since the latest scan started."""
        self.taken_total = 0
        self.had_room_at = time.time() - CLOCK_MARGIN
        """The time of the latest sample at which no disk was into its reserve."""
        self.taken_since_had_room = 0
        self._disks = find_disks(folders)
        self._quota_bytes = quota_bytes

    def record_change(self, size: int) -> None:
        """Record bytes that the session may have added or, if `size` is negative, freed."""
        self.taken += max(0, size)
        self.taken_total += max(0, size)
        self.taken_since_had_room += max(0, size)
        self.freed += max(0, -size)

    def sample(self) -> None:
        for disk in self._disks:
            self.record_change(disk.sample())
        if self.get_shortage()[0] <= 0:
            self.had_room_at, self.taken_since_had_room = time.time(), 0

    def skip_changes(self) -> None:
        """Ignore whatever has happened on the disks since the previous sample."""
        for disk in self._disks:
            disk.sample()

    def get_shortage(self) -> tuple[int, int]:
        """Return how far the fullest disk is into its reserve, which may be negative, and its free bytes."""
        shortages = ((disk.reserve - disk.free, disk.free) for disk in self._disks)
        return max(shortages, default=(-self._quota_bytes, 0))
