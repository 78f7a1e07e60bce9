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
    from typing import Any, Callable

ROOT = "root"
"""Names the root's shell in a save, since its session reference changes when it is reopened or forked."""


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
        self.unused_changes: dict[str, dict[str, Any]] = {}
        """The saved changes (`shell_changes.py`) of the sessions that have no state here yet."""

    def read_startup_files(self) -> None:
        """Build the initial shell, which can take seconds. This runs the event loop until it is done."""
        settings, loop = self._bundle["settings"], self._runner.loop
        kept_folders.prepare_ephemeral_home(settings)

        def finish(shell: ShellState) -> None:
            self._set_initial_shell(shell)
            loop.running = False

        shell_startup.build_initial_shell(self._runner, settings, finish)
        loop.run()
        loop.running = True
        kept_folders.hand_over_home(settings)

    def read_startup_files_again(self, on_done: Callable[[], object]) -> None:
        """Build the initial shell from files that have been restored since, unless a session has used it."""
        settings = self._bundle["settings"]
        if self._sessions or not settings["shell_init_files"]:
            on_done()
            return
        written = kept_folders.list_startup_output(settings)

        def finish(shell: ShellState) -> None:
            kept_folders.disown(settings, written)
            if not self._sessions:
                self._set_initial_shell(shell)
            on_done()

        shell_startup.build_initial_shell(self._runner, settings, finish)

    def export_shells(self) -> dict[str, Any]:
        by_session = {ref: session.shell.export() for ref, session in self._sessions.items()}
        return {"initial": self.initial_shell.export(), "sessions": by_session, "unused": self.unused_changes}

    def restore_shells(self, saved: dict[str, Any]) -> None:
        """Take over the shells that the guest's previous code exported."""
        shell = ShellState(self._bundle["settings"]["workspace"], saved["initial"]["variables"])
        shell.restore(saved["initial"])
        self._set_initial_shell(shell)
        self.unused_changes = saved["unused"]
        for session_ref, state in saved["sessions"].items():
            self._sessions[session_ref] = self._create(session_ref)
            self._sessions[session_ref].shell.restore(state)

    def get_shells(self) -> dict[str, ShellState]:
        """Return each session's shell, oldest first, under the name that it has in a save."""
        return {self._get_saved_name(ref): session.shell for ref, session in self._sessions.items()}

    def load_changes(self, saved: dict[str, dict[str, Any]], *, keep_existing: bool) -> None:
        """Give each shell its saved changes, now or when its session first comes.

        They replace a shell's own changes. With `keep_existing` they fill in what it has not changed.
        """
        from .shell_changes import drop_overridden

        self.unused_changes = {**saved, **self.unused_changes} if keep_existing else dict(saved)
        for name, shell in self.get_shells().items():
            shell.loads += 1
            if not keep_existing:
                shell.reset(self.initial_shell)
            elif changes := self.unused_changes.get(name):
                self.unused_changes[name] = drop_overridden(changes, shell, self.initial_shell)
            self._apply_unused_changes(name, shell)

    def __contains__(self, session_ref: str) -> bool:
        return session_ref in self._sessions

    def get(self, request: Request) -> SessionState:
        """Return the state of the session that sent `request`, creating it on first use.

        If the request carries the session's `env`, the state is brought up to date with it first.
        """
        session_ref = request.session_ref
        if is_new := session_ref not in self._sessions:
            self._sessions[session_ref] = self._create(session_ref)
        session = self._sessions[session_ref]
        if "session_env" in request.arguments:
            variables, secrets = request.arguments.pop("session_env")
            session.shell.set_session_variables(variables, self.initial_shell.variables)
            if not secrets.keys() <= self._server.secrets.keys():
                self._server.secrets = merge_secrets(self._server.secrets, secrets)
        if is_new:
            self._apply_unused_changes(self._get_saved_name(session_ref), session.shell)
        return session

    def close(self, session_refs: list[str]) -> None:
        """Kill the commands of these sessions, and drop their state."""
        for session_ref in session_refs:
            self.unused_changes.pop(session_ref, None)
            if session := self._sessions.pop(session_ref, None):
                self._runner.kill_tagged_jobs(session.shell)

    def _get_saved_name(self, session_ref: str) -> str:
        is_root = session_ref.partition(".")[0] == self._bundle["settings"]["root_session"]
        return ROOT if is_root else session_ref

    def _apply_unused_changes(self, name: str, shell: ShellState) -> None:
        if changes := self.unused_changes.pop(name, None):
            from .shell_changes import apply  # most guests never need it

            apply(changes, shell, self._bundle["settings"]["variables"])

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
