"""The subreaper: a process between the guest and a job, which can find and kill all the job's processes.

With PR_SET_CHILD_SUBREAPER it inherits the job's orphans, so neither `setsid` nor a double fork escapes. It
kills them when its control socket closes, which covers a guest that was killed with SIGKILL. When a job's
processes are gone, it takes the next job.

The guest (`job_runner.py`) sends one-byte orders. `RUN` comes with descriptors: a file that holds the job's
description as JSON, and then the job's own. The subreaper reports back in lines of JSON.
"""

from __future__ import annotations

import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module

from ..protocol import process_tree
from . import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

RUN, TERMINATE, KILL = b"R", b"T", b"K"
CANNOT_START = 126
IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)
"""Python, or whatever started the worker, ignores these.

They are reset so that commands do not inherit that.
"""
CAUGHT_SIGNALS = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Subreaper:
    """The main loop of a subreaper process. The "leader" is the first process of the current job."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._adopts_orphans = process_tree.adopt_orphans()
        self._leader: int | None = None
        self._exit_code: int | None = None
        self._written = 0
        self._wakeup_read, self._wakeup_write = os.pipe()
        os.set_blocking(self._wakeup_write, False)
        signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
        for signum in CAUGHT_SIGNALS:
            signal.signal(signum, lambda *_: None)

    def serve(self, prepare: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """Run jobs until the guest disconnects. This returns, like `fork`, only in a job's first process.

        It returns the job's description. `prepare` is called with that description in the subreaper, before
        the fork.
        """
        job = None
        while job is None:
            job = self._poll(prepare)
        return job

    def serve_preforked(self, prewarm: Callable[[], object]) -> dict[str, Any]:
        """Like `serve`, but fork each job's process in advance, and call `prewarm` in it while it waits."""
        job = None
        while job is None:
            if self._leader is None:
                job = self._prefork(prewarm)
            if job is None:
                job = self._poll(lambda _: None)
        return job

    def report(self, **fields: object) -> None:
        with suppress(OSError):
            self._control.sendall(json.dumps(fields).encode() + b"\n")

    def _poll(self, prepare: Callable[[dict[str, Any]], object]) -> dict[str, Any] | None:
        """Wait for one signal or order, and handle it. Return a job's description only in its new process."""
        if self._wakeup_read in select.select([self._control.fileno(), self._wakeup_read], [], [])[0]:
            os.read(self._wakeup_read, 4096)
            self._reap({})
            return None
        order, fds = descriptors.receive(self._control)
        if order == RUN:
            prepare(job := _read_job(fds[0]))
            if not self._spawn(job, fds[1:]) and self._fork(fds[1:]) == 0:
                self._detach_child()
                return self._setup_child(job, fds[1:])
        elif order == TERMINATE:
            self._terminate()
        else:
            self._kill()
            if not order:
                os._exit(0)
        return None

    def _prefork(self, prewarm: Callable[[], object]) -> dict[str, Any] | None:
        """Fork a child that reads the next `RUN` order itself. Return the job only in that child.

        If the subreaper or the child exits before the order comes, the other exits too.
        """
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            try:
                pid = os.fork()
            except OSError:
                return None
            if pid:
                child_end.close()
                if not parent_end.recv(1):
                    os._exit(0)
                self._track(pid, [])
                return None
            parent_end.close()
            self._detach_child()
            prewarm()
            order = KILL
            while order != RUN:  # any other order was meant for the previous job
                is_orphan = child_end in select.select([self._control, child_end], [], [])[0]
                order, fds = (b"", []) if is_orphan else descriptors.receive(self._control)
                if not order:
                    os._exit(0)
            child_end.send(RUN)
        return self._setup_child(_read_job(fds[0]), fds[1:])

    def _spawn(self, job: dict[str, Any], fds: list[int]) -> bool:
        """Start a plain command with `posix_spawn`, which is faster than a fork. Return whether that worked.

        After a failure, the caller forks instead, and the child reports the reason.
        """
        if "argv" not in job or job["pty"] or job.get("file_size") or not process_tree.LINUX:
            return False
        moves = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in zip(job["fds"], fds)]
        try:
            for fd in (*fds, self._control.fileno()):
                os.set_inheritable(fd, False)
            os.chdir(job["cwd"])
            argv = job["argv"]
            pid = os.posix_spawn(
                argv[0], argv, job["env"], file_actions=moves, setsid=True, setsigdef=IGNORED_SIGNALS
            )
        except (OSError, NotImplementedError):
            return False
        finally:
            os.chdir("/")
        self._track(pid, fds)
        return True

    def _track(self, pid: int | None, fds: list[int]) -> None:
        """Make `pid` the leader, and report it to the guest. None means that the job could not start."""
        for fd in fds:
            os.close(fd)
        self._leader, self._exit_code = pid, None
        if pid:
            self.report(pid=pid)
        else:
            self.report(exit_code=CANNOT_START, is_tree_gone=True)

    def _fork(self, fds: list[int]) -> int | None:
        # Block signals until the child has reset the subreaper's handlers, which would swallow them.
        signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT_SIGNALS)
        try:
            pid = os.fork()
        except OSError as error:
            pid = None
            os.write(fds[2], f"Cannot start a process: {error.strerror}. Are there too many?\n".encode())
        if pid != 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            self._track(pid, fds)
        return pid

    def _detach_child(self) -> None:
        """In a new child, undo the subreaper's signal handling and start a new session."""
        signal.set_wakeup_fd(-1)
        for signum in (*CAUGHT_SIGNALS, signal.SIGQUIT):
            signal.signal(signum, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.close(self._wakeup_read)
        os.close(self._wakeup_write)
        os.setsid()

    def _setup_child(self, job: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        """In a new child, install the job's descriptors, file size limit, terminal and directory."""
        self._control.close()
        for target, fd in zip(job["fds"], fds):
            os.dup2(fd, target)
        for fd in fds:
            os.close(fd)
        try:
            if job.get("file_size"):
                with suppress(ValueError):  # the limit is already lower
                    resource.setrlimit(resource.RLIMIT_FSIZE, tuple(job["file_size"]))
            if job.get("pty"):
                import termios

                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.chdir(job["cwd"])
        except OSError as error:
            os.write(2, os.fsencode(f"Cannot start in {job['cwd']}: {error.strerror}\n"))
            os._exit(CANNOT_START)
        return job

    def _signal_group(self, signum: int) -> bool:
        # After the leader is reaped, its pid may be reused. The group is then signalled only where orphans
        # cannot be found in any other way.
        if self._leader is None or (self._exit_code is not None and self._adopts_orphans):
            return False
        return process_tree.send_signal(-self._leader, signum)

    def _terminate(self) -> None:
        self._signal_group(signal.SIGTERM)
        for pid in process_tree.list_descendants():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != self._leader or self._exit_code is not None:
                    process_tree.send_signal(pid, signal.SIGTERM)

    def _kill(self) -> None:
        self._signal_group(signal.SIGKILL)
        statuses = process_tree.kill_descendants()
        leader = self._leader
        if (
            leader
            and self._exit_code is None
            and leader not in statuses
            and process_tree.send_signal(leader, signal.SIGKILL)
        ):
            statuses[leader] = os.waitpid(leader, 0)[1]
        self._reap(statuses, killed=True)

    def _reap(self, statuses: dict[int, int], killed: bool = False) -> None:
        """Reap finished children, and report when the leader has exited or the whole tree is gone."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                statuses[pid] = status
            is_tree_gone = False
        except ChildProcessError:
            is_tree_gone = True
        if self._leader is None:
            return
        exited_now = self._leader in statuses and self._exit_code is None
        if exited_now:
            status = statuses[self._leader]
            self._exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        is_tree_gone = is_tree_gone and (killed or not self._signal_group(0))
        if exited_now or is_tree_gone:
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            written = reaped.ru_oublock * 512
            self.report(
                exit_code=self._exit_code,
                is_tree_gone=is_tree_gone,
                written=written - self._written,
                cpu_seconds=reaped.ru_utime + reaped.ru_stime + time.process_time(),
            )
            self._written = written
        if is_tree_gone:
            self._leader = None


def _read_job(fd: int) -> dict[str, Any]:
    with open(fd, "rb") as file:
        job: dict[str, Any] = json.load(file)
    return job


def keep_only_control_socket(control: socket.socket) -> socket.socket:
    """Move `control` to descriptor 3, and close all higher descriptors."""
    os.dup2(control.fileno(), 3)
    os.set_inheritable(3, True)
    for name in os.listdir("/dev/fd"):
        if int(name) > 3:
            with suppress(OSError):
                os.close(int(name))
    return socket.socket(fileno=3)


def _import_function(job: dict[str, Any]) -> Any:
    """Return the guest's function that a job names, or None if the job is a plain command.

    A `launcher` is a function that starts a command in a way of its own, and does not return.
    """
    module, _, name = (job.get("function") or job.get("launcher", "")).partition(".")
    return getattr(import_module(f"{__package__}.{module}"), name) if module else None


def serve_commands(control: socket.socket) -> None:
    """Run a subreaper for commands and functions. Everything after `serve` runs in a job's first process."""
    # Importing a function before the fork means that later jobs need not import it again.
    job = Subreaper(keep_only_control_socket(control)).serve(prepare=_import_function)
    if "function" in job:
        from .requests import run_and_encode

        with open(1, "w", closefd=False) as output:
            json.dump(run_and_encode(lambda: _import_function(job)(**job["arguments"])), output)
        os._exit(0)
    for signum in IGNORED_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    if "launcher" in job:
        _import_function(job)(job)
    try:
        os.execve(job["argv"][0], job["argv"], job["env"])
    except OSError as error:
        print(f"Cannot run {job['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
