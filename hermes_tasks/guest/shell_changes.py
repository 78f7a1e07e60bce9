"""Describes what commands have done to a shell, and applies that description to a new shell.

A description holds only differences from the shell that the session started with, so the profile's variables
are never in it. It is JSON, with these optional fields:

    cwd          The working directory.
    variables    By name, one of:
                 {"value": text or null, "configured": the stamp of what the profile or `env` gave it}
                 {"before": text, "after": text}, which go around the initial value
                 {"folders": [text, or the index of a folder in the initial value], "initial": its stamp}
    definitions  A list of [kind, name, code or null]. A NUL in the code stands for the initial PATH.
    too_large    The names of some things that were left out.
"""

from __future__ import annotations

import json
import os
import re
from binascii import crc32

from . import shell_definitions
from .shell_state import ShellState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    Changes = dict[str, Any]

MAX_BYTES = 384 * 1024
"""For all the shells of an environment together."""
_MAX_NAMED = 5
_SEPARATORS = ":;, "
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]+")


def describe(shell: ShellState, initial: ShellState, configured: dict[str, str], max_bytes: int) -> Changes:
    """Return how `shell` differs from `initial` and its session's `env`. `configured` is the profile's."""
    base = {**initial.variables, **shell.session_variables}
    configured = {**configured, **shell.session_variables}
    changes: Changes = {} if shell.directory == shell.workspace else {"cwd": shell.directory}
    room, too_large = max_bytes - len(json.dumps(changes)), []

    def fits(name: str, text: str | None, item: object) -> bool:
        nonlocal room
        # Check the plain length first, so that what is far too large is never encoded.
        if len(text or "") <= room and (size := len(name) + len(json.dumps(item)) + 6) <= room:
            room -= size
            return True
        too_large.append(name[:100])
        return False

    # The smallest go first, so that one large value does not displace many.
    names = [it for it in base.keys() | shell.variables.keys() if shell.variables.get(it) != base.get(it)]
    for name in sorted(names, key=lambda it: (len(shell.variables.get(it, "")), it)):
        value = shell.variables.get(name)
        change = _describe_variable(name, value, base.get(name), configured.get(name))
        if _NAME.fullmatch(name) and fits(name, value, change):
            changes.setdefault("variables", {})[name] = change
    for kind, name, code in _compare_definitions(shell, initial, base):
        if fits(name, code, [kind, code]):
            changes.setdefault("definitions", []).append([kind, name, code])
    if too_large:
        changes["too_large"] = too_large[: _MAX_NAMED + 1]
    # `cd a; cd ..` leaves nothing worth keeping.
    return {} if list(changes) == ["variables"] and list(changes["variables"]) == ["OLDPWD"] else changes


def apply(changes: Changes, shell: ShellState, configured: dict[str, str]) -> None:
    """Apply `changes`, which have passed `validate`, to a shell that has the initial state of each."""
    configured = {**configured, **shell.session_variables}
    search_path = shell.variables.get("PATH", "")
    search_path = search_path if needs_no_quotes(search_path) else os.defpath
    shell.directory = changes.get("cwd", shell.directory)
    variables: dict[str, str | None] = {}
    for name, change in changes.get("variables", {}).items():
        if "value" not in change:
            variables[name] = _extend(shell.variables.get(name, ""), change)
        elif name not in configured or _stamp(configured[name]) == change["configured"]:
            variables[name] = change["value"]  # otherwise the profile or `env` has changed it since
    definitions = {
        (kind, os.fsencode(name)): None if code is None else os.fsencode(code.replace("\0", search_path))
        for kind, name, code in changes.get("definitions", [])
    }
    shell.update(variables, definitions, shell.startup_notices)
    if names := changes.get("too_large"):
        listed = ", ".join(names[:_MAX_NAMED]) + (" and more" if len(names) > _MAX_NAMED else "")
        shell.startup_notices.append(
            f"{listed} could not be brought back: a save keeps {MAX_BYTES >> 10} KiB of variables, functions "
            "and aliases."
        )


def drop_overridden(changes: Changes, shell: ShellState, initial: ShellState) -> Changes:
    """Return `changes` without the directory, and without whatever commands have changed in `shell`."""
    base = {**initial.variables, **shell.session_variables}
    defined = {(kind, name) for kind, name, _ in _compare_definitions(shell, initial, base)}
    variables = changes.get("variables", {})
    return {
        "variables": {
            name: it for name, it in variables.items() if shell.variables.get(name) == base.get(name)
        },
        "definitions": [it for it in changes.get("definitions", []) if tuple(it[:2]) not in defined],
        "too_large": changes.get("too_large", []),
    }


def validate(changes: Any) -> None:
    """Raise `ValueError`, or a like error for a wrong type, unless `changes` is a valid description."""
    texts = [changes.get("cwd", "/"), *changes.get("too_large", [])]
    is_valid = os.path.isabs(texts[0]) and isinstance(changes.get("too_large", []), list)
    for name, change in changes.get("variables", {}).items():
        if "value" in change:
            texts += [] if change["value"] is None else [change["value"]]
            is_valid &= "configured" in change
        elif "folders" in change:
            texts += [it for it in change["folders"] if not isinstance(it, int)]
            is_valid &= isinstance(change["folders"], list) and "initial" in change
        else:
            texts += [change["before"], change["after"]]
        is_valid &= bool(_NAME.fullmatch(name))
    for kind, name, code in changes.get("definitions", []):
        texts += [name, "" if code is None else code.replace("\0", "")]
        is_valid &= kind in range(shell_definitions.ALIAS + 1)
    if not is_valid or b"\0" in os.fsencode("".join(texts)):
        raise ValueError


def iter_texts(changes: Changes) -> Iterator[str]:
    """Yield everything in a description that a command has chosen."""
    yield changes.get("cwd", "")
    for change in changes.get("variables", {}).values():
        yield from (change.get(key) or "" for key in ("value", "before", "after"))
        yield ":".join(it for it in change.get("folders", []) if isinstance(it, str))
    for _, _, code in changes.get("definitions", []):
        yield code or ""
        yield re.sub(r"\\(.)", r"\1", (code or "").replace("'\\''", "'"))  # without bash's escapes


def move_paths(changes: Changes, moves: dict[str, str]) -> Changes:
    """Return `changes` with each path in a folder that is a key of `moves` moved to that key's value."""
    if all(old == new for old, new in moves.items()):
        return changes
    folders = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    # A path can follow an option, as in `-I/usr/include`, or the `file://` of a URL.
    pattern = re.compile(rf"((?<![\w.~/}}-])(?:-[A-Za-z]|file://)?)({folders})(?![\w.+@-])")

    def move(text: Any) -> Any:
        return pattern.sub(lambda it: it[1] + moves[it[2]], text) if isinstance(text, str) else text

    moved = {**changes, "cwd": move(changes["cwd"])} if "cwd" in changes else dict(changes)
    if "variables" in changes:
        moved["variables"] = {
            name: {key: list(map(move, it)) if key == "folders" else move(it) for key, it in change.items()}
            for name, change in changes["variables"].items()
        }
    if "definitions" in changes and all(map(needs_no_quotes, moves.values())):
        moved["definitions"] = [[kind, name, move(code)] for kind, name, code in changes["definitions"]]
    return moved


def needs_no_quotes(text: str) -> bool:
    return bool(_NEEDS_NO_QUOTES.fullmatch(text))


def _describe_variable(name: str, value: str | None, initial: str | None, configured: str | None) -> Changes:
    if value and initial:
        before, found, after = value.partition(initial)
        if found and before[-1:] in _SEPARATORS and after[:1] in _SEPARATORS:
            return {"before": before, "after": after}
        indexes = {folder: index for index, folder in enumerate(initial.split(":"))}
        # Version managers and `conda activate` also remove folders, or put theirs in the middle.
        if name.endswith("PATH") and not indexes.keys().isdisjoint(value.split(":")):
            return {"folders": [indexes.get(it, it) for it in value.split(":")], "initial": _stamp(initial)}
    return {"value": value, "configured": None if configured is None else _stamp(configured)}


def _extend(initial: str, change: Changes) -> str:
    """Return the value of a variable that commands have built from its initial value."""
    if "folders" not in change:
        if initial:
            return str(change["before"] + initial + change["after"])
        return str(change["before"][:-1] + change["after"][0 if change["before"] else 1 :])
    folders, initial_folders = change["folders"], dict(enumerate(initial.split(":")))
    if change["initial"] == _stamp(initial):
        return ":".join(it if isinstance(it, str) else initial_folders.get(it, ".") for it in folders)
    last = max((index for index, it in enumerate(folders) if isinstance(it, int)), default=0)
    merged = [*folders[:last], initial, *folders[last:]]
    return ":".join(it for it in merged if it and isinstance(it, str))


def _compare_definitions(
    shell: ShellState, initial: ShellState, base: dict[str, str]
) -> list[tuple[int, str, str | None]]:
    """Return the kind, the name and the code of each changed definition, the shortest first."""
    if shell.definitions == initial.definitions:
        return []
    now, before = (shell_definitions.drop_imported_functions(it.definitions, base) for it in (shell, initial))
    search_path = base.get("PATH", "")
    found = []
    for kind, name in now.keys() | before.keys():
        if (code := now.get((kind, name))) != before.get((kind, name)):
            text = None if code is None else os.fsdecode(code)
            # A virtual environment keeps the initial PATH in a variable, for `deactivate`.
            if text and kind == shell_definitions.VARIABLE and ":" in search_path:
                text = text.replace(search_path, "\0")
            found.append((kind, os.fsdecode(name), text))
    return sorted(found, key=lambda it: (len(it[2] or ""), it[:2]))


def _stamp(value: str) -> int:
    """Return a number that shows when a value changes. It is too short to confirm a guess of a secret."""
    return crc32(os.fsencode(value)) & 0xFFFF
