"""What a worker can ask of a guest."""

from __future__ import annotations

import os
import sys

from . import commands, editing, reading
from .foreground import call_in_child
from .jobs import KeeperPool
from .processes import Processes
from .programs import Programs
from .requests import RefusalError, Request
from .shell import Shell, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# A larger file is read in a child, where it neither holds up other requests nor outlasts a cancel.
READ_AT_ONCE_BYTES = 4 * 1024 * 1024


class Operations:
    def __init__(
        self, pool: KeeperPool, bundle: dict[str, Any], announce: Callable[[dict[str, Any]], None]
    ) -> None:
        settings = bundle["settings"]
        self._pool = pool
        self._shell = Shell(settings["workspace"], dict(os.environ))
        self._programs = Programs(pool, self._shell, bundle)
        processes = Processes(pool, self._shell, announce)
        self.by_name: dict[str, Callable[[Request], None]] = {
            "command": lambda request: commands.run(pool, self._shell, request),
            "background": processes.start,
            "process": processes.act,
            "program": self._programs.run,
            "read": self._read,
            "load": self._load,
            "commit": lambda request: request.done(**editing.commit(**request.arguments)),
            "search": self._search,
            "info": self._info,
        }

    def _read(self, request: Request) -> None:
        path = self._shell.resolve(request.arguments["path"], request.notices)
        arguments = {**request.arguments, "path": path}
        # A file of size 0 may be one of the kernel's, which can be of any length.
        if os.path.isfile(path) and not 0 < os.path.getsize(path) <= READ_AT_ONCE_BYTES:
            call_in_child(self._pool, request, "reading.read_window", "/", **arguments)
        else:
            request.done(**reading.read_window(**arguments))

    def _load(self, request: Request) -> None:
        room = limit = request.arguments["limit"]
        files = []
        for path, most in request.arguments["paths"]:
            files.append(
                editing.load(self._shell.resolve(path, request.notices), 0 if most is None else most)
            )
            if most is None and files[-1]["stamp"] is not None:
                room -= files[-1]["size"]
                if room < 0:
                    message = (
                        f"One edit can change at most {limit >> 20} MiB of files, and {path} goes past that."
                    )
                    raise RefusalError(f"{message} Use the terminal.", "limit_exceeded")
                files[-1] = editing.load(files[-1]["path"], limit)
        request.done(files=files)

    def _search(self, request: Request) -> None:
        root = self._shell.resolve(request.arguments["path"], request.notices)
        ripgrep = which("rg", self._shell.variables.get("PATH", ""))
        call_in_child(
            self._pool, request, "searching.search", "/", query=request.arguments, root=root, ripgrep=ripgrep
        )

    def _info(self, request: Request) -> None:
        system = os.uname()
        request.done(
            os=system.sysname,
            os_release=system.release,
            machine=system.machine,
            python="{}.{}.{}".format(*sys.version_info),
            cwd=self._shell.cwd(request.notices),
            workspace=self._shell.workspace,
        )
