"""Runs Python programs for `execute_code`. Each is forked from a warm interpreter (`interpreter.py`)."""

from __future__ import annotations

import json
import os
import socket
import sys
from contextlib import ExitStack, suppress

from . import spawn_support
from .capture import LiveOutputSender, OutputCapture
from .executions import ExecutionTable
from .foreground import ForegroundJob, send_result
from .job_runner import JobRunner
from .pipes import ChildDescriptors
from .requests import Request
from .shell_state import ShellState, which
from .subreaper import keep_only_control_socket
from .tool_socket import ToolSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TOOL_SOCKET_FD = 230
INTERPRETER_MODULES = (
    "guest.descriptors",
    "guest.hermes_tools",
    "guest.interpreter",
    "guest.subreaper",
    "guest.spawn_support",
    "protocol.frames",
    "protocol.process_tree",
)
# An interpreter reads these variables only at start-up, so a change to one needs a new interpreter.
STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "LD_", "DYLD_", "HOME", "PYENV_")


class ProgramRunner:
    """Handles the `program` requests of one session."""

    def __init__(
        self, runner: JobRunner, shell: ShellState, bundle: dict[str, Any], executions: ExecutionTable
    ) -> None:
        self._executions = executions
        self._runner = runner
        self._shell = shell
        self._sources: dict[str, str] = bundle["sources"]
        self._bytecode: dict[str, str] = bundle["bytecode"]
        self._home: str = bundle["settings"]["home"]
        self._configured_python: bool = bundle["settings"]["python_is_configured"]

    def python(self) -> str:
        """Return the interpreter that `pip install` in the session's shell would install for."""
        variables = self._shell.variables
        roots = (variables.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
        active = which("python", ":".join(f"{root}/bin" for root in roots if root))
        on_path = None if self._configured_python else which("python3", variables.get("PATH", ""))
        return active or on_path or sys.executable

    def run(self, request: Request) -> None:
        """Start a program, relay its tool calls, and reply with its exit code and output when it ends."""
        loop = self._runner.loop
        cwd = self._shell.cwd(request.notices)
        live = LiveOutputSender(loop, request)
        stdout = OutputCapture(live, "stdout", request.arguments["keep_bytes"])
        stderr = OutputCapture(live, "stderr", request.arguments["keep_bytes"])
        # multiprocessing's spawn method imports the main module again, from its file.
        script = os.path.join(self._home, f"program-{os.urandom(6).hex()}.py")
        spawn_support.write_modules(self._home, self._sources)

        def flush_output() -> None:
            """Send pending output, so that text printed before a call is shown before the call."""
            output.drain()
            errors.drain()
            live.flush()

        def close_tool_socket() -> None:
            tool_socket.close()
            for path in (script, script + spawn_support.TOOL_SOCKET_SUFFIX):
                with suppress(OSError):
                    os.unlink(path)

        with ChildDescriptors(loop) as child_fds, ExitStack() as on_failure:
            output, out_fd = child_fds.output(stdout.add)
            errors, err_fd = child_fds.output(stderr.add)
            ours, theirs = socket.socketpair()
            fds = {
                0: child_fds.devnull(),
                1: out_fd,
                2: err_fd,
                TOOL_SOCKET_FD: child_fds.own(theirs.detach()),
            }
            tool_socket = ToolSocket(loop, request, ours, flush_output, self._executions.forget)
            on_failure.callback(close_tool_socket)
            tool_socket.listen_for_children(script + spawn_support.TOOL_SOCKET_SUFFIX)
            description = {
                "code": request.arguments["code"],
                "script": script,
                "cwd": cwd,
                "env": {
                    **self._shell.variables,
                    "PWD": cwd,
                    spawn_support.PROGRAM_VARIABLE: f"{tool_socket.key}:{script}",
                },
                "tool_socket": TOOL_SOCKET_FD,
            }
            python = self.python()
            handle = self._runner.acquire(
                self._get_interpreter_key(python, cwd),
                lambda control: self._exec_interpreter(control, python, cwd, err_fd),
            )
            job = handle.run(description, fds)
            on_failure.pop_all()

        def on_end() -> None:
            errors.drain()
            errors.close()
            close_tool_socket()
            if run.stopped:  # also kill whatever the program's commands left running
                self._runner.kill_tagged_jobs(request.arguments["call_id"], only_leftovers=True)
            live.flush()
            streams = {"stdout": stdout.summary(), "stderr": stderr.summary()}
            send_result(self._runner, request, job, stopped=run.stopped, **streams)

        run = ForegroundJob(loop, job, output, on_end, leave_children=False)
        request.on_cancel = run.stop

    def _get_interpreter_key(self, python: str, cwd: str) -> object:
        """Return everything that a warm interpreter must have been started with to be reused."""
        variables = self._shell.variables
        startup = {name: value for name, value in variables.items() if name.startswith(STARTUP_VARIABLES)}
        # The directory matters to a relative PYTHONPATH, and to a version manager's choice of Python.
        return python, startup, cwd

    def _exec_interpreter(self, control: socket.socket, python: str, cwd: str, errors: int) -> None:
        """In a forked child, replace the process with `python`, running `interpreter.py`."""
        bundle = {
            "entry": "guest.interpreter",
            "sources": {name: self._sources[name] for name in INTERPRETER_MODULES},
            "bytecode": {name: self._bytecode.get(name) for name in ("python", *INTERPRETER_MODULES)},
        }
        os.dup2(ChildDescriptors(self._runner.loop).memory_file(json.dumps(bundle).encode()), 0)
        os.dup2(errors, 2)  # so that the program's output shows why an interpreter could not start
        keep_only_control_socket(control).detach()
        try:
            os.chdir(cwd)
            os.execve(python, [python, "-u", "-c", self._sources["guest.loader"]], self._shell.variables)
        except OSError as error:
            os.write(2, os.fsencode(f"Cannot run {python}: {error.strerror}\n"))
