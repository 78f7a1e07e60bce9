"""The SSH backend: each environment is a guest on another host, with an SSH connection of its own."""

import shlex
import socket
from typing import Any

from hermes_tasks.backends import bundle, ssh_config, ssh_connection
from hermes_tasks.backends.base import Backend, Spec
from hermes_tasks.backends.crashes import log_guest_error
from hermes_tasks.backends.remote import (
    ANSWER_TIMEOUT,
    Duplex,
    attach_via_proxy,
    call_proxy,
    get_last_modified,
)

REMOVAL_TIMEOUT = 600
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class SshBackend(Backend):
    """Runs the guest on an SSH host, and keeps its files under `~/.hermes-tasks` there."""

    @property
    def destination(self) -> str:
        terminal = self.terminal
        return repr((terminal.ssh_host, terminal.ssh_port, terminal.ssh_user))

    def place(self) -> str:
        *jumps, target = ssh_config.route(self.terminal)
        seen_from = ""
        if target.host in _LOOPBACK:  # this is a different host for each machine that connects to it
            seen_from = jumps[-1].host if jumps else socket.gethostname()
        return f"{target} {seen_from}"

    can_adopt = True

    def adopt(self, warm_id: str, workspace: str) -> bool:
        return True  # the guest switches to the session's folder itself

    def create(self, spec: Spec) -> socket.socket:
        cwd, home = self.terminal.cwd, self._path("guests", spec.id)
        own = None if cwd else self._path("workspaces", spec.workspace)
        settings = bundle.guest_settings(self.terminal, spec, home=home, own_workspace=own, cwd=cwd)
        _, stream = call_proxy(self._execute, self._python, action="spawn", path=home, settings=settings)
        return stream

    def attach(self, environment: str) -> socket.socket | None:
        return attach_via_proxy(self._execute, self._python, environment, self._path("guests", environment))

    def destroy(self, environment: str) -> None:
        answer = self._run_action("destroy", self._path("guests", environment))
        log_guest_error(environment, answer.get("crash"), is_fatal=True)

    def environments(self) -> list[str]:
        return list(map(str, self._run_action("list", self._path("guests"))["names"]))

    def workspaces(self) -> list[str]:
        return list(map(str, self._run_action("list", self._path("workspaces"))["names"]))

    def workspace_modified(self, workspace: str) -> float | None:
        return get_last_modified(self._execute, self._python, self._path("workspaces", workspace))

    def remove_workspace(self, workspace: str) -> None:
        self._run_action("destroy", self._path("workspaces", workspace), REMOVAL_TIMEOUT)

    @property
    def _python(self) -> str:
        return self.terminal.python or "python3"

    def _path(self, *parts: str) -> str:
        return "/".join(("~/.hermes-tasks", self.context.namespace, *parts))

    def _run_action(self, action: str, path: str, timeout: float = ANSWER_TIMEOUT) -> dict[str, Any]:
        """Run one action of the stdio proxy on the host, and return its answer."""
        answer, stream = call_proxy(self._execute, self._python, timeout, action=action, path=path)
        stream.close()
        return answer

    def _execute(self, argv: list[str]) -> Duplex:
        program, *arguments = argv
        home, rest = ("~/", program[2:]) if program.startswith("~/") else ("", program)
        command = f"exec {home}{shlex.join([rest, *arguments])}"
        return ssh_connection.run(self.terminal, self.context.state.path / "known_hosts", command)
