"""The state that the guest keeps for each session."""

from __future__ import annotations

from . import shell_startup, sudo
from .job_runner import JobRunner
from .processes import ProcessTable
from .programs import ProgramRunner
from .requests import Request
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .processes import EventCallback


class SessionState:
    """One session's shell state, background processes and Python programs."""

    def __init__(self, shell: ShellState, processes: ProcessTable, programs: ProgramRunner) -> None:
        self.shell = shell
        self.processes = processes
        self.programs = programs


class SessionTable:
    """The sessions that share this environment, such as a parent and its children, by session reference."""

    def __init__(self, runner: JobRunner, bundle: dict[str, Any], emit_event: EventCallback) -> None:
        """Read the shell's start-up files, which can take seconds."""
        self._runner = runner
        self._bundle = bundle
        self._emit_event = emit_event
        self._sessions: dict[str, SessionState] = {}
        shell = shell_startup.build_initial_shell(runner, bundle["settings"])
        shell.pty_prelude = sudo.configure(runner.loop, bundle["settings"], shell.variables)
        self.initial_shell = shell
        """Each session starts with a copy of this."""

    def get(self, request: Request) -> SessionState:
        """Return the state of the session that sent `request`, creating it on first use."""
        session_ref = request.session_ref
        if session_ref not in self._sessions:
            self._sessions[session_ref] = self._create(session_ref)
        return self._sessions[session_ref]

    def close(self, session_refs: list[str]) -> None:
        """Kill the commands of these sessions, and drop their state."""
        for session_ref in self._sessions.keys() & session_refs:
            self._runner.kill_tagged_jobs(self._sessions.pop(session_ref).shell)

    def _create(self, session_ref: str) -> SessionState:
        def emit_event(event: dict[str, Any]) -> None:
            self._emit_event({**event, "session_ref": session_ref})

        shell = self.initial_shell.copy(self._bundle["settings"]["workspace"])
        processes = ProcessTable(self._runner, shell, emit_event)
        return SessionState(shell, processes, ProgramRunner(self._runner, shell, self._bundle))
