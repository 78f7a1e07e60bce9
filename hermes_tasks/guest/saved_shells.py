"""Handles the requests that carry the sessions' shells from one environment to the next.

The saved state is JSON text, which the worker stores without parsing it:

    root_session   The key of the root session that saved it.
    shells         Each shell's changes (`shell_changes.py`), under "root" or a child's session reference.
    paths          Where the workspace and the home folder were.
    earlier_paths  Where each of them had been before that.
    secrets        The names of the secrets that occur in `shells`, by value.
"""

from __future__ import annotations

import json

from ..protocol.known_secrets import merge_secrets
from . import earlier_paths, kept_folders, shell_changes
from .requests import Request
from .server import GuestServer
from .sessions import ROOT, SessionTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_SHELLS = 64
_MAX_STATE_CHARS = 1024 * 1024
_DAMAGED = "The saved directory, variables, functions and aliases could not be read, and are reset."


def export_shells(server: GuestServer, sessions: SessionTable, request: Request) -> None:
    settings = server.settings
    if settings.get("own_home"):
        home, is_home_empty = "persistent", False
    elif folder := kept_folders.find_kept_folder(settings, "home"):
        home, is_home_empty = "ephemeral", folder.is_certainly_empty()
    else:
        home, is_home_empty = "none", True
    request.done(
        state=_encode_state(server, _describe_shells(sessions, settings["variables"])),
        is_busy=server.is_busy,
        home=home,
        is_home_empty=is_home_empty,
        boot_id=_read_boot_id(),
    )


def _read_boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return ""


def import_shells(server: GuestServer, sessions: SessionTable, request: Request) -> None:
    """Take over a saved state, and link the earlier paths. `check_links` must follow if links are missing."""
    arguments, settings = request.arguments, server.settings
    try:
        state = _decode_state(arguments["state"] or "{}", settings)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):  # it may quote a secret
        request.notices.append(_DAMAGED)
        state = _decode_state("{}", settings)
    server.secrets = merge_secrets(server.secrets, state["secrets"])
    known = {it for paths in settings.get("earlier_paths", {}).values() for it in paths}
    for part, saved_paths in state["earlier_paths"].items():
        earlier_paths.remember(settings, part, saved_paths)
        known.update(saved_paths)
    latest = [*arguments["paths"].items(), *state["paths"].items()]
    for part, path in latest:
        earlier_paths.remember(settings, part, [path])
    missing = earlier_paths.link(settings)

    def finish() -> None:
        sessions.load_changes(state["shells"], keep_existing=arguments["keep_existing"])
        new_paths = [path for _, path in latest if path not in known]
        if not missing:
            request.notices += earlier_paths.describe_broken(settings, new_paths)
        request.done(secrets=state["secrets"], missing_links=missing, new_paths=new_paths)

    if arguments["has_new_files"]:
        sessions.read_startup_files_again(finish)
    else:
        finish()


def check_links(server: GuestServer, sessions: SessionTable, request: Request) -> None:
    request.notices += earlier_paths.describe_broken(server.settings, request.arguments["new_paths"])
    request.done()


def _describe_shells(sessions: SessionTable, configured: dict[str, str]) -> dict[str, Any]:
    """Return the changes of each shell. The root has the first claim on the room, and then the newest."""
    live, unused = sessions.get_shells(), sessions.unused_changes
    found: dict[str, Any] = {}
    room = shell_changes.MAX_BYTES
    for name in dict.fromkeys([ROOT, *reversed(live), *unused]):
        if name in live:
            changes = shell_changes.describe(live[name], sessions.initial_shell, configured, room)
        elif len(json.dumps(changes := unused.get(name, {}))) > room:
            changes = {"too_large": ["The shell's state"]}
        if changes:
            found[name] = changes
            room = max(0, room - len(json.dumps(changes)))
            if len(found) == MAX_SHELLS:
                break
    return found


def _encode_state(server: GuestServer, shells: dict[str, Any]) -> str | None:
    settings = server.settings
    if not (shells or settings.get("earlier_paths")):
        return None
    texts = (it for changes in shells.values() for it in shell_changes.iter_texts(changes))
    text = "\0".join(texts) if server.secrets else ""
    state = {
        "root_session": settings["root_session"],
        "shells": shells,
        "paths": earlier_paths.get_present_paths(settings),
        "earlier_paths": settings.get("earlier_paths", {}),
        "secrets": {value: name for value, name in server.secrets.items() if value in text},
    }
    encoded = json.dumps(state, sort_keys=True, separators=(",", ":"))
    if len(encoded) > _MAX_STATE_CHARS:  # without their secrets, the variables would come back unmasked
        return _encode_state(server, {ROOT: {"too_large": ["The shell's state"]}})
    return encoded


def _decode_state(text: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Parse and check a saved state, and move the paths in its shells to where the folders are now."""
    state = json.loads(text)
    shells, secrets = state.get("shells", {}), state.get("secrets", {})
    if state.get("root_session") != settings["root_session"]:  # a fork has no children
        shells = {name: it for name, it in shells.items() if name == ROOT}
    parts = ("workspace", "home")
    paths = {it: state["paths"][it] for it in parts if it in state.get("paths", {})}
    earlier = {it: list(state.get("earlier_paths", {}).get(it, [])) for it in parts}
    texts = [*secrets.values(), *paths.values(), *earlier["workspace"], *earlier["home"]]
    if len(shells) > MAX_SHELLS or not all(isinstance(it, str) for it in texts):
        raise ValueError
    for changes in shells.values():
        shell_changes.validate(changes)
    present = earlier_paths.get_present_paths(settings)
    moves = {old: present[part] for part, old in paths.items() if part in present and old.strip("/")}
    shells = {name: shell_changes.move_paths(it, moves) for name, it in shells.items()}
    used = "\0".join(it for changes in shells.values() for it in shell_changes.iter_texts(changes))
    secrets = merge_secrets({}, {value: name[:1000] for value, name in secrets.items() if value in used})
    return {"shells": shells, "secrets": secrets, "paths": paths, "earlier_paths": earlier}
