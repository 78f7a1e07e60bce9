"""Finding the lines that match a pattern: with ripgrep where there is one, else with Python."""

from __future__ import annotations

import re
import subprocess
from contextlib import suppress
from itertools import groupby, islice

from . import dialect
from .reading import is_binary, open_regular
from .requests import RefusalError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

    Matches = Iterator[tuple[str, Iterator[int]]]

FILES_PER_RUN = 400
RIPGREP_OPTIONS = (
    "--no-config --no-messages --threads=1 --text --crlf --encoding=utf-8 "
    "--with-filename --null --line-number --no-heading --max-columns=1 --color=never"
)


def matching_lines(pattern: str, paths: Iterable[str], ripgrep: str | None) -> Matches:
    """Each text file among `paths`, in order, with the numbers of its matching lines."""
    if dialect.spans_lines(pattern):
        raise RefusalError("The search goes line by line, so a pattern cannot contain a newline.")
    text_files = filter(_is_text, paths)
    if ripgrep is not None and len(pattern) < 30_000:
        argv = [ripgrep, *RIPGREP_OPTIONS.split(), f"--regexp={pattern}", "--"]
        # What ripgrep refuses, such as a look-ahead, goes to Python, as it would with no ripgrep.
        if subprocess.run([*argv, "/dev/null"], capture_output=True, check=False).returncode == 1:
            return _with_ripgrep(argv, text_files)
    try:
        expression = dialect.compile_pattern(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RefusalError(f"Invalid regular expression: {reason}. Put \\ before a literal symbol.") from None
    return ((path, _with_python(expression, path)) for path in text_files)


def _is_text(path: str) -> bool:
    with suppress(OSError, RefusalError), open_regular(path) as file:
        return not is_binary(file)
    return False


def _with_python(expression: re.Pattern[str], path: str) -> Iterator[int]:
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, 1):
            if expression.search(line[: -2 if line.endswith("\r\n") else -1] if line[-1] == "\n" else line):
                yield number


def _with_ripgrep(argv: list[str], paths: Iterator[str]) -> Matches:
    while True:
        batch = list(islice(paths, FILES_PER_RUN))
        if not batch:
            return
        with subprocess.Popen([*argv, *batch], stdout=subprocess.PIPE) as process:
            for path, rows in groupby(_rows(process.stdout or ()), lambda row: row[0]):
                yield path.decode("utf-8", "surrogateescape"), (number for _, number in rows)
        if process.returncode < 0:
            raise RefusalError(f"ripgrep was killed by signal {-process.returncode}.")


def _rows(lines: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    start = b""  # of a path that has a newline in it
    for line in lines:
        path, separator, rest = line.partition(b"\0")
        if separator:
            yield start + path, int(rest.partition(b":")[0])
        start = b"" if separator else start + line
