"""What a worker can ask of a guest."""

from __future__ import annotations

import os
import sys

from . import commands, shell_startup, sudo
from .file_handlers import FileHandlers
from .jobs import JobRunner
from .processes import ProcessTable
from .programs import ProgramRunner
from .requests import Request
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class SessionState:
    """What each of the sessions that share an environment has for itself."""

    def __init__(self, shell: ShellState, processes: ProcessTable, programs: ProgramRunner) -> None:
        self.shell = shell
        self.processes = processes
        self.programs = programs


class RequestHandlers:
    def __init__(
        self, runner: JobRunner, bundle: dict[str, Any], emit_event: Callable[[dict[str, Any]], None]
    ) -> None:
        self._runner = runner
        self._bundle = bundle
        self._emit_event = emit_event
        self._sessions: dict[str, SessionState] = {}
        _apply_limits(runner, bundle["settings"])
        self._initial = shell = shell_startup.build_initial_shell(runner, bundle["settings"])
        shell.pty_prelude = sudo.configure(runner.loop, bundle["settings"], shell.variables)
        self.files = FileHandlers(runner, lambda request: self._get_session(request).shell)
        self.handlers: dict[str, Callable[[Request], None]] = {
            "command": lambda request: commands.run(runner, self._get_session(request).shell, request),
            "background": lambda request: self._get_session(request).processes.start(request),
            "process": lambda request: self._get_session(request).processes.handle_action(request),
            "program": lambda request: self._get_session(request).programs.run(request),
            **self.files.handlers,
            "info": self._info,
            "close_sessions": self._close_sessions,
        }

    def _get_session(self, request: Request) -> SessionState:
        name = request.session_ref
        if name not in self._sessions:
            shell = self._initial.copy(self._bundle["settings"]["workspace"])
            processes = ProcessTable(
                self._runner, shell, lambda event: self._emit_event({**event, "session_ref": name})
            )
            self._sessions[name] = SessionState(
                shell, processes, ProgramRunner(self._runner, shell, self._bundle)
            )
        return self._sessions[name]

    def _close_sessions(self, request: Request) -> None:
        for name in self._sessions.keys() & request.arguments["shells"]:
            self._runner.kill_jobs_of(self._sessions.pop(name).shell)
        self.files.forget(request.arguments["shells"])
        request.done()

    def _info(self, request: Request) -> None:
        system = os.uname()
        request.done(
            os=system.sysname,
            os_release=system.release,
            machine=system.machine,
            python="{}.{}.{}".format(*sys.version_info),
            cwd=self._get_session(request).shell.cwd(request.notices),
            workspace=self._get_session(request).shell.workspace,
        )


def _apply_limits(runner: JobRunner, settings: dict[str, Any]) -> None:
    """Only a sandbox or a container has any, so no other guest spends time on importing them."""
    if "limits" in settings:
        from .limits import ResourceLimits
        from .quota import DiskQuota

        runner.limits = ResourceLimits(runner, settings)
        runner.quota = DiskQuota(runner, settings) if settings["limits"]["disk"] else None
