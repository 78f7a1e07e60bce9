"""The local backend: commands run on the worker's own machine, as its user, in a sandbox or not."""

import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from hermes_tasks.backends import bundle, variables
from hermes_tasks.backends.base import BackendError, Spec
from hermes_tasks.backends.sandbox import bubblewrap, landlock
from hermes_tasks.backends.sandbox.folders import SandboxFolders
from hermes_tasks.backends.sandbox.view import SandboxView
from hermes_tasks.backends.subprocess_backend import LaunchPlan, SubprocessBackend, remove_folder
from hermes_tasks.config.state import StateFolder


def default_sandbox() -> Literal["bubblewrap", "Landlock"]:
    """Return what enforces the default sandbox on this machine. Raise `BackendError` if nothing can."""
    if (first := bubblewrap.unavailable_reason()) is None:
        return "bubblewrap"
    if (second := landlock.unavailable_reason()) is None:
        return "Landlock"
    raise BackendError(
        f"Commands run in a sandbox, and this worker cannot make one: {second}, and {first}. To fix it, "
        "install bubblewrap on Linux (apt install bubblewrap), or use the docker backend. If the sessions "
        "may do whatever the worker's user can, set terminal.confine: false"
    )


class LocalBackend(SubprocessBackend):
    """Runs the guest on the worker's machine: unsandboxed, in the default sandbox, or in the strict one.

    In the default sandbox a session also has a home folder, which lasts as long as its workspace.
    """

    def adopt(self, warm_id: str, workspace: str) -> bool:
        if not self.terminal.is_sandboxed:
            return True  # the guest switches to the session's folder itself
        if self.terminal.confine:
            return super().adopt(warm_id, workspace)
        if (self._homes / workspace).exists() or not super().adopt(warm_id, workspace):
            return False
        try:
            (self._homes / warm_id).rename(self._homes / workspace)
            bubblewrap.rename_workspace(self._guests / warm_id, warm_id, workspace)
        except OSError as error:
            raise BackendError(f"A warm environment cannot be handed over: {error.strerror}") from None
        return True

    def create(self, spec: Spec) -> socket.socket:
        if not (self._homes / spec.workspace).exists():
            spec = replace(spec, new_parts=["home"])
        try:
            return super().create(spec)
        except BackendError as error:
            if not spec.is_temporary:
                with suppress(OSError):
                    (self._homes / spec.workspace).rmdir()
            error.args = (bubblewrap.add_advice(str(error)),)
            raise

    def link_folders(self, environment: str, links: Mapping[str, str]) -> None:
        bubblewrap.link_folders(self._guests / environment, self._workspaces, links)

    def destroy(self, environment: str) -> None:
        super().destroy(environment)
        landlock.clean_up(self._guests / environment)

    def workspaces(self) -> list[str]:
        return list(dict.fromkeys([*super().workspaces(), *(it.name for it in self._homes.glob("*"))]))

    def remove_workspace(self, workspace: str) -> None:
        remove_folder(self._homes / workspace)
        super().remove_workspace(workspace)

    def discard_workspace(self, workspace: str, environment: str) -> None:
        """Move a workspace and its home folder out of the way. `destroy(environment)` then deletes them."""
        trash = self.context.state.folder("guests", self.context.namespace, environment)
        for folder in (self._homes, self._workspaces):
            with suppress(OSError):
                (folder / workspace).rename(trash / folder.parent.name)
        self.remove_workspace(workspace)  # whatever could not be moved

    def plan_launch(self, spec: Spec, home: Path) -> LaunchPlan:
        terminal = self.terminal
        cwd = terminal.cwd and os.path.abspath(os.path.expanduser(terminal.cwd))
        if cwd and not os.path.isdir(cwd):
            raise BackendError(f"The directory {cwd} does not exist")
        if not terminal.is_sandboxed:
            return self._plan_unsandboxed(spec, home, cwd)
        return self._plan_sandboxed(spec, home.resolve(), cwd)

    def _plan_unsandboxed(self, spec: Spec, guest: Path, cwd: str | None) -> LaunchPlan:
        own = None if cwd else str(self._get_workspace(spec, guest))
        python = os.path.expanduser(self.terminal.python or sys.executable)
        settings = bundle.guest_settings(self.terminal, spec, home=str(guest), own_workspace=own, cwd=cwd)
        if spec.is_temporary:  # a sandbox may have left it
            settings["own_home"] = str(self._get_home(spec, guest))
        return LaunchPlan(bundle.bootstrap_command(python, spec.id), variables.scrubbed(), settings)

    def _plan_sandboxed(self, spec: Spec, guest: Path, cwd: str | None) -> LaunchPlan:
        terminal, state = self.terminal, self.context.state
        # The default state folder is hidden too, since `up` keeps its broker's password there.
        view = SandboxView(terminal, [state.path, StateFolder.locate(None), *self.context.private_paths], cwd)
        sandbox = "bubblewrap" if view.is_strict else default_sandbox()
        work = cwd or str(self._get_workspace(spec, guest).resolve())
        if view.is_strict:
            home = guest / "home"
            home.mkdir()
        else:
            home = self._get_home(spec, guest).resolve()
        folders = SandboxFolders(work, cwd is not None, home, guest)
        folders.tmp.mkdir()
        scratch: tuple[str, ...]
        if sandbox == "bubblewrap":
            launcher = bubblewrap.command(view, folders, network=terminal.sandbox_has_network)
            scratch = bubblewrap.SCRATCH
            extra_variables = {} if view.is_strict else {"TMPDIR": bubblewrap.TMP}
        else:
            launcher = landlock.command(view, folders, network=terminal.sandbox_has_network)
            scratch = (str(home), str(folders.tmp))
            extra_variables = landlock.variables(folders)
        seen_home, seen_tmp = scratch[:2]  # their paths inside the sandbox
        seen_work = bundle.CONTAINER_WORKSPACE if view.is_strict else work
        own = None if cwd else seen_work
        settings = bundle.guest_settings(
            terminal,
            spec,
            home=f"{seen_tmp}/.hermes-tasks",
            own_workspace=own,
            cwd=cwd,
            host_folders=list(filter(None, [cwd])) if sandbox == "bubblewrap" else None,
        )
        if not view.is_strict:
            settings |= {"own_home": seen_home, "shell_init_files": view.init_files()}
        argv = [*launcher, *bundle.bootstrap_command(view.python, spec.id)]
        return LaunchPlan(argv, view.variables(seen_home) | extra_variables, settings, scratch=scratch)

    def _get_workspace(self, spec: Spec, guest: Path) -> Path:
        if not spec.is_temporary:
            return self.own_workspace(spec)
        if not any((it / spec.workspace).is_dir() for it in (self._workspaces, self._homes)):
            raise BackendError(f"The workspace {spec.workspace} does not exist")
        return _existing_or_empty(self._workspaces / spec.workspace, guest / "workspace")

    def _get_home(self, spec: Spec, guest: Path) -> Path:
        if spec.is_temporary:
            return _existing_or_empty(self._homes / spec.workspace, guest / "home")
        return self.context.state.folder("homes", self.context.namespace, spec.workspace)

    @property
    def _has_limits(self) -> bool:
        return self.terminal.is_sandboxed

    @property
    def _homes(self) -> Path:
        return self.context.state.path / "homes" / self.context.namespace


def _existing_or_empty(folder: Path, substitute: Path) -> Path:
    if folder.is_dir():
        return folder
    substitute.mkdir()
    return substitute
