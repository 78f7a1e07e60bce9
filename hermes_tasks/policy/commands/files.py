"""Works out which files a command writes to, and which ones `find` would pass to another command."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from hermes_tasks.policy.commands.command import (
    MANY,
    MAX_VALUE_CHARS,
    UNKNOWN,
    ExpandedCommand,
    is_known,
    resolve_path,
)
from hermes_tasks.policy.commands.table import ProgramSpec
from hermes_tasks.policy.paths import CREDENTIALS

_RUN_BY_FIND = ("-exec", "-execdir", "-ok", "-okdir")
_NO_FILTER = re.compile(r"-(depth|xdev|mount|m(in|ax)depth \d+|print0?|type [fd](,\w)*)")
_ENV_FILE = re.compile(r"(\./)?([\w-][\w.-]*+/)*+\.env([._-][\w.-]+)?")
_NOT_A_PROJECT = re.compile(r"^(/root|/(home|Users)/[^/]+)?/?$|/\.(hermes(/profiles/[^/]+)?|config(/.*)?)$")
# A sed script that appends, or whose first pattern names a setting, and that does not delete the other lines.
_SED_EDIT = re.compile(rf"(?s)(?!.*[!,]\$?d)(\$ ?a|\d*+(s\W|/)[^\w\[/|]{{0,9}}[\w{UNKNOWN}])")


def is_project_env_file(path: str, cwd: str) -> bool:
    """Return whether the path is a `.env` file in or below `cwd`, and not in a home or settings folder."""
    folder = posixpath.dirname(resolve_path(path, cwd)) or "."
    return bool(
        _ENV_FILE.fullmatch(path) and not _NOT_A_PROJECT.search(folder) and not re.search(CREDENTIALS, folder)
    )


def preserves_content(command: ExpandedCommand) -> bool:
    """Return whether the command only appends to a file, edits some lines, or creates it if it is missing."""
    if command.program == "cp":
        return bool(command.option_values("-n", "--no-clobber"))
    if command.program == "sed":
        scripts = command.option_values("-e", "--expression") or list(filter(None, command.operands[:2]))[:1]
        return any(map(_SED_EDIT.match, scripts)) and not command.option_values("-n", "--quiet", "--silent")
    return command.program == "tee" and bool(command.option_values("-a", "--append"))


def get_rule_paths(command: ExpandedCommand) -> list[str]:
    """Return the normalised paths that a rule's `path` is matched against."""
    paths = command.operands
    if command.program == "dd":
        paths = [re.sub("^[io]f=", "", it) for it in paths if re.match("[io]f=", it) or not is_known(it[:1])]
        paths = [it if is_known(it[:1]) else f"/{it}" for it in paths]  # a variable may hold a whole path
    return [resolve_path(it, command.cwd) for it in paths if it]


def get_written_paths(command: ExpandedCommand, program: ProgramSpec) -> Iterator[tuple[str, str | None]]:
    """Yield each path that the command writes to, with the file whose content goes there, if any."""
    if command.program == "tar":
        yield from ((path, path) for path in _get_tar_targets(command))
    if program.writes_unless.intersection(command.flags):
        return
    named = command.option_values(*program.writes_to)
    if program.writes in ("last", "moves"):
        yield from _get_copy_targets(command.operands, named, is_moved=program.writes == "moves")
        return
    yield from ((path, None) for path in named)
    if program.writes_with and not program.writes_with.intersection(command.flags):
        return
    if program.writes == "of":
        yield from ((it.removeprefix("of="), None) for it in command.operands if it.startswith("of="))
    elif program.writes == "first" and not named:
        yield from ((path, path) for path in command.operands[:1])
    elif program.writes == "operands":
        is_script_first = program.writes_with and not command.option_values(*program.code, "-f", "--file")
        is_edited = program.keeps_content or program.writes_with
        paths = command.operands[1:] if is_script_first else command.operands
        yield from ((it, it if is_edited else None) for it in paths)


def _get_copy_targets(
    operands: list[str], named: list[str], *, is_moved: bool
) -> Iterator[tuple[str, str | None]]:
    *sources, target = [*operands, *named[:1]] or [""]
    if not (sources or named):
        return
    yield target, next(iter(sources), None)
    if len(target) <= MAX_VALUE_CHARS:  # the target may be a folder
        yield from ((posixpath.join(target, posixpath.basename(it)), it) for it in sources)
    if is_moved:
        yield from ((it, None) for it in sources)


def _get_tar_targets(command: ExpandedCommand) -> list[str]:
    if command.arguments and command.arguments[0].isalpha():  # as in `tar xzf`
        command = replace(command, arguments=[f"-{command.arguments[0]}", *command.arguments[1:]])
    if command.option_values("-c", "--create"):
        return command.option_values("-f", "--file")
    if not command.option_values("-x", "--extract", "--get"):
        return []
    # An archive that is unpacked into the root may write anywhere, so treat it as a write to /etc.
    return ["/etc" if it == "/" else it for it in command.option_values("-C", "--directory") or ["."]]


def parse_find(find: ExpandedCommand) -> tuple[list[str], list[list[str]]]:
    """Return patterns for the paths that `find` would match, and the commands that it runs on them."""
    words = find.arguments[len(list(takewhile({"-H", "-L", "-P"}.__contains__, find.arguments))) :]
    roots = list(takewhile(lambda it: not it.startswith(("-", "(", "!")), words))
    tests: list[str] = []
    commands, rest = [], iter(words[len(roots) :])
    for word in rest:
        if word in _RUN_BY_FIND:
            commands.append(list(takewhile(lambda it: it not in (";", "+"), rest)))
        elif word == "-delete":
            commands.append(["rm", "{}"])
        else:
            tests.append(word)
    filters = " ".join(tests)
    # An `-exec` also acts as a filter for the commands after it.
    if _NO_FILTER.sub("", filters).strip() or len(commands) > 1:
        below = f"{UNKNOWN}/{MANY}"
    else:
        below = f"*{MANY}" if "-maxdepth" in tests else f"**{MANY}"
    return [posixpath.join(root, below) for root in roots or ["."]], commands
