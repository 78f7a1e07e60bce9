"""Creates the guest's folders, and checks whether the session has left files in them."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ..protocol.folders import make_folders
from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def prepare_folders(settings: dict[str, Any]) -> None:
    """Create the guest's folder and the workspace, and store the directory that sessions start in.

    The worker cannot resolve these paths, because `~` is the home folder inside the environment.
    """
    os.makedirs(settings["home"], mode=0o700, exist_ok=True)
    own = settings["own_workspace"]
    if own:
        own = settings["own_workspace"] = os.path.expanduser(own)
        if not settings.get("is_temporary"):
            _open_workspace(settings, own)
    cwd = os.path.join(own or os.path.expanduser("~"), os.path.expanduser(settings["cwd"] or "."))
    settings["workspace"] = cwd = os.path.normpath(cwd)
    if own and cwd.startswith(own + "/"):
        make_folders(cwd)
    if not os.path.isdir(cwd):
        raise RequestError(f"The directory {cwd} does not exist there")
    os.chdir("/")


def is_workspace_empty(settings: dict[str, Any]) -> bool:
    """Return whether the session has a workspace of its own, with no files there or in its own home."""
    own, home = settings["own_workspace"], settings.get("own_home")
    return own is not None and _is_empty(own) and _is_empty(home or own)


def list_empty_parts(settings: dict[str, Any]) -> list[str]:
    """Return those of the session's own workspace and its persistent home folder that have no entries."""
    paths = {"workspace": settings["own_workspace"], "home": settings.get("own_home")}
    return [part for part, path in paths.items() if path and _is_empty(path)]


def _open_workspace(settings: dict[str, Any], path: str) -> None:
    """Create the workspace, or let its owner in again. No command could start in one that is closed."""
    if not os.path.isdir(path):
        os.makedirs(path, exist_ok=True)
        settings["new_parts"] = [*settings.get("new_parts", ()), "workspace"]
    elif not os.access(path, os.X_OK):
        with suppress(OSError):
            os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)


def _is_empty(path: str) -> bool:
    try:
        return not (os.path.isdir(path) and os.listdir(path))
    except PermissionError:
        return False
