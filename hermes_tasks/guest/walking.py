"""Lists the files that a search covers, following ignore files.

The list is the same with and without ripgrep.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from .globs import compile_glob

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

_REPOSITORIES = {".hg", ".svn", ".bzr", ".jj"}
# Names that mark the top folder of a virtual environment or a cache.
_GENERATED = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}


class IgnoreRule:
    """One line of an ignore file in `folder`."""

    def __init__(self, folder: str, line: str) -> None:
        self.includes = line.startswith("!")
        self._only_folders = line.endswith("/")
        self._start = len(os.path.join(folder, ""))
        glob = line[1:] if self.includes else line
        self._pattern = compile_glob(glob.rstrip("/"), braces=False)

    def matches(self, path: str, is_folder: bool) -> bool:
        return (is_folder or not self._only_folders) and bool(self._pattern.match(path[self._start :]))


def walk(root: str, decide: Callable[[str, bool], bool | None], *, include_generated: bool) -> Iterator[str]:
    """Yield the regular files under `root` as relative paths, sorted by name, without links or ignored files.

    `decide` gets a relative path and whether it is a folder. Unless it returns None, it overrules the ignore
    files. `.git` is always skipped. Without `include_generated`, so are hidden folders that tools generate.
    """
    root = os.path.realpath(root)
    os.scandir(root).close()  # raise if the root is unreadable; unreadable subfolders are skipped
    rules, in_git = _read_inherited_rules(root)
    start = len(os.path.join(root, ""))
    pending = [(root, True, rules, in_git)]
    while pending:
        path, is_folder, rules, in_git = pending.pop()
        if not is_folder:
            yield path[start:]
            continue
        with suppress(OSError):
            entries = sorted(os.scandir(path), key=lambda entry: entry.name, reverse=True)
            names = {entry.name for entry in entries}
            if not include_generated and _is_generated_folder(path[start:], names):
                continue
            rules, in_git = _add_folder_rules(path, names, rules, in_git)
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                wanted = entry.name != ".git" and (is_folder or entry.is_file(follow_symlinks=False))
                verdict = wanted and decide(entry.path[start:], is_folder)
                if verdict or (verdict is None and not _is_ignored(entry.path, is_folder, rules)):
                    pending.append((entry.path, is_folder, rules, in_git))


def _is_generated_folder(folder: str, names: set[str]) -> bool:
    """Return whether a folder is hidden, and is a repository's data, a virtual environment or a cache.

    Outside a git repository, no ignore file keeps `.venv` from crowding out the project's own matches.
    """
    is_hidden = "/." in "/" + folder
    return is_hidden and (os.path.basename(folder) in _REPOSITORIES or not _GENERATED.isdisjoint(names))


def _is_ignored(path: str, is_folder: bool, rules: list[IgnoreRule]) -> bool:
    return next((not rule.includes for rule in reversed(rules) if rule.matches(path, is_folder)), False)


def _read_inherited_rules(root: str) -> tuple[list[IgnoreRule], bool]:
    """Return the ignore rules from the folders above `root`, and whether it is in a git repository.

    If those rules ignore `root` itself, none apply, because the caller asked for that folder by name.
    """
    folders = [root]
    while not os.path.exists(os.path.join(folders[0], ".git")):
        if folders[0] == "/":
            return [], False
        folders.insert(0, os.path.dirname(folders[0]))
    rules: list[IgnoreRule] = []
    for folder, child in zip(folders, folders[1:]):
        rules, _ = _add_folder_rules(folder, {".gitignore", ".ignore", ".rgignore"}, rules, True)
        if folder == folders[0]:
            rules = _read_rules(folder, ".git/info/exclude") + rules
        if _is_ignored(child, True, rules):
            return [], True
    return rules, True


def _add_folder_rules(
    folder: str, names: set[str], rules: list[IgnoreRule], in_git: bool
) -> tuple[list[IgnoreRule], bool]:
    if ".git" in names:
        rules, in_git = _read_rules(folder, ".git/info/exclude"), True
    for name in (".gitignore", ".ignore", ".rgignore") if in_git else (".ignore", ".rgignore"):
        if name in names:
            rules = rules + _read_rules(folder, name)
    return rules, in_git


def _read_rules(folder: str, name: str) -> list[IgnoreRule]:
    path = os.path.join(folder, name)
    rules = []
    if os.path.isfile(path):
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            for line in map(str.rstrip, file):
                if line and not line.startswith("#"):
                    with suppress(re.error):
                        rules.append(IgnoreRule(folder, line))
    return rules
