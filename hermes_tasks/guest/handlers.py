"""What a worker can ask of a guest."""

from __future__ import annotations

import os
import sys

from . import commands, shell_startup, sudo
from .file_handlers import FileOperations
from .jobs import KeeperPool
from .processes import Processes
from .programs import Programs
from .requests import Request
from .shell_state import Shell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class Desk:
    """What each of the sessions that share an environment has for itself."""

    def __init__(self, shell: Shell, processes: Processes, programs: Programs) -> None:
        self.shell = shell
        self.processes = processes
        self.programs = programs


class Operations:
    def __init__(
        self, pool: KeeperPool, bundle: dict[str, Any], announce: Callable[[dict[str, Any]], None]
    ) -> None:
        self._pool = pool
        self._bundle = bundle
        self._announce = announce
        self._desks: dict[str, Desk] = {}
        _apply_limits(pool, bundle["settings"])
        self._initial = shell = shell_startup.initial_shell(pool, bundle["settings"])
        shell.terminal_prelude = sudo.arrange(pool.loop, bundle["settings"], shell.variables)
        self.files = FileOperations(pool, lambda request: self._desk(request).shell)
        self.by_name: dict[str, Callable[[Request], None]] = {
            "command": lambda request: commands.run(pool, self._desk(request).shell, request),
            "background": lambda request: self._desk(request).processes.start(request),
            "process": lambda request: self._desk(request).processes.act(request),
            "program": lambda request: self._desk(request).programs.run(request),
            **self.files.by_name,
            "info": self._info,
            "close_shells": self._close_shells,
        }

    def _desk(self, request: Request) -> Desk:
        name = request.shell
        if name not in self._desks:
            shell = self._initial.copy(self._bundle["settings"]["workspace"])
            processes = Processes(self._pool, shell, lambda event: self._announce({**event, "shell": name}))
            self._desks[name] = Desk(shell, processes, Programs(self._pool, shell, self._bundle))
        return self._desks[name]

    def _close_shells(self, request: Request) -> None:
        for name in self._desks.keys() & request.arguments["shells"]:
            self._pool.kill_jobs_of(self._desks.pop(name).shell)
        self.files.forget(request.arguments["shells"])
        request.done()

    def _info(self, request: Request) -> None:
        system = os.uname()
        request.done(
            os=system.sysname,
            os_release=system.release,
            machine=system.machine,
            python="{}.{}.{}".format(*sys.version_info),
            cwd=self._desk(request).shell.cwd(request.notices),
            workspace=self._desk(request).shell.workspace,
        )


def _apply_limits(pool: KeeperPool, settings: dict[str, Any]) -> None:
    """Only a sandbox or a container has any, so no other guest spends time on importing them."""
    if "limits" in settings:
        from .limits import Limits
        from .quota import Quota

        pool.limits = Limits(pool, settings)
        pool.quota = Quota(pool, settings) if settings["limits"]["disk"] else None
