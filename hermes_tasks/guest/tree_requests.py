"""Handles the requests `scan_tree` and `restore_tree`, each with a helper process and one byte channel."""

from __future__ import annotations

import os
import socket
import stat
from collections import deque
from contextlib import suppress
from functools import partial

from ..protocol import process_tree
from ..protocol.channels import WINDOW_BYTES
from . import tree_restore
from .channels import GuestChannel, open_channels
from .helper_process import Helper
from .kept_folders import KeptFolder, find_kept_folder
from .path_guard import PathGuard
from .requests import Request, RequestError, encode_error
from .server import GuestServer
from .tree_scan import Scanner, TreeRoot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any, Callable

    from .helper_process import Work

BACKGROUND_NICENESS = 10
BACKGROUND_WINDOW_BYTES = 256 * 1024
"""A call's reply may have to wait behind this much, and the buffers count as the session's memory."""
BACKGROUND_MEMORY_BYTES = 32 * 1024 * 1024
"""About twice what a save takes. With less room than this it is put off, or it could get a job killed."""
PROGRESS_INTERVAL = 10.0
STOP_TIMEOUT = 10.0
"""How long a cancelled scan has to put back the modes of the folders that it has unlocked."""

_turns: deque[Callable[[], object]] = deque()
"""Starts each helper that has not ended. One runs at a time, since a commit can outlast its request."""


def scan(server: GuestServer, request: Request) -> None:
    arguments = request.arguments
    folder = find_kept_folder(server.settings, arguments["part"])
    if folder is None:
        request.done(path=None)
        return
    root = _describe_root(server.settings, arguments["part"], folder)
    if arguments["purpose"] == "restore":
        _refuse_borrowed(root)
    if arguments["purpose"] == "save" and not _turns and _is_empty(folder):
        request.done(path=folder.path, is_empty=True)
        return
    limits = server.runner.limits
    if arguments.get("is_background") and limits and limits.would_kill_job(BACKGROUND_MEMORY_BYTES):
        raise RequestError(
            "Its processes leave too little of the session's memory for that.", "limit_exceeded"
        )
    guest = os.getpid()

    def work(source: IO[bytes], sink: IO[bytes]) -> dict[str, Any]:
        if arguments["path_rules"]:
            guard = PathGuard(arguments["path_rules"], folder.path)
            root.is_allowed = guard.build_filter(os.fsdecode(root.path), folder.path, reading=True)
        Scanner(root, source, sink, process_tree.list_descendants(guest)).run()
        return {"path": folder.path}

    _Transfer(server, request, work, may_kill=True).queue()


def restore(server: GuestServer, request: Request) -> None:
    part, quota = request.arguments["part"], server.runner.quota
    folder = find_kept_folder(server.settings, part)
    if folder is None:
        raise RequestError(f"The environment has no {part} to restore.")
    root = _describe_root(server.settings, part, folder)
    _refuse_borrowed(root)
    transfer = _Transfer(server, request, partial(tree_restore.restore, root), may_kill=False)
    if quota is None:
        transfer.queue()
    else:
        transfer.before_reply = partial(quota.after_job, [])  # which notices the space that was freed
        quota.admit(request, request.arguments["added_bytes"], transfer.queue)


class _Transfer:
    """Connects a request's byte channel to a helper, when the helper's turn has come."""

    _channel: GuestChannel

    def __init__(self, server: GuestServer, request: Request, work: Work, *, may_kill: bool) -> None:
        self.before_reply: Callable[[Callable[[], object]], object] = lambda reply: reply()
        self._runner = server.runner
        self._request = request
        self._work = work
        self._may_kill = may_kill
        self._helper: Helper | None = None
        self._is_background = bool(request.arguments.get("is_background"))
        self._window = BACKGROUND_WINDOW_BYTES if self._is_background else WINDOW_BYTES

    def queue(self) -> None:
        self._request.on_cancel = self._cancel
        (self._channel,) = open_channels(self._runner.loop, self._request, window=self._window)
        _turns.append(self._start)
        if len(_turns) == 1:
            self._start()

    def _start(self) -> None:
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self._window // 2)
                self._channel.read_from(os.dup(ours.fileno()))
                self._channel.write_to(ours.detach())
                self._helper = Helper(self._runner, self._work, self._on_end)
                self._helper.start(theirs, BACKGROUND_NICENESS if self._is_background else 0)
            self._runner.loop.call_later(PROGRESS_INTERVAL, partial(self._report_progress, self._helper, []))
        except OSError as error:
            self._on_end(encode_error(error))

    def _report_progress(self, helper: Helper, earlier_ticks: list[bytes]) -> None:
        """Show that the helper has not stalled while it sends nothing, as during a large commit."""
        if not self._request.finished:
            if (ticks := helper.read_cpu_ticks()) != earlier_ticks:
                self._request.send("progress")
            self._runner.loop.call_later(PROGRESS_INTERVAL, partial(self._report_progress, helper, ticks))

    def _cancel(self) -> None:
        """Reply at once. That closes the helper's stream, which makes it clean up and end."""
        self._request.finish({"kind": "stopped"})
        if self._helper is not None:
            if self._may_kill:
                self._runner.loop.call_later(STOP_TIMEOUT, self._helper.kill)
        elif self._start in _turns:
            _turns.remove(self._start)

    def _on_end(self, message: dict[str, Any]) -> None:
        _turns.popleft()
        if _turns and not self._runner.is_closed:
            _turns[0]()
        self.before_reply(partial(self._request.finish, message))


def _describe_root(settings: dict[str, Any], part: str, folder: KeptFolder) -> TreeRoot:
    is_borrowed = part == "workspace" and not settings["own_workspace"]
    if not is_borrowed and part == "workspace" and os.path.islink(folder.path):
        raise RequestError(f"The workspace {folder.path} has been replaced by a link, which is not followed.")
    root = TreeRoot(os.path.realpath(folder.path))
    root.excluded, root.is_borrowed = folder.excluded, is_borrowed
    root.is_own = folder.is_own if folder.has_foreign_files else None
    root.keeps_owners = bool(settings.get("in_container")) and os.geteuid() == 0
    return root


def _refuse_borrowed(root: TreeRoot) -> None:
    if root.is_borrowed:
        raise RequestError("A folder that was given as `cwd` is never restored over.", "blocked")


def _is_empty(folder: KeptFolder) -> bool:
    """Return True if it takes no helper to see that there is nothing to save."""
    with suppress(OSError), os.scandir(folder.path) as entries:
        if next(entries, None) is None:
            return True
        is_searchable = os.stat(folder.path).st_mode & stat.S_IXUSR
        return bool(folder.has_foreign_files and is_searchable and folder.is_certainly_empty())
    return False
