"""The guest's operations on files: reading, editing, searching and transfers."""

from __future__ import annotations

import os

from . import bodies, editing, paging, transfers
from .foreground import call_in_child
from .jobs import KeeperPool
from .path_guard import PathGuard
from .requests import Request, RequestError
from .seen_files import SeenFiles
from .shell_state import Shell, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# A larger file is read in a child, where it neither holds up other requests nor outlasts a cancel.
READ_AT_ONCE_BYTES = 4 * 1024 * 1024


class FileOperations:
    def __init__(self, pool: KeeperPool, shell_of: Callable[[Request], Shell]) -> None:
        self._pool = pool
        self._shell_of = shell_of
        self._fence: tuple[object, PathGuard] | None = None
        """The latest, after what it was made from."""
        self._seen: dict[str, SeenFiles] = {}
        self.by_name: dict[str, Callable[[Request], None]] = {
            "read": bodies.answering_in_body(self._read),
            "load": self._load,
            "commit": lambda request: bodies.receive_steps(request, self._commit_within_quota),
            "search": bodies.answering_in_body(self._search),
            "upload": lambda request: transfers.upload(pool, shell_of(request), request),
            "download": lambda request: transfers.download(pool, shell_of(request), request),
            "restore_seen_files": self._restore_seen_files,
        }

    def lasting_seen_files(self, own_workspace: str | None) -> dict[str, list[tuple[str, int, int]]]:
        """Returns each shell's versions. A container's own files are left out: the next starts afresh."""
        own = (os.path.join(os.path.realpath(own_workspace), ""),) if own_workspace else ()

        def lasts(path: str) -> bool:
            return self._fence is None or path.startswith(own) or self._fence[1].is_on_host(path)

        kept = {shell: [it for it in seen.versions() if lasts(it[0])] for shell, seen in self._seen.items()}
        return {shell: versions for shell, versions in kept.items() if versions}

    def forget(self, shells: list[str]) -> None:
        for shell in shells:
            self._seen.pop(shell, None)

    def _restore_seen_files(self, request: Request) -> None:
        self._seen = {shell: SeenFiles(versions) for shell, versions in request.arguments.items()}
        request.done()

    def _resolve(self, request: Request, path: str, *, reading: bool) -> str:
        shell, rules = self._shell_of(request), request.arguments["fence"]
        path = shell.resolve(path, request.notices)
        if self._fence is None or self._fence[0] != (rules, shell.workspace):
            self._fence = (rules, shell.workspace), PathGuard(rules, shell.workspace)
        self._fence[1].check(path, reading=reading)
        return path

    def _seen_by(self, request: Request) -> SeenFiles:
        return self._seen.setdefault(request.shell, SeenFiles())

    def _read(self, request: Request) -> None:
        path = self._resolve(request, request.arguments["path"], reading=True)
        arguments = {**request.arguments, "path": path}
        del arguments["fence"]
        # Before the read, so that a change in between is warned of and not missed.
        self._seen_by(request).remember(os.path.realpath(path))
        # A file of size 0 may be one of the kernel's, which can be of any length.
        if os.path.isfile(path) and not 0 < os.path.getsize(path) <= READ_AT_ONCE_BYTES:
            call_in_child(self._pool, request, "paging.read_page", "/", **arguments)
        else:
            request.done(**paging.read_window(**arguments))

    def _load(self, request: Request) -> None:
        room = limit = request.arguments["limit"]
        files = []
        for path, most in request.arguments["paths"]:
            resolved = self._resolve(request, path, reading=False)
            files.append(editing.load(resolved, 0 if most is None else most))
            if most is None and files[-1]["stamp"] is not None:
                room -= files[-1]["size"]
                if room < 0:
                    message = (
                        f"One edit can change at most {limit >> 20} MiB of files, and {path} goes past that."
                    )
                    raise RequestError(f"{message} Use the terminal.", "limit_exceeded")
                files[-1] = editing.load(files[-1]["path"], limit)
        bodies.send_files(request, files)

    def _commit_within_quota(self, request: Request) -> None:
        if self._pool.quota is None:
            self._commit(request)
        else:
            self._pool.quota.admit_edit(request, lambda: self._commit(request))

    def _commit(self, request: Request) -> None:
        steps, seen = request.arguments["steps"], self._seen_by(request)
        outdated = {step["path"] for step in steps if seen.has_changed(step["path"])}
        transaction = editing.commit(steps, request.arguments["stamps"], self._shell_of(request).workspace)
        seen.follow(steps, set() if request.arguments["overwrites"] else outdated)
        request.notices += transaction.notices
        request.done(dirs_created=transaction.dirs_created, had_changed=bool(outdated))

    def _search(self, request: Request) -> None:
        root = self._resolve(request, request.arguments["path"], reading=True)
        shell = self._shell_of(request)
        facts = {"ripgrep": which("rg", shell.variables.get("PATH", "")), "workspace": shell.workspace}
        call_in_child(
            self._pool, request, "searching.search", "/", None, query=request.arguments, root=root, **facts
        )
