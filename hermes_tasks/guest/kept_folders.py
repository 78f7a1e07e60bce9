"""Says where the folders that a save keeps are, and which of their files are not the session's."""

from __future__ import annotations

import os
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

_NOT_KEPT_IN_HOME = (".cache/pip", ".cache/uv", ".cache/go-build", ".npm/_cacache", ".npm/_logs", ".daytona")
"""Caches that their programs fill again unasked, and the folder of Daytona's own daemon."""
_SECOND = 1_000_000_000
_CLOCK_TICK = _SECOND // 50
"""The kernel's clock for file times can be this far behind."""
_MAX_CHECKED_ENTRIES = 5000
_MAX_STARTUP_ENTRIES = 200_000


class KeptFolder:
    """The workspace or the home folder. Relative paths are as `os.fsdecode` returns them."""

    def __init__(
        self, path: str, excluded: Iterable[str], since: int = 0, foreign: dict[str, int] | None = None
    ) -> None:
        self.path = path
        self.excluded = frozenset(excluded)
        """The relative paths that are never listed, entered, replaced or deleted, such as mounts."""
        self._since = since
        self._foreign = foreign or {}

    @property
    def has_foreign_files(self) -> bool:
        """Whether `is_own` can be False."""
        return bool(self._since or self._foreign)

    def is_own(self, relative: str, status: os.stat_result) -> bool:
        """Return whether the session has made or changed an entry, as opposed to the image or the profile.

        A folder that is not the session's can still hold entries that are.
        """
        changed = status.st_ctime_ns
        # Some file systems keep only whole seconds.
        since = self._since if changed % _SECOND else self._since // _SECOND * _SECOND
        return changed >= since and self._foreign.get(relative) != changed

    def is_certainly_empty(self) -> bool:
        """Return True if a short search shows that nothing here is the session's."""
        for count, (relative, status) in enumerate(self.walk()):
            if count == _MAX_CHECKED_ENTRIES or self.is_own(relative, status):
                return False
        return True

    def walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the relative path and the status of each entry that is not excluded."""
        folders = [""]
        for folder in folders:
            with suppress(OSError), os.scandir(os.path.join(self.path, folder)) as entries:
                for entry in entries:
                    if (relative := folder + entry.name) not in self.excluded:
                        with suppress(OSError):
                            yield relative, entry.stat(follow_symlinks=False)
                            if entry.is_dir(follow_symlinks=False):
                                folders.append(relative + "/")


def find_kept_folder(settings: dict[str, Any], part: str) -> KeptFolder | None:
    """Return the part "workspace" or "home", or None if the session has no home folder of its own."""
    from .mounted_files import list_mount_points

    path = get_workspace(settings) if part == "workspace" else get_home(settings)
    if path is None:
        return None
    others = {os.path.realpath(settings["home"])}
    # A sandbox mounts parts of a borrowed folder on themselves, and those hold that folder's own files.
    if part == "home" or settings["own_workspace"]:
        others |= list_mount_points()
    inside = os.path.join(os.path.realpath(path), "")
    excluded = [it[len(inside) :] for it in others if it.startswith(inside) and it != inside]
    if part == "workspace":
        return KeptFolder(path, excluded)
    home = settings.get("ephemeral_home") or {}
    return KeptFolder(path, [*excluded, *_NOT_KEPT_IN_HOME], home.get("since", 0), home.get("foreign"))


def get_workspace(settings: dict[str, Any]) -> str:
    """Return the session's own workspace, or else the folder that it has borrowed."""
    return str(settings["own_workspace"] or settings["workspace"])


def get_home(settings: dict[str, Any]) -> str | None:
    """Return the session's own home folder, if it has one."""
    return settings.get("own_home") or (settings.get("ephemeral_home") or {}).get("path")


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Return whether `path` is one of `folders`, or lies in one."""
    return any(os.path.join(path, "").startswith(os.path.join(it, "")) for it in folders)


def prepare_ephemeral_home(settings: dict[str, Any]) -> None:
    """Find or create the home folder that ends with a container or a strict sandbox, if there is one."""
    if settings["host_folders"] is None or settings.get("own_home"):
        return
    path = os.path.normpath(settings["variables"].get("HOME") or os.path.expanduser("~"))
    others = [os.path.realpath(it) for it in (get_workspace(settings), *settings["host_folders"])]
    real = os.path.realpath(path)
    if not os.path.isabs(path) or is_inside(real, others) or is_inside(others[0], [real]):
        return
    with suppress(OSError):
        os.makedirs(path, mode=0o700, exist_ok=True)
        if os.access(path, os.W_OK | os.X_OK):
            started = time.time_ns() - _CLOCK_TICK
            settings["ephemeral_home"] = {"path": path, "started": started, "since": started, "foreign": {}}


def hand_over_home(settings: dict[str, Any]) -> None:
    """Count what changes in an ephemeral home from now on as the session's. Call it after the start-up."""
    if not (home := settings.get("ephemeral_home")):
        return
    with suppress(OSError):
        if not os.listdir(home["path"]):
            home["since"] = 0  # no clock has to be trusted
        elif settings["shell_init_files"]:  # they may have written the profile's credentials
            home["since"] = time.time_ns()
            time.sleep(_CLOCK_TICK / _SECOND)


def list_startup_output(settings: dict[str, Any]) -> list[str]:
    """Return the entries of an ephemeral home that the start-up files wrote, and that nothing has changed."""
    from itertools import islice

    home = settings.get("ephemeral_home")
    folder = find_kept_folder(settings, "home") if home and home["since"] > home["started"] else None
    if not (home and folder):
        return []
    entries = islice(folder.walk(), _MAX_STARTUP_ENTRIES)
    return [relative for relative, it in entries if home["started"] <= it.st_ctime_ns < home["since"]]


def disown(settings: dict[str, Any], relative_paths: Iterable[str]) -> None:
    """Leave these entries of an ephemeral home out of what is kept, until they change again."""
    if home := settings.get("ephemeral_home"):
        for relative in relative_paths:
            with suppress(OSError):
                home["foreign"][relative] = os.lstat(os.path.join(home["path"], relative)).st_ctime_ns
