"""Applies the path rules, which keep the file tools and transfers away from sensitive paths.

The worker builds the rules in `policy/paths.py`. The guest applies them, because only it can resolve
symlinks.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache

from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class PathGuard:
    """Checks paths against one set of path rules.

    Sensitive names such as `.env` are blocked only among the host's files. The session's own files can have
    any name.
    """

    def __init__(self, rules: dict[str, Any], workspace: str) -> None:
        self._everywhere = re.compile(rules["everywhere"])
        self._sensitive = re.compile(rules["sensitive"])
        self._project_settings = re.compile(rules["project_settings"])
        self._readable = re.compile(rules["readable"])
        self._read_only = re.compile(rules["read_only"])
        self._homes = (os.path.join(os.path.expanduser("~"), ""), _real_folder("~"))
        # If a symlink has replaced the session's own workspace, its target must not count as the session's.
        is_own = rules["has_own_workspace"]
        self._workspace = os.path.join(resolve_parent(workspace), "") if is_own else _real_folder(workspace)
        private = [_real_folder(os.environ.get(name, "/tmp")) for name in rules["private_folders"]]
        with suppress(OSError):
            # bubblewrap mounts the session's temporary folder at /tmp too.
            if any(os.path.samefile("/tmp", it) for it in private):
                private.append("/tmp/")
        # The worker's folders are blocked, except for the session's own folders inside them.
        self._worker_folders = [
            (own, tuple(it for it in (self._workspace, *private) if it.startswith(own) and it != own))
            for own in (it if it.endswith("/") else _real_folder(it) for it in rules["own"])
        ]
        mounts: dict[str, str | None] = dict.fromkeys([*private, self._workspace] if is_own else private)
        mounts.update((_real_folder(inside), os.path.join(host, "")) for inside, host in rules["host_paths"])
        self._mounts = sorted(mounts.items(), key=lambda mount: -len(mount[0]))

    def is_blocked(self, path: str, *, reading: bool) -> bool:
        """Return whether the rules forbid `path`, which must contain no symlinks."""
        if self._belongs_to_worker(path):
            return True
        if self._everywhere.search(path):
            return not (reading and self._readable.search(path))
        on_host = self._to_host_path(path)
        return on_host is not None and any(self._is_sensitive(it, reading=reading) for it in {path, on_host})

    def check(self, path: str, *, reading: bool) -> None:
        """Raise `RequestError` if the rules forbid `path` or whatever it resolves to.

        The unresolved name is checked too, because `.env` or `~/.ssh` may link to a path with a harmless
        name.
        """
        real, named = os.path.realpath(path), _normalize(path)
        # A move or a deletion acts on the link itself. An earlier path of the workspace is a link that may be
        # in the worker's folder.
        is_direct = real == named or (reading and os.path.join(real, "") == self._workspace)
        locations = {real} if is_direct else {real, resolve_parent(path)}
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

    def build_filter(self, folder: str, named: str, *, reading: bool) -> Callable[[str], bool]:
        """Return a function that tells whether a transfer may copy a path inside `folder`.

        `folder` is resolved, and `named` is how the caller spelled it. A transfer follows no symlink inside
        a folder, so each entry is judged by where it is.
        """
        start = len(os.path.join(folder, ""))
        named = _normalize(named)

        def is_allowed(path: str) -> bool:
            is_blocked = self.is_blocked(path, reading=reading) or (
                named != folder
                and self.is_on_host(path)
                and self._is_sensitive(os.path.join(named, path[start:]), reading=reading)
            )
            # A settings file in a folder that an upload creates cannot reveal or replace a file of the host.
            return not is_blocked or (not reading and self._is_new_project_setting(path))

        return is_allowed

    def _is_new_project_setting(self, path: str) -> bool:
        """Return whether `path` is a file such as `.env`, in a workspace folder that does not exist yet."""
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
        """Return the path that a file has on the host, or None if the file belongs to the session."""
        inside = path + "/"
        for mount, source in self._mounts:
            if inside.startswith(mount):
                if source is None:
                    return None
                return (source + inside[len(mount) :]).rstrip("/") or "/"
        return None

    def _is_sensitive(self, path: str, *, reading: bool) -> bool:
        if reading:
            return bool(self._sensitive.search(path)) and not self._readable.search(path)
        names = [path, *("~/" + path[len(home) :] for home in self._homes if path.startswith(home))]
        return bool(self._sensitive.search(path)) or any(map(self._read_only.search, names))


def resolve_parent(path: str) -> str:
    """Resolve the symlinks in the folders of `path`, but not in its last component."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _normalize(path: str) -> str:
    return os.path.normpath(re.sub("^/+", "/", path))


@lru_cache(256)
def _real_folder(path: str) -> str:
    """Return the resolved path of a folder, with a trailing slash."""
    return os.path.join(os.path.realpath(os.path.expanduser(path)), "")
