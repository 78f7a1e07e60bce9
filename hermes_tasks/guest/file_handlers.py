"""The guest's operations on files: reading, editing, searching and transfers."""

from __future__ import annotations

import os

from . import bodies, editing, paging, transfers
from .foreground import call_in_child
from .jobs import JobRunner
from .path_guard import PathGuard
from .requests import Request, RequestError
from .seen_files import SeenFiles
from .shell_state import ShellState, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# A larger file is read in a child, where it neither holds up other requests nor outlasts a cancel.
MAX_INLINE_READ_BYTES = 4 * 1024 * 1024


class FileHandlers:
    def __init__(self, runner: JobRunner, get_shell: Callable[[Request], ShellState]) -> None:
        self._runner = runner
        self._get_shell = get_shell
        self._path_guard: tuple[object, PathGuard] | None = None
        """The latest, after what it was made from."""
        self._seen: dict[str, SeenFiles] = {}
        self.handlers: dict[str, Callable[[Request], None]] = {
            "read": bodies.with_reply_in_body(self._read),
            "load": self._load,
            "commit": lambda request: bodies.receive_steps(request, self._commit_within_quota),
            "search": bodies.with_reply_in_body(self._search),
            "upload": lambda request: transfers.upload(runner, get_shell(request), request),
            "download": lambda request: transfers.download(runner, get_shell(request), request),
            "restore_seen_files": self._restore_seen_files,
        }

    def export_seen_files(self, own_workspace: str | None) -> dict[str, list[tuple[str, int, int]]]:
        """Returns each shell's versions. A container's own files are left out: the next starts afresh."""
        own = (os.path.join(os.path.realpath(own_workspace), ""),) if own_workspace else ()

        def is_persistent(path: str) -> bool:
            return self._path_guard is None or path.startswith(own) or self._path_guard[1].is_on_host(path)

        kept = {
            shell: [it for it in seen.versions() if is_persistent(it[0])]
            for shell, seen in self._seen.items()
        }
        return {shell: versions for shell, versions in kept.items() if versions}

    def forget(self, shells: list[str]) -> None:
        for shell in shells:
            self._seen.pop(shell, None)

    def _restore_seen_files(self, request: Request) -> None:
        self._seen = {shell: SeenFiles(versions) for shell, versions in request.arguments.items()}
        request.done()

    def _resolve(self, request: Request, path: str, *, reading: bool) -> str:
        shell, rules = self._get_shell(request), request.arguments["path_rules"]
        path = shell.resolve(path, request.notices)
        if self._path_guard is None or self._path_guard[0] != (rules, shell.workspace):
            self._path_guard = (rules, shell.workspace), PathGuard(rules, shell.workspace)
        self._path_guard[1].check(path, reading=reading)
        return path

    def _get_seen_files(self, request: Request) -> SeenFiles:
        return self._seen.setdefault(request.session_ref, SeenFiles())

    def _read(self, request: Request) -> None:
        path = self._resolve(request, request.arguments["path"], reading=True)
        arguments = {**request.arguments, "path": path}
        del arguments["path_rules"]
        # Before the read, so that a change in between is warned of and not missed.
        self._get_seen_files(request).remember(os.path.realpath(path))
        # A file of size 0 may be one of the kernel's, which can be of any length.
        if os.path.isfile(path) and not 0 < os.path.getsize(path) <= MAX_INLINE_READ_BYTES:
            call_in_child(self._runner, request, "paging.read_page", "/", **arguments)
        else:
            request.done(**paging.read_page(**arguments))

    def _load(self, request: Request) -> None:
        room = limit = request.arguments["limit"]
        files = []
        for path, max_bytes in request.arguments["paths"]:
            resolved = self._resolve(request, path, reading=False)
            files.append(editing.load(resolved, 0 if max_bytes is None else max_bytes))
            if max_bytes is None and files[-1]["stamp"] is not None:
                room -= files[-1]["size"]
                if room < 0:
                    message = (
                        f"One edit can change at most {limit >> 20} MiB of files, and {path} goes past that."
                    )
                    raise RequestError(f"{message} Use the terminal.", "limit_exceeded")
                files[-1] = editing.load(files[-1]["path"], limit)
        bodies.send_files(request, files)

    def _commit_within_quota(self, request: Request) -> None:
        if self._runner.quota is None:
            self._commit(request)
        else:
            self._runner.quota.admit_edit(request, lambda: self._commit(request))

    def _commit(self, request: Request) -> None:
        steps, seen = request.arguments["steps"], self._get_seen_files(request)
        outdated = {step["path"] for step in steps if seen.has_changed(step["path"])}
        transaction = editing.commit(steps, request.arguments["stamps"], self._get_shell(request).workspace)
        seen.record_edit(steps, set() if request.arguments["overwrites"] else outdated)
        request.notices += transaction.notices
        request.done(dirs_created=transaction.dirs_created, had_changed=bool(outdated))

    def _search(self, request: Request) -> None:
        root = self._resolve(request, request.arguments["path"], reading=True)
        shell = self._get_shell(request)
        arguments = {"ripgrep": which("rg", shell.variables.get("PATH", "")), "workspace": shell.workspace}
        call_in_child(
            self._runner,
            request,
            "searching.search",
            "/",
            None,
            query=request.arguments,
            root=root,
            **arguments,
        )
