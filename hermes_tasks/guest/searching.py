"""Runs a search for the `search` request, in a child process."""

from __future__ import annotations

import os
import re
from functools import partial

from .globs import GlobFilter
from .key_blocks import find_key_blocks
from .matching import find_matching_lines
from .path_guard import PathGuard
from .reading import open_text, read_line
from .requests import RequestError
from .walking import walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator


def search(query: dict[str, Any], root: str, ripgrep: str | None, workspace: str) -> dict[str, Any]:
    """Return one page of results, and their total number.

    Each row is `[path, number, text]`. `number` is a line number, or else the number of matches in the file.
    """
    if not os.path.exists(root):
        raise RequestError(f"Path not found: {query['path']}")
    files = partial(_iter_files, PathGuard(query["path_rules"], workspace), root, query["path"])
    page = range(query["offset"], query["offset"] + query["limit"])
    globs = [query["file_glob"]] if query["file_glob"] else []
    rows: list[tuple[str, int, str]] = []
    keys: dict[str, list[tuple[int, str]]] = {}
    total = 0
    if query["target"] == "files":
        plain = not re.search(r"[*?\[{/]", query["pattern"])
        glob = f"*{query['pattern']}*" if plain else query["pattern"]
        found = files([*globs, glob], include_generated=query["pattern"].startswith("."))
        paths = sorted(found, key=_newest_first)
        rows, total = [(path, 0, "") for path in paths[page.start : page.stop]], len(paths)
    else:
        for path, numbers in find_matching_lines(query["pattern"], files(globs), ripgrep):
            if query["output_mode"] == "content":
                wanted = []
                for number in _add_context_lines(path, numbers, query["context"]):
                    if total in page:
                        wanted.append(number)
                    total += 1
                blocks = find_key_blocks(path, wanted, query["line_bytes"])
                if blocks:
                    keys[_to_display_path(path, root, query["path"])] = blocks
                rows += _read_rows(path, wanted, query["line_bytes"])
                continue
            count = sum(1 for _ in numbers)
            if count and total in page:
                rows.append((path, count, ""))
            total += bool(count)
    shown = [(_to_display_path(path, root, query["path"]), number, text) for path, number, text in rows]
    return {"rows": shown, "total": total, "key_blocks": keys}


def _iter_files(
    path_guard: PathGuard, root: str, given: str, globs: list[str], include_generated: bool = False
) -> Iterator[str]:
    is_folder = os.path.isdir(root)
    try:
        selection = GlobFilter(globs, os.path.normpath(given if is_folder else os.path.dirname(given)))
    except re.error as error:
        raise RequestError(f"Invalid glob: {error.msg}.") from None
    if is_folder:
        real = os.path.join(os.path.realpath(root), "")
        for name in walk(
            root, selection.decide, include_generated=include_generated or selection.selects_hidden
        ):
            if not path_guard.is_blocked(real + name, reading=True):
                yield os.path.join(root, name)
    elif selection.decide(os.path.basename(root), False) is not False:
        yield root


def _newest_first(path: str) -> int:
    try:
        return -os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _add_context_lines(path: str, numbers: Iterator[int], context: int) -> Iterator[int]:
    if not context:
        yield from numbers
        return
    shown = last_line = 0
    for number in numbers:
        if not last_line:
            with open_text(path) as file:
                last_line = sum(1 for _ in iter(lambda file=file: read_line(file, 1), b""))  # type: ignore[misc]
        end = min(number + context, last_line)
        yield from range(max(shown + 1, number - context), end + 1)
        shown = end


def _read_rows(path: str, numbers: list[int], line_bytes: int) -> list[tuple[str, int, str]]:
    rows = []
    if numbers:
        wanted = set(numbers)
        with open_text(path) as file:
            for number in range(1, numbers[-1] + 1):
                line = read_line(file, line_bytes)
                if number in wanted:
                    rows.append((path, number, line.decode(errors="replace").rstrip("\r\n")))
    return rows


def _to_display_path(path: str, root: str, given: str) -> str:
    """Return `path` as the caller would write it: starting from the search path as it was `given`."""
    return given if path == root else os.path.join(given, path[len(os.path.join(root, "")) :])
