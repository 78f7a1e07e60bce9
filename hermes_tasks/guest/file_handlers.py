"""Handlers of the requests that read, search and edit files."""

from __future__ import annotations

import os

from . import bodies, editing, paging
from .foreground import call_in_child
from .job_runner import JobRunner
from .path_guard import PathGuard
from .requests import Request, RequestError
from .seen_files import SeenFiles
from .sessions import SessionTable
from .shell_state import which

MAX_INLINE_READ_BYTES = 4 * 1024 * 1024
"""A larger file is read in a child process, which can be cancelled and does not block other requests."""


class FileHandlers:
    """Applies the path rules to each request, and tracks which version of a file each session last saw."""

    def __init__(self, runner: JobRunner, sessions: SessionTable) -> None:
        self._runner = runner
        self._sessions = sessions
        self._path_guard: PathGuard | None = None
        """The guard of the latest request. It is reused while the rules and the workspace stay the same."""
        self._path_guard_key: object = None
        self._seen: dict[str, SeenFiles] = {}

    def read(self, request: Request) -> None:
        """Reply with one page of a file's lines."""
        path = self._resolve(request, request.arguments["path"], reading=True)
        arguments = {**request.arguments, "path": path}
        del arguments["path_rules"]
        # Record the version before reading, so that a change in between causes a warning later.
        self._get_seen_files(request).remember(os.path.realpath(path))
        # Files in /proc and /sys report a size of 0, and can be of any length.
        if os.path.isfile(path) and not 0 < os.path.getsize(path) <= MAX_INLINE_READ_BYTES:
            call_in_child(self._runner, request, "paging.read_page", "/", **arguments)
        else:
            request.done(**paging.read_page(**arguments))

    def search(self, request: Request) -> None:
        """Reply with one page of matches. The search runs in a child process, since it may take long."""
        root = self._resolve(request, request.arguments["path"], reading=True)
        shell = self._sessions.get(request).shell
        call_in_child(
            self._runner,
            request,
            "searching.search",
            "/",
            query=request.arguments,
            root=root,
            ripgrep=which("rg", shell.variables.get("PATH", "")),
            workspace=shell.workspace,
        )

    def load(self, request: Request) -> None:
        """Reply with the files that the worker needs to plan an edit.

        Each path comes with the number of bytes to send, or with None for the whole file. Whole files may
        add up to `limit` bytes.
        """
        remaining = limit = request.arguments["limit"]
        files = []
        for path, max_bytes in request.arguments["paths"]:
            resolved = self._resolve(request, path, reading=False)
            files.append(editing.load(resolved, 0 if max_bytes is None else max_bytes))
            if max_bytes is None and files[-1]["stamp"] is not None:
                remaining -= files[-1]["size"]
                if remaining < 0:
                    message = (
                        f"One edit can change at most {limit >> 20} MiB of files, and {path} goes past that."
                    )
                    raise RequestError(f"{message} Use the terminal.", "limit_exceeded")
                files[-1] = editing.load(files[-1]["path"], limit)
        bodies.send_files(request, files)

    def commit(self, request: Request) -> None:
        """Apply the steps of an edit, if the disk quota allows."""
        bodies.attach_step_data(request)
        if self._runner.quota is None:
            self._apply_edit(request)
        else:
            self._runner.quota.admit_edit(request, lambda: self._apply_edit(request))

    def restore_seen_files(self, request: Request) -> None:
        """Load the versions that the sessions' previous guest exported."""
        self.load_seen_files(request.arguments)
        request.done()

    def load_seen_files(self, by_session: dict[str, list[tuple[str, int, int]]]) -> None:
        self._seen = {ref: SeenFiles(versions) for ref, versions in by_session.items()}

    def export_all_seen_files(self) -> dict[str, list[tuple[str, int, int]]]:
        return {ref: seen.versions() for ref, seen in self._seen.items()}

    def export_seen_files(self, own_workspace: str | None) -> dict[str, list[tuple[str, int, int]]]:
        """Return the file versions of each session, without the files that will vanish with a container."""
        own = (os.path.join(os.path.realpath(own_workspace), ""),) if own_workspace else ()

        def is_persistent(path: str) -> bool:
            return self._path_guard is None or path.startswith(own) or self._path_guard.is_on_host(path)

        kept = {
            ref: [it for it in seen.versions() if is_persistent(it[0])] for ref, seen in self._seen.items()
        }
        return {ref: versions for ref, versions in kept.items() if versions}

    def forget(self, session_refs: list[str]) -> None:
        for session_ref in session_refs:
            self._seen.pop(session_ref, None)

    def _apply_edit(self, request: Request) -> None:
        steps, seen = request.arguments["steps"], self._get_seen_files(request)
        outdated = {step["path"] for step in steps if seen.has_changed(step["path"])}
        workspace = self._sessions.get(request).shell.workspace
        transaction = editing.commit(steps, request.arguments["stamps"], workspace)
        seen.record_edit(steps, set() if request.arguments["overwrites"] else outdated)
        request.notices += transaction.notices
        request.done(dirs_created=transaction.dirs_created, had_changed=bool(outdated))

    def _resolve(self, request: Request, path: str, *, reading: bool) -> str:
        """Return `path` as an absolute path. Raise `RequestError` if the path rules forbid it."""
        shell, rules = self._sessions.get(request).shell, request.arguments["path_rules"]
        path = shell.resolve(path, request.notices)
        if self._path_guard is None or self._path_guard_key != (rules, shell.workspace):
            self._path_guard = PathGuard(rules, shell.workspace)
            self._path_guard_key = (rules, shell.workspace)
        self._path_guard.check(path, reading=reading)
        return path

    def _get_seen_files(self, request: Request) -> SeenFiles:
        return self._seen.setdefault(request.session_ref, SeenFiles())
