"""Keeps the paths working at which a session's workspace and home folder were before.

A virtual environment, a build folder and many programs in `~/.local/bin` hold absolute paths. In a sandbox or
a container, each earlier path becomes a link. Elsewhere the session is told.
"""

from __future__ import annotations

import os
from contextlib import suppress

from ..protocol.folder_links import MAX_LINKS, is_linkable, make_link
from . import kept_folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

_NAMES = {"workspace": "workspace", "home": "home folder"}
_MAX_PER_PART = MAX_LINKS // len(_NAMES)
_MAX_NAMED = 3
_MAX_SEARCHED_FOLDERS = 200


def get_present_paths(settings: dict[str, Any]) -> dict[str, str]:
    """Return where each part is, if the environment has it."""
    home = kept_folders.get_home(settings)
    return {"workspace": kept_folders.get_workspace(settings), **({"home": home} if home else {})}


def remember(settings: dict[str, Any], part: str, paths: Iterable[object]) -> None:
    """Add to the earlier paths of a part, oldest first. Past the limit, the oldest and the newest stay."""
    known = settings.setdefault("earlier_paths", {}).get(part, [])
    present = get_present_paths(settings).get(part)
    merged = list(dict.fromkeys(it for it in (*known, *paths) if is_linkable(it) and it != present))
    del merged[_MAX_PER_PART // 2 : -_MAX_PER_PART // 2]
    if merged:
        settings["earlier_paths"][part] = merged


def link(settings: dict[str, Any]) -> dict[str, str]:
    """Make the links that the guest can, and return the target of each link that a backend should try."""
    if settings["host_folders"] is None:
        return {}
    # A link there would be in a host's folder, or among the files that are saved.
    closed = [*settings["host_folders"], kept_folders.get_workspace(settings)]
    closed += [os.path.realpath(it) for it in closed]
    home = kept_folders.get_home(settings)
    left = {}
    for _, old, new in _list_broken(settings):
        if not (kept_folders.is_inside(old, closed) or os.path.lexists(old)):
            is_in_home = home is not None and kept_folders.is_inside(old, [home])
            made = _list_missing(old)
            make_link("/", old, new)
            if home and is_in_home:
                kept_folders.disown(settings, (os.path.relpath(it, home) for it in made))
            if not os.path.lexists(old):
                left[old] = new
    return left


def describe_broken(settings: dict[str, Any], new_paths: list[str]) -> list[str]:
    """Return notices about the earlier paths that do not lead to their folders.

    A path that is not among `new_paths` has had its notice. It gets another only while it can do harm.
    """
    notices = []
    for part, name in _NAMES.items():
        broken = [(old, new) for it, old, new in _list_broken(settings) if it == part]
        if not broken or not _has_files(new := broken[0][1]):
            continue
        readable = [old for old, _ in broken if part == "workspace" and _has_files(old)]
        in_use = _find_used_by_venv(new, readable)
        if not (named := [old for old, _ in broken if old in new_paths or old in in_use][-_MAX_NAMED:]):
            continue
        if set(named).isdisjoint(readable):
            effect = "no longer works"
        else:
            effect = "still uses and changes the files there, which are not this session's"
        notices.append(
            f"The {name} is now at {new}, and was at {' and '.join(named)}. What has an old path in it, such "
            f"as a virtual environment's `pip` and `activate`, {effect}. Create it again before you use it."
        )
    return notices


def _list_broken(settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return the part, the earlier path and the present path, for each earlier path that leads elsewhere."""
    earlier = settings.get("earlier_paths", {})
    return [
        (part, old, new)
        for part, new in get_present_paths(settings).items()
        if part == "home" or settings["own_workspace"]
        for old in earlier.get(part, [])
        if os.path.realpath(old) != os.path.realpath(new)
    ]


def _list_missing(path: str) -> list[str]:
    """Return `path` and those of its parents that do not exist."""
    return [] if os.path.lexists(path) else [path, *_list_missing(os.path.dirname(path))]


def _has_files(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(True for _ in entries)
    return False


def _find_used_by_venv(workspace: str, paths: list[str]) -> set[str]:
    """Return those of `paths` that a virtual environment near the top of the workspace refers to."""
    from glob import escape, iglob
    from itertools import chain, islice

    from .reading import open_regular

    found: set[str] = set()
    patterns = ("*", ".*", "*/venv", "*/.venv") if paths else ()
    folders = chain.from_iterable(iglob(f"{escape(workspace)}/{it}") for it in patterns)
    for folder in islice(folders, _MAX_SEARCHED_FOLDERS):
        with suppress(Exception), open_regular(f"{folder}/bin/activate") as script:
            text = os.fsdecode(script.read(16 * 1024))
            found.update(it for it in paths if f"{it}/" in text)
    return found
