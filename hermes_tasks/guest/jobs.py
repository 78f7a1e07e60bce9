"""The guest's side of its keepers: starting jobs under them, and hearing how the jobs end."""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import nullcontext, suppress
from importlib import import_module

from ..protocol import process_tree
from . import descriptors, subreaper
from .loop import Loop, Timer
from .pipes import ChildEnds, Pipe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .limits import Limits
    from .quota import Quota

KEEPER_PATIENCE = 2.0


class Job:
    """A process and its descendants. `alone` means that none of them is left."""

    def __init__(self, handle: KeeperHandle) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.alone = False
        self.counts_as_activity = True
        self.owners: tuple[object, ...] = ()
        self.on_change: Callable[[], object] = lambda: None
        self.started_at = time.monotonic()
        self.notices: list[str] = []
        """What the session's limits have done to it."""
        self.events_before: list[int] = []
        self.stop_writing: Callable[[], object] | None = None
        """How the quota stops it. It is None for a job that only reads."""
        self._handle = handle

    @property
    def was_killed(self) -> bool:
        return self.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL)

    def processes(self) -> list[int]:
        return [] if self.alone else process_tree.list_descendants(self._handle.pid)

    def abort(self) -> None:
        """Kills it with its keeper, so that its processes are gone when this returns."""
        if not self.alone:
            self._handle.dismiss()

    def terminate(self) -> None:
        if not self.alone:
            self._handle.order(subreaper.TERMINATE)

    def kill(self) -> None:
        if not self.alone:
            self._handle.kill_tree()


class KeeperHandle:
    def __init__(self, pool: KeeperPool, pid: int, control: socket.socket, kind: object) -> None:
        self.pid = pid
        self.kind = kind
        self.job: Job | None = None
        self.watched: dict[str, int | None] = {}
        self._pool = pool
        self._control = control
        self._unread = b""
        self._overdue: Timer | None = None
        self._pipe = Pipe(pool.loop, os.dup(control.fileno()), self._hear)
        self._pipe.on_close = self._gone

    def run(self, description: dict[str, Any], fds: dict[int, int]) -> Job:
        """Starts a job. `fds` maps each descriptor number that it will have to one of ours."""
        job, pool = Job(self), self._pool
        if "function" not in description:
            job.stop_writing = job.abort
        if pool.limits is not None:
            job.events_before, job.notices = pool.limits.before_job()
        if pool.quota is not None and (file_size := pool.quota.before_job()) and job.stop_writing:
            description = {**description, "file_size": file_size}
        with ChildEnds(pool.loop) as ends:
            holder = ends.holding(json.dumps({**description, "fds": list(fds)}).encode())
            # If the keeper has just died, the job ends when its socket is read.
            with suppress(ConnectionError):
                descriptors.send(self._control, subreaper.RUN, [holder, *fds.values()])
        self.job = job
        return job

    def order(self, order: bytes) -> None:
        self._pipe.write(order)

    def kill_tree(self) -> None:
        self.order(subreaper.KILL)
        if self._overdue is None:
            self._overdue = self._pool.loop.later(KEEPER_PATIENCE, self.dismiss)

    def check(self) -> bool:
        """Whether the keeper is alive and has loaded nothing that has changed since."""
        self._pipe.drain()
        return not self._pipe.closed and all(modified(path) == was for path, was in self.watched.items())

    def dismiss(self) -> None:
        self._pipe.close()

    def _hear(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for facts in map(json.loads, lines):
            if "watched" in facts:
                self.watched = facts["watched"]
            else:
                self._update(facts)

    def _update(self, facts: dict[str, Any]) -> None:
        job = self.job
        if job is None:
            return
        if self._pool.quota is not None:
            self._pool.quota.note_change(facts.get("written", 0))
        job.pid = facts.get("pid", job.pid)
        job.exit_code = facts.get("exit_code")
        job.alone = facts.get("alone", False)
        if job.alone:
            self.job = None
            if self._overdue is not None:
                self._overdue.cancel()
                self._overdue = None
        job.on_change()
        if job.alone:
            job.on_change, job.stop_writing = lambda: None, None
            self._pool.trim(self)

    def _gone(self) -> None:
        self._control.close()
        job = self.job
        if job is not None and job.pid and job.exit_code is None:
            process_tree.send_signal(-job.pid, signal.SIGKILL)
        # Without a way to adopt its orphans, the keeper must be left to kill them as it ends.
        if job is None or process_tree.LINUX:
            process_tree.send_signal(self.pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        self._pool.forget(self)
        if job is not None:
            exit_code = -signal.SIGKILL if job.exit_code is None else job.exit_code
            self._update({"exit_code": exit_code, "alone": True})


class KeeperPool:
    """Keeps one idle keeper for commands and one for programs, because starting one costs milliseconds."""

    def __init__(self, loop: Loop, warm_seconds: float) -> None:
        self.loop = loop
        self._warm_seconds = warm_seconds
        self._cooling: Timer | None = None
        self.last_job_ended = 0.0
        self.is_closed = False
        self.limits: Limits | None = None
        self.quota: Quota | None = None
        self._handles: dict[int, KeeperHandle] = {}

    def jobs(self) -> list[Job]:
        return [handle.job for handle in self._handles.values() if handle.job is not None]

    def explain(self, job: Job, output: bytes, *, is_background: bool = False) -> list[str]:
        """Returns the notices for a job that has ended. `output` is the last that it printed."""
        found = self.limits.explain(job, output, is_background=is_background) if self.limits else []
        return list(dict.fromkeys([*job.notices, *found]))

    @property
    def busy(self) -> bool:
        return any(job.counts_as_activity for job in self.jobs())

    def run(self, description: dict[str, Any], fds: dict[int, int]) -> Job:
        """Starts a command (`argv`) or a call of one of the guest's own functions (`function`)."""
        return self.take(None, _serve_commands).run(description, fds)

    def take(self, kind: object, become_keeper: Callable[[socket.socket], object]) -> KeeperHandle:
        if self.limits is not None:
            self.limits.make_room()
        for handle in list(self._handles.values()):
            if handle.job is None and handle.kind == kind:
                if handle.check():
                    return handle
                handle.dismiss()
        ours, theirs = socket.socketpair()
        with theirs, self.limits.forking() if self.limits else nullcontext():
            pid = os.fork()
            if pid == 0:
                try:
                    # The collector must not close the guest's descriptors, whose numbers get new uses here.
                    gc.freeze()
                    if self.limits is not None:
                        self.limits.enter()
                    become_keeper(theirs)
                finally:
                    os._exit(subreaper.CANNOT_START)
        self._handles[pid] = KeeperHandle(self, pid, ours, kind)
        return self._handles[pid]

    def trim(self, newest: KeeperHandle) -> None:
        self.last_job_ended = time.monotonic()
        for handle in list(self._handles.values()):
            same_use = (handle.kind is None) == (newest.kind is None)
            if handle is not newest and handle.job is None and same_use:
                handle.dismiss()
        if self._cooling is not None:
            self._cooling.cancel()
        self._cooling = self.loop.later(self._warm_seconds, self._dismiss_idle_interpreters)

    def _dismiss_idle_interpreters(self) -> None:
        """One is half of an environment's memory."""
        for handle in list(self._handles.values()):
            if handle.job is None and handle.kind is not None:
                handle.dismiss()

    def forget(self, handle: KeeperHandle) -> None:
        del self._handles[handle.pid]
        process_tree.kill_descendants(spare=self._handles)

    def kill_jobs_of(self, owner: object, *, only_left_over: bool = False) -> None:
        for handle in list(self._handles.values()):
            job = handle.job
            if job is not None and owner in job.owners and not (only_left_over and job.exit_code is None):
                handle.dismiss()

    def close(self) -> None:
        self.is_closed = True
        process_tree.kill_descendants()
        for handle in list(self._handles.values()):
            handle.dismiss()


def modified(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def keep_only(control: socket.socket) -> socket.socket:
    """Moves `control` to descriptor 3 and closes every later one."""
    os.dup2(control.fileno(), 3)
    os.set_inheritable(3, True)
    for name in os.listdir("/dev/fd"):
        if int(name) > 3:
            with suppress(OSError):
                os.close(int(name))
    return socket.socket(fileno=3)


def _function(job: dict[str, Any]) -> Any:
    module, _, name = job.get("function", "").partition(".")
    return getattr(import_module(f"{__package__}.{module}"), name) if module else None


def _serve_commands(control: socket.socket) -> None:
    job = subreaper.Keeper(keep_only(control)).serve(prepare=_function)
    if "function" in job:
        from .requests import outcome

        with open(1, "w", closefd=False) as output:
            json.dump(outcome(lambda: _function(job)(**job["arguments"])), output)
        os._exit(0)
    for signum in subreaper.IGNORED_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execve(job["argv"][0], job["argv"], job["env"])
    except OSError as error:
        print(f"Cannot run {job['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
