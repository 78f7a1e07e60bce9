"""Keeps the file tools off the paths that the worker names, wherever links lead."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache

from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class PathGuard:
    """Sensitive names count only among the host's files. The session's own files can have any name."""

    def __init__(self, rules: dict[str, Any], workspace: str) -> None:
        self._everywhere = re.compile(rules["everywhere"])
        self._sensitive = re.compile(rules["sensitive"])
        self._project_settings = re.compile(rules["project_settings"])
        self._readable = re.compile(rules["readable"])
        self._read_only = re.compile(rules["read_only"])
        self._homes = (os.path.join(os.path.expanduser("~"), ""), _real_folder("~"))
        # A link that took the place of the session's own workspace must not make its target the session's.
        is_own = rules["has_own_workspace"]
        self._workspace = os.path.join(resolve_parent(workspace), "") if is_own else _real_folder(workspace)
        private = [_real_folder(os.environ.get(name, "/tmp")) for name in rules["private_folders"]]
        with suppress(OSError):
            if any(
                os.path.samefile("/tmp", it) for it in private
            ):  # bubblewrap shows the temporary folder twice
                private.append("/tmp/")
        # A session's folders lie in the state folder, and are the only parts of it that are the session's.
        self._worker_folders = [
            (own, tuple(it for it in (self._workspace, *private) if it.startswith(own) and it != own))
            for own in map(_real_folder, rules["own"])
        ]
        mounts: dict[str, str | None] = dict.fromkeys([*private, self._workspace] if is_own else private)
        mounts.update((_real_folder(inside), os.path.join(host, "")) for inside, host in rules["host_paths"])
        self._mounts = sorted(mounts.items(), key=lambda mount: -len(mount[0]))

    def is_blocked(self, path: str, *, reading: bool) -> bool:
        """For a path with no link in it."""
        if self._belongs_to_worker(path):
            return True
        if self._everywhere.search(path):
            return not (reading and self._readable.search(path))
        on_host = self._to_host_path(path)
        return on_host is not None and any(self._is_sensitive(it, reading=reading) for it in {path, on_host})

    def check(self, path: str, *, reading: bool) -> None:
        """By its own name too, since `.env` or `~/.ssh` may be a link to somewhere that has no such name."""
        real, named = os.path.realpath(path), os.path.normpath(re.sub("^/+", "/", path))
        locations = (
            {real} if real == named else {real, resolve_parent(path)}
        )  # a move or a deletion acts on the link
        if any(self.is_blocked(it, reading=reading) for it in locations) or (
            real != named
            and any(map(self._to_host_path, locations))
            and self._is_sensitive(named, reading=reading)
        ):
            shown = named if real == named else f"{named}, which leads to {real},"
            raise RequestError(
                f"{shown} is refused: the file tools keep off the host's system configuration, credentials, "
                ".env files and shell start-up files, and the worker's own files. "
                "Ask the user for what you need of it.",
                "blocked",
            )

    def is_new_project_setting(self, path: str) -> bool:
        """Says whether `path` is a file such as `.env` in a workspace folder that does not exist yet."""
        return (
            path.startswith(self._workspace)
            and bool(self._project_settings.search(path))
            and not os.path.lexists(os.path.dirname(path))
            and not self._belongs_to_worker(path)
        )

    def is_on_host(self, path: str) -> bool:
        return self._to_host_path(path) is not None

    def _belongs_to_worker(self, path: str) -> bool:
        inside = path + "/"
        return any(
            inside.startswith(own) and not inside.startswith(exempt) for own, exempt in self._worker_folders
        )

    def _to_host_path(self, path: str) -> str | None:
        """Returns the host's path for a file, or None if the file is the session's."""
        inside = path + "/"
        for mount, source in self._mounts:
            if inside.startswith(mount):
                return source and ((source + inside[len(mount) :]).rstrip("/") or "/")
        return None

    def _is_sensitive(self, path: str, *, reading: bool) -> bool:
        if reading:
            return bool(self._sensitive.search(path)) and not self._readable.search(path)
        names = [path, *("~/" + path[len(home) :] for home in self._homes if path.startswith(home))]
        return bool(self._sensitive.search(path)) or any(map(self._read_only.search, names))


def resolve_parent(path: str) -> str:
    """Resolves the links on the way to `path`, but not one at its end."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


@lru_cache(256)
def _real_folder(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.expanduser(path)), "")
