"""Python programs, as the guest sees them: a job under a warm interpreter, and its tool calls."""

from __future__ import annotations

import hmac
import json
import os
import socket
import sys
from contextlib import ExitStack, suppress

from ..protocol import frames
from . import descriptors, spawn_support
from .capture import Capture, LiveOutput
from .foreground import Foreground, answer
from .jobs import KeeperPool, keep_only
from .loop import READ, Loop
from .pipes import ChildEnds, Pipe
from .requests import Request
from .shell_state import Shell, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

DOOR_FD = 230
INTERPRETER_MODULES = (
    "guest.descriptors",
    "guest.hermes_tools",
    "guest.interpreter",
    "guest.subreaper",
    "guest.spawn_support",
    "protocol.frames",
    "protocol.process_tree",
)
# An interpreter reads these only as it starts, so a change needs a new one.
STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "LD_", "DYLD_", "HOME", "PYENV_")


class Door:
    """A program's private way to call tools.

    The program passes in sockets of its own, and has one call at a time on each, so threads and forked
    children need no lock and cannot get each other's replies. A child that `spawn` or `forkserver` starts
    inherits no descriptor, so it sends its sockets to a socket file, together with `key`.
    """

    def __init__(
        self, loop: Loop, request: Request, door: socket.socket, before_call: Callable[[], None]
    ) -> None:
        self._before_call = before_call
        self._loop = loop
        self._request = request
        self._door = door
        self._callers: dict[int, Pipe] = {}
        self._count = 0
        self._held_back: list[tuple[int, str, bytes]] = []
        self._unanswered: dict[int, int] = {}
        """For each caller whose call the worker has, the size of its arguments."""
        self._for_children: socket.socket | None = None
        self.key = os.urandom(16).hex()
        door.setblocking(False)
        loop.watch(door.fileno(), READ, self._admit)
        request.on_reply = self._reply

    def open_to_children(self, path: str) -> None:
        self._for_children = listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.setblocking(False)
        # In a folder that is full or gone, the program itself still has its tools.
        with suppress(OSError):
            spawn_support.with_short_path(path, listener.bind)
            self._loop.watch(listener.fileno(), READ, lambda: self._admit_child(listener))

    def _admit_child(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError):
            key, fds = descriptors.receive(listener, len(self.key))
            for fd in fds:
                (self._listen if hmac.compare_digest(key, self.key.encode()) else os.close)(fd)

    def close(self) -> None:
        self._held_back.clear()
        for door in filter(None, (self._door, self._for_children)):
            self._loop.watch(door.fileno(), READ, None)
            door.close()
        for caller in list(self._callers.values()):
            caller.close()

    def _admit(self) -> None:
        with suppress(BlockingIOError):
            knock, fds = descriptors.receive(self._door)
            if not knock:
                self._loop.watch(self._door.fileno(), READ, None)
            for fd in fds:
                self._listen(fd)

    def _listen(self, fd: int) -> None:
        self._count += 1
        number = self._count
        decoder = frames.MessageDecoder(frames.MAX_CALL_BYTES + frames.MAX_FRAME_BYTES)

        def on_data(data: bytes) -> None:
            try:
                for _, payload in decoder.feed(data):
                    call = frames.parse(payload)
                    if not isinstance(call["body"], bytes):
                        raise ValueError
                    self._held_back.append((number, str(call["tool"])[:300], call["body"]))
                    self._send_calls()
            except (frames.FrameError, KeyError, ValueError):
                self._callers[number].close()

        self._callers[number] = Pipe(self._loop, fd, on_data)
        self._callers[number].on_close = lambda: self._callers.pop(number)

    def _send_calls(self) -> None:
        """Sends those that the worker has room for. A small call may pass a large one."""
        calls, self._held_back = self._held_back, []
        for number, tool, body in calls:
            room = frames.MAX_UNANSWERED_BYTES - sum(self._unanswered.values())
            if len(body) > room or number in self._unanswered:
                self._held_back.append((number, tool, body))
            else:
                self._unanswered[number] = len(body)
                self._before_call()
                self._request.send("call", id=number, tool=tool, body=body)

    def _reply(self, reply: dict[str, Any]) -> None:
        self._unanswered.pop(reply["id"], None)
        self._send_calls()
        caller = self._callers.get(reply["id"])
        if caller is not None:
            caller.write(b"".join(frames.encode(0, {"value": reply["value"]})))


class Programs:
    def __init__(self, pool: KeeperPool, shell: Shell, bundle: dict[str, Any]) -> None:
        self._pool = pool
        self._shell = shell
        self._sources: dict[str, str] = bundle["sources"]
        self._bytecode: dict[str, str] = bundle["bytecode"]
        self._home: str = bundle["settings"]["home"]
        self._configured_python: bool = bundle["settings"]["python_is_configured"]

    def python(self) -> str:
        """The interpreter that `pip install` in the session's shell would install for."""
        variables = self._shell.variables
        roots = (variables.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
        active = which("python", ":".join(f"{root}/bin" for root in roots if root))
        on_path = None if self._configured_python else which("python3", variables.get("PATH", ""))
        return active or on_path or sys.executable

    def run(self, request: Request) -> None:
        loop = self._pool.loop
        cwd = self._shell.cwd(request.notices)
        live = LiveOutput(loop, request)
        stdout = Capture(live, "stdout", request.arguments["keep_bytes"])
        stderr = Capture(live, "stderr", request.arguments["keep_bytes"])
        # multiprocessing's spawn method imports the main module again, from its file.
        script = os.path.join(self._home, f"program-{os.urandom(6).hex()}.py")
        spawn_support.write_modules(self._home, self._sources)

        def send_output() -> None:
            """So that what a program printed before a call is shown before that call."""
            output.drain()
            errors.drain()
            live.flush()

        def close_door() -> None:
            door.close()
            for path in (script, script + spawn_support.SOCKET_SUFFIX):
                with suppress(OSError):
                    os.unlink(path)

        with ChildEnds(loop) as ends, ExitStack() as on_failure:
            output, out_fd = ends.output(stdout.add)
            errors, err_fd = ends.output(stderr.add)
            ours, theirs = socket.socketpair()
            fds = {0: ends.nothing(), 1: out_fd, 2: err_fd, DOOR_FD: ends.own(theirs.detach())}
            door = Door(loop, request, ours, send_output)
            on_failure.callback(close_door)
            door.open_to_children(script + spawn_support.SOCKET_SUFFIX)
            description = {
                "code": request.arguments["code"],
                "script": script,
                "cwd": cwd,
                "env": {**self._shell.variables, "PWD": cwd, spawn_support.VARIABLE: f"{door.key}:{script}"},
                "door": DOOR_FD,
            }
            python = self.python()
            handle = self._pool.take(
                self._kind(python, cwd),
                lambda control: self._become_interpreter(control, python, cwd, err_fd),
            )
            job = handle.run(description, fds)
            on_failure.pop_all()

        def on_end() -> None:
            errors.drain()
            errors.close()
            close_door()
            if run.stopped:  # and with it whatever its commands have left running
                self._pool.kill_jobs_of(request.arguments["call_id"], only_left_over=True)
            live.flush()
            streams = {"stdout": stdout.summary(), "stderr": stderr.summary()}
            answer(self._pool, request, job, stopped=run.stopped, **streams)

        run = Foreground(loop, job, output, on_end, leave_children=False)
        request.on_cancel = run.stop

    def _kind(self, python: str, cwd: str) -> object:
        variables = self._shell.variables
        startup = {name: value for name, value in variables.items() if name.startswith(STARTUP_VARIABLES)}
        # The directory counts because a relative PYTHONPATH, and a version manager's choice, depend on it.
        return python, startup, cwd

    def _become_interpreter(self, control: socket.socket, python: str, cwd: str, errors: int) -> None:
        bundle = {
            "entry": "guest.interpreter",
            "sources": {name: self._sources[name] for name in INTERPRETER_MODULES},
            "bytecode": {name: self._bytecode.get(name) for name in ("python", *INTERPRETER_MODULES)},
        }
        os.dup2(ChildEnds(self._pool.loop).holding(json.dumps(bundle).encode()), 0)
        os.dup2(errors, 2)  # so that an interpreter that cannot start says why
        keep_only(control).detach()
        try:
            os.chdir(cwd)
            os.execve(python, [python, "-u", "-c", self._sources["guest.loader"]], self._shell.variables)
        except OSError as error:
            os.write(2, os.fsencode(f"Cannot run {python}: {error.strerror}\n"))
