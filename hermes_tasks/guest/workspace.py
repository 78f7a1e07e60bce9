"""Creates the guest's folders, and checks whether the session has left files in them."""

from __future__ import annotations

import os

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
            os.makedirs(own, exist_ok=True)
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
    return own is not None and not any(os.path.isdir(it) and os.listdir(it) for it in (own, home or own))
