"""The guest's view of one running job. `job_runner.py` starts jobs and keeps them up to date."""

from __future__ import annotations

import signal
import time

from ..protocol import process_tree
from . import subreaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Protocol

    class _Handle(Protocol):
        """The part of `job_runner.SubreaperHandle` that a job uses."""

        pid: int
        clock: SubreaperClock

        def send_order(self, order: bytes) -> None: ...
        def kill_tree(self) -> None: ...
        def shut_down(self) -> None: ...


class SubreaperClock:
    """The most CPU time that one subreaper and its descendants are known to have used, over all its jobs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.seconds = 0.0


class Job:
    """A process and all its descendants.

    `exit_code` is set when the first process exits, and `is_tree_gone` when no descendant is left either.
    `on_change` is called after each change. `tags` are the keys by which `JobRunner.kill_tagged_jobs` finds
    the job.
    """

    def __init__(self, handle: _Handle) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.is_tree_gone = False
        self.counts_as_activity = True
        self.is_metered = False
        """Whether its CPU time counts as the session's usage. That of the guest's own functions does not."""
        self.clock = handle.clock
        self.tags: tuple[object, ...] = ()
        self.on_change: Callable[[], object] = lambda: None
        self.started_at = time.monotonic()
        self.notices: list[str] = []
        """Notices about what the session's limits have done to the job."""
        self.cgroup_counts_at_start: list[int] = []
        self.on_quota_exceeded: Callable[[], object] | None = None
        """Stops the job when it writes past the disk quota. It is None for a job that only reads."""
        self._handle = handle

    @property
    def was_killed(self) -> bool:
        return self.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL)

    def processes(self) -> list[int]:
        return [] if self.is_tree_gone else process_tree.list_descendants(self._handle.pid)

    def abort(self) -> None:
        """Kill the job together with its subreaper. The processes are gone when this returns."""
        if not self.is_tree_gone:
            self._handle.shut_down()

    def terminate(self) -> None:
        """Have the subreaper send SIGTERM to the job's processes."""
        if not self.is_tree_gone:
            self._handle.send_order(subreaper.TERMINATE)

    def kill(self) -> None:
        """Have the subreaper kill the job's processes. `on_change` reports when they are gone."""
        if not self.is_tree_gone:
            self._handle.kill_tree()
