"""The base class for backends whose guest is a child process of the worker.

Each guest has a folder in the state folder (its `home`), with its socket, its log and its process id. That is
how another worker on the same machine finds it.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from hermes_tasks.backends import bundle, cgroups, guest_sources, limits
from hermes_tasks.backends.base import NEEDS_PYTHON, Backend, BackendError, Spec
from hermes_tasks.backends.crashes import log_guest_error, log_guest_exit
from hermes_tasks.protocol.crash_report import read_crash
from hermes_tasks.protocol.folders import get_latest_mtime, list_folder, remove_tree

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchPlan:
    """How to start one guest."""

    argv: list[str]
    """The command. It must contain the environment's id, so that `destroy` can detect a reused pid."""
    env: dict[str, str]
    settings: dict[str, Any]
    """The result of `bundle.guest_settings`."""
    start_timeout: float = 30
    scratch: tuple[str, ...] = ()
    """The session's folders on disk besides its workspace, as the guest sees them. The quota counts them."""


class SubprocessBackend(Backend):
    """A backend that runs the guest on the worker's machine, directly or under a wrapper such as bwrap."""

    @abstractmethod
    def plan_launch(self, spec: Spec, home: Path) -> LaunchPlan:
        """Return how to start the guest. The command must end in `bundle.bootstrap_command`.

        A wrapper must pass its standard input on, since that is the guest's listening socket.
        """

    can_adopt = True

    def adopt(self, warm_id: str, workspace: str) -> bool:
        """Rename the workspace's folder. A bind mount of it keeps working."""
        with suppress(OSError):
            if not (self._workspaces / workspace).exists():
                (self._workspaces / warm_id).rename(self._workspaces / workspace)
                return True
        return False

    def place(self) -> str:
        return self.context.state.id

    def create(self, spec: Spec) -> socket.socket:
        home = self.context.state.folder("guests", self.context.namespace, spec.id)
        if not (self._workspaces / spec.workspace).exists():
            spec = replace(spec, new_parts=[*spec.new_parts, "workspace"])
        plan = self.plan_launch(spec, home)
        with ExitStack() as on_failure:
            if not spec.is_temporary:
                on_failure.callback(_remove_if_empty, self._workspaces / spec.workspace)
            stream = on_failure.enter_context(_spawn_guest(plan, home, has_limits=self._has_limits))
            descriptors: list[int] = []
            if self._has_limits:
                plan = self._apply_limits(plan, home, descriptors)
            _send_bundle(stream, plan, home / "log", spec, descriptors)
            on_failure.pop_all()
            return stream

    def attach(self, environment: str) -> socket.socket | None:
        try:
            return _connect(self._guests / environment)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except OSError as error:  # the worker is out of descriptors, or the guest's backlog is full
            raise BackendError(f"Its guest cannot be reached: {error.strerror or error}") from error

    def destroy(self, environment: str) -> None:
        home = self._guests / environment
        log_guest_error(environment, read_crash(str(home)), is_fatal=True)
        with suppress(OSError, ValueError, psutil.Error):
            guest_process = psutil.Process(int((home / "pid").read_bytes()))
            if any(environment in word for word in guest_process.cmdline()):
                (home / "pid").unlink()  # so that this kill is not logged as a crash
                _kill_tree(guest_process)
        _cgroup_for(home).remove()
        remove_folder(home)

    def ran_out_of_memory(self, environment: str) -> bool:
        """Compare the cgroup's count of kills with the guest's own. A kill that it saw hit only a command."""
        home = self._guests / environment
        with suppress(OSError, ValueError), open(home / "kills", "rb") as seen:
            return _cgroup_for(home).memory_kills() > int(seen.read(20) or 0)
        return False

    def environments(self) -> list[str]:
        return [path.name for path in self._guests.glob("*")]

    def workspaces(self) -> list[str]:
        return list_folder(str(self._workspaces))

    def workspace_modified(self, workspace: str) -> float:
        return get_latest_mtime(str(self._workspaces / workspace))

    def remove_workspace(self, workspace: str) -> None:
        remove_folder(self._workspaces / workspace)
        if (self._workspaces / workspace).exists():
            raise BackendError(f"The worker's user may not remove all that is in the workspace {workspace}")

    def own_workspace(self, spec: Spec) -> Path:
        """Return the folder of the session's workspace, and create it if it is missing."""
        return self.context.state.folder("workspaces", self.context.namespace, spec.workspace)

    @property
    def _has_limits(self) -> bool:
        """Whether the profile's limits on memory, processes and disk apply."""
        return True

    def _apply_limits(self, plan: LaunchPlan, home: Path, descriptors: list[int]) -> LaunchPlan:
        """Put a guest that is waiting for its bundle in a cgroup, and return the plan with its limits.

        The files that the guest needs in order to watch the limits are opened and added to `descriptors`.
        """
        terminal, pid = self.terminal, int((home / "pid").read_bytes())
        parents = cgroups.prepare_parents() if terminal.container_memory or terminal.process_limit else []
        # Record the parents for a later worker, which may itself be in a different cgroup.
        (home / "cgroups").write_bytes(b"\0".join(bytes(parent.path) for parent in parents))
        cgroup = _cgroup_for(home)
        try:
            cgroup.create(
                parents, memory=terminal.container_memory * limits.MIB, processes=terminal.process_limit
            )
            cgroup.add(pid)
            controllers, event_files = [it for p in parents for it in p.controllers], cgroup.event_files()
        except OSError as error:
            logger.warning("The environment %s gets rlimits, since its cgroup failed. %s", home.name, error)
            controllers, event_files = [], []
        try:
            descriptors.append(os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY))
        except OSError:
            descriptors.append(os.open(os.devnull, os.O_WRONLY))
        descriptors.append(os.open(home / "kills", os.O_WRONLY | os.O_CREAT, 0o600))
        descriptors += [os.open(path, os.O_RDONLY) for path in event_files]
        settings = plan.settings
        borrowed = [] if settings["own_workspace"] else [settings["cwd"]]
        given = limits.for_guest(terminal, in_cgroup=controllers, scratch=plan.scratch, borrowed=borrowed)
        return replace(plan, settings=settings | {"limits": given})

    @property
    def _guests(self) -> Path:
        return self.context.state.path / "guests" / self.context.namespace

    @property
    def _workspaces(self) -> Path:
        return self.context.state.path / "workspaces" / self.context.namespace


def _spawn_guest(plan: LaunchPlan, home: Path, *, has_limits: bool) -> socket.socket:
    """Start the guest's process with a listening socket as its input, and return a connection to that."""
    with (
        ExitStack() as on_failure,
        socket.socket(socket.AF_UNIX) as listener,
        open(home / "log", "wb") as log,
    ):
        with _socket_path(home) as path:
            listener.bind(path)
        listener.listen()
        # Connect before starting the guest, so that it notices if this worker dies before the handshake.
        stream = on_failure.enter_context(_connect(home))
        try:
            child = subprocess.Popen(
                plan.argv,
                stdin=listener.fileno(),  # the only descriptor that every wrapper passes on
                stdout=log,
                stderr=log,
                cwd="/",
                env=plan.env,
                start_new_session=True,
            )
        except OSError as error:
            raise BackendError(f"{plan.argv[0]}: {error.strerror}. {NEEDS_PYTHON}") from None
        threading.Thread(
            target=_reap, args=(child, home, has_limits), name="guest-reaper", daemon=True
        ).start()
        (home / "pid").write_text(str(child.pid), encoding="ascii")
        on_failure.pop_all()
        return stream


def _reap(child: subprocess.Popen[bytes], home: Path, has_limits: bool) -> None:
    """Wait for a guest to exit. Kill a limited guest that is stopped, since it cannot enforce its limits."""
    if has_limits:
        with suppress(ChildProcessError, psutil.Error):
            change = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            if change and change.si_code == os.CLD_STOPPED:
                logger.warning(
                    "The guest of the environment %s was stopped, and so kept no limits.", home.name
                )
                _kill_tree(psutil.Process(child.pid))
    code = child.wait()
    if (home / "pid").exists():
        log_guest_exit(home.name, code)


def _kill_tree(guest_process: psutil.Process) -> None:
    for process in [guest_process, *guest_process.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()


def _send_bundle(
    stream: socket.socket, plan: LaunchPlan, log: Path, spec: Spec, descriptors: list[int]
) -> None:
    """Send the bundle and `descriptors`, close the descriptors, and wait for the guest's answer."""

    def log_tail() -> str:
        with suppress(OSError):
            return log.read_text(encoding="utf-8", errors="replace")[-500:].strip()
        return ""

    def send() -> None:
        with suppress(OSError):
            if descriptors:
                socket.send_fds(sender, [b" "], descriptors)
            sender.sendall(
                bundle.encode("guest.main", settings=plan.settings, bytecode=guest_sources.get_bytecode())
            )
        for fd in (*descriptors, sender.detach()):
            os.close(fd)

    # Send from a thread, since nothing reads the socket while a wrapper is still fetching its image.
    sender = stream.dup()
    sender.settimeout(plan.start_timeout)
    threading.Thread(target=send, name="guest-bundle", daemon=True).start()
    try:
        line = bundle.read_line(
            stream, plan.start_timeout, lambda: spec.progress(log_tail().rpartition("\n")[2])
        )
    except (EOFError, OSError):
        output = log_tail()
        is_wrapper_error = output.startswith(("bwrap:", "FATAL:", "ERROR"))
        is_python_missing = "execvp" in output or "executable" in output
        if is_wrapper_error and not is_python_missing:
            raise BackendError(output) from None
        raise BackendError(NEEDS_PYTHON + (f". It said: {output}" if output else "")) from None
    bundle.parse_answer(line)


def _cgroup_for(home: Path) -> cgroups.Cgroup:
    parents = b""
    with suppress(OSError):
        parents = (home / "cgroups").read_bytes()
    return cgroups.Cgroup(home.name, [Path(os.fsdecode(it)) for it in parents.split(b"\0") if it])


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove_folder(folder: Path) -> None:
    """Remove as much of a folder as the worker's user may."""
    with suppress(OSError):
        remove_tree(folder)


def _connect(home: Path) -> socket.socket:
    with ExitStack() as on_failure, _socket_path(home) as path:
        stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        stream.settimeout(5)
        stream.connect(path)
        stream.settimeout(None)
        on_failure.pop_all()
        return stream


@contextmanager
def _socket_path(home: Path) -> Iterator[str]:
    """Yield the path of the guest's socket. On Linux it goes through /proc, to stay under 108 bytes."""
    folder = os.open(home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/socket" if sys.platform == "linux" else str(home / "socket")
    finally:
        os.close(folder)
