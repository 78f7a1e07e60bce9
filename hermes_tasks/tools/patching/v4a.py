"""Parses a patch in V4A, the format of OpenAI's `apply_patch` that starts with `*** Begin Patch`."""

import re
from dataclasses import dataclass, field

from hermes_tasks.common.text import shorten
from hermes_tasks.tools.patching.document import BOM, PatchError, get_indent

MAX_FILES = 1000
_HEADER = re.compile(r"\*\*\*\s*(Update File|Add File|Delete File|Move File|Move to):(.*)", re.I)
_MARKER = re.compile(r"\*\*\*\s*(Begin Patch|End Patch|End of File)(?:\s*\*\*\*)?\s*", re.I)
_LINE_NUMBERS = re.compile(r"-(\d{1,12})(?:,(\d{1,12}))? \+\d+(?:,\d+)?\s*(?:@@|$)")
# Matches a row of a hunk, but not a Markdown bullet or rule in the prose around a patch.
_ROW = re.compile(r"@@|\+|-(?! \S|--)")


@dataclass
class Hunk:
    """One change to a file. `hints` has the text after each of its `@@` lines."""

    hints: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    """Each row starts with a space, `-` or `+`, or is empty if an editor has trimmed the space."""
    at_end: bool = False
    numbered: range | None = None
    """The lines, counted from 0, that the hunk replaces according to a heading such as `@@ -3,2 +3,4 @@`."""


@dataclass
class FilePatch:
    """What a patch does to one file. `action` is "add", "update" or "delete", and `to` is any new path."""

    action: str
    path: str
    to: str | None = None
    hunks: list[Hunk] = field(default_factory=list)


def parse(patch: str) -> list[FilePatch]:
    file_patches: list[FilePatch] = []
    for number, line in _body(patch):
        try:
            _parse_line(file_patches, line)
        except PatchError as error:
            raise _line_error(number, line, error) from None
    for file_patch in file_patches:
        for hunk in file_patch.hunks:
            while hunk.rows and not hunk.rows[-1]:
                hunk.rows.pop()
        file_patch.hunks = [hunk for hunk in file_patch.hunks if hunk.rows]
        if file_patch.action == "update" and not (file_patch.hunks or file_patch.to):
            raise PatchError(f"The patch has no lines for {file_patch.path}.")
    if not file_patches:
        raise PatchError("The patch names no file. Start with a line such as '*** Update File: path'.")
    return file_patches


def _body(patch: str) -> list[tuple[int, str]]:
    """Return the numbered lines between the markers, without their common indentation."""
    lines = re.split(r"\r?\n", patch.removeprefix(BOM))
    margin = next((get_indent(line) for line in lines if _HEADER.fullmatch(line.lstrip())), "")
    rows = [line.removeprefix(margin) if line.startswith(margin) else line.lstrip() for line in lines]
    markers = [
        (index, found[1].lower()) for index, row in enumerate(rows) if (found := _MARKER.fullmatch(row))
    ]
    markers = [(index, name) for index, name in markers if name != "end of file"]
    if markers and markers[-1][1] != "end patch":
        raise PatchError("The patch has no '*** End Patch' line, so it may have been cut short.")
    start = markers[0][0] if markers and markers[0][1] == "begin patch" else 0
    body = range(start, markers[-1][0] if markers else len(rows))
    for index, row in enumerate(rows):
        if index not in body:
            # A code fence or prose is ignored there, but a change must not be.
            if _HEADER.fullmatch(row) or _ROW.match(row):
                raise _line_error(index + 1, row, "it is not between '*** Begin Patch' and '*** End Patch'.")
        elif row and not lines[index].startswith(margin) and not _MARKER.fullmatch(row):
            raise _line_error(index + 1, row, "it is indented less than the first header.")
    return [(index + 1, rows[index]) for index in body]


def _line_error(number: int, line: str, cause: object) -> PatchError:
    return PatchError(f"Line {number} of the patch, '{shorten(line, 80)}': {cause}")


def _parse_line(file_patches: list[FilePatch], line: str) -> None:
    current = file_patches[-1] if file_patches else None
    if header := _HEADER.fullmatch(line):
        _parse_header(file_patches, header[1].lower(), header[2].strip())
    elif marker := _MARKER.fullmatch(line):
        if marker[1].lower() == "end of file" and current and current.hunks:
            current.hunks[-1].at_end = True
    elif current is not None and current.action != "delete":
        _parse_row(current, line)
    elif line.strip() and not (current and line.startswith(("-", "@@"))):
        raise PatchError("it needs a header before it, such as '*** Update File: path'.")


def _parse_header(file_patches: list[FilePatch], kind: str, rest: str) -> None:
    if len(file_patches) >= MAX_FILES:
        raise PatchError(f"one patch can name at most {MAX_FILES} files.")
    if kind == "move to":
        if not file_patches or file_patches[-1].action != "update" or file_patches[-1].to:
            raise PatchError("it must follow an '*** Update File:' header.")
        file_patches[-1].to = _check_path(rest)
    elif kind == "move file":
        source, arrow, destination = rest.partition("->")
        if not arrow:
            raise PatchError("write it as '*** Move File: old -> new'.")
        file_patches.append(
            FilePatch("update", _check_path(source.strip()), _check_path(destination.strip()))
        )
    else:
        file_patches.append(FilePatch(kind.split()[0], _check_path(rest)))


def _parse_row(file_patch: FilePatch, line: str) -> None:
    hunks = file_patch.hunks
    if line.startswith("\\ No newline"):
        return
    is_heading = line.startswith("@@")
    if not hunks or (is_heading and any(hunks[-1].rows)):
        hunks.append(Hunk())
    hunk = hunks[-1]
    if is_heading:
        _parse_hunk_heading(hunk, line[2:].strip())
    if file_patch.action == "add" and (hunk.hints or len(hunks) > 1 or not (is_heading or line[:1] in "+")):
        raise PatchError("each line of a new file must start with '+'.")
    if is_heading:
        return
    if line[:1] not in " +-":
        raise PatchError("each line of a hunk must start with a space, '-' or '+'.")
    if line or hunk.rows or file_patch.action == "update":
        hunk.rows.append(line)


def _parse_hunk_heading(hunk: Hunk, hint: str) -> None:
    hunk.rows.clear()  # empty lines before it
    if numbers := _LINE_NUMBERS.match(hint):
        length = int(numbers[2] or 1)
        # A diff counts lines from 1, but numbers an empty range by the line before it.
        start = int(numbers[1]) - 1 if length else int(numbers[1])
        hunk.numbered, hint = range(start, start + length), hint[numbers.end() :]
    if hint := hint.removesuffix("@@").strip():
        hunk.hints.append(hint)


def _check_path(path: str) -> str:
    if not path or "\0" in path or len(path) > 4096:
        raise PatchError("that is not a path.")
    if ".." in path.split("/"):
        raise PatchError("a path in a patch cannot contain '..'. Give the absolute path.")
    return path
