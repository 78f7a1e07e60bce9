"""The state that the guest keeps for each session."""

from __future__ import annotations

from ..protocol.known_secrets import merge_secrets
from . import kept_folders, shell_startup, sudo
from .processes import ProcessTable
from .programs import ProgramRunner
from .requests import Request
from .server import GuestServer
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class SessionState:
    """One session's shell state, background processes and Python programs."""

    def __init__(self, shell: ShellState, processes: ProcessTable, programs: ProgramRunner) -> None:
        self.shell = shell
        self.processes = processes
        self.programs = programs


class SessionTable:
    """The sessions that share this environment, such as a parent and its children, by session reference."""

    initial_shell: ShellState
    """Each session starts with a copy of this. `read_startup_files` or `restore_shells` sets it."""

    def __init__(self, server: GuestServer, bundle: dict[str, Any]) -> None:
        self._server = server
        self._runner = server.runner
        self._bundle = bundle
        self._sessions: dict[str, SessionState] = {}

    def read_startup_files(self) -> None:
        """Build the initial shell, which can take seconds."""
        settings = self._bundle["settings"]
        kept_folders.prepare_ephemeral_home(settings)
        self._set_initial_shell(shell_startup.build_initial_shell(self._runner, settings))
        kept_folders.hand_over_home(settings)

    def export_shells(self) -> dict[str, Any]:
        by_session = {ref: session.shell.export() for ref, session in self._sessions.items()}
        return {"initial": self.initial_shell.export(), "sessions": by_session}

    def restore_shells(self, saved: dict[str, Any]) -> None:
        """Take over the shells that the guest's previous code exported."""
        shell = ShellState(self._bundle["settings"]["workspace"], saved["initial"]["variables"])
        shell.restore(saved["initial"])
        self._set_initial_shell(shell)
        for session_ref, state in saved["sessions"].items():
            self._sessions[session_ref] = self._create(session_ref)
            self._sessions[session_ref].shell.restore(state)

    def __contains__(self, session_ref: str) -> bool:
        return session_ref in self._sessions

    def get(self, request: Request) -> SessionState:
        """Return the state of the session that sent `request`, creating it on first use.

        If the request carries the session's `env`, the state is brought up to date with it first.
        """
        session_ref = request.session_ref
        if session_ref not in self._sessions:
            self._sessions[session_ref] = self._create(session_ref)
        session = self._sessions[session_ref]
        if "session_env" in request.arguments:
            variables, secrets = request.arguments.pop("session_env")
            session.shell.set_session_variables(variables, self.initial_shell.variables)
            if not secrets.keys() <= self._server.secrets.keys():
                self._server.secrets = merge_secrets(self._server.secrets, secrets)
        return session

    def close(self, session_refs: list[str]) -> None:
        """Kill the commands of these sessions, and drop their state."""
        for session_ref in self._sessions.keys() & session_refs:
            self._runner.kill_tagged_jobs(self._sessions.pop(session_ref).shell)

    def _set_initial_shell(self, shell: ShellState) -> None:
        shell.pty_prelude = sudo.configure(self._runner.loop, self._bundle["settings"], shell.variables)
        self.initial_shell = shell

    def _create(self, session_ref: str) -> SessionState:
        def emit_event(event: dict[str, Any]) -> None:
            self._server.emit_event({**event, "session_ref": session_ref})

        shell = self.initial_shell.copy(self._bundle["settings"]["workspace"])
        processes = ProcessTable(self._runner, shell, emit_event)
        return SessionState(
            shell, processes, ProgramRunner(self._runner, shell, self._bundle, self._server.executions)
        )
