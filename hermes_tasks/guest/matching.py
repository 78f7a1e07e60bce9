"""Finds the lines that match a regular expression, with ripgrep if it is installed, or with Python."""

from __future__ import annotations

import io
import re
import subprocess
from contextlib import suppress
from itertools import groupby, islice

from . import ripgrep_regex
from .reading import open_regular, open_text
from .requests import RequestError
from .text import SNIFF_BYTES, detect_encoding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

    Matches = Iterator[tuple[str, Iterator[int]]]

FILES_PER_RUN = 400
# A UTF-16 BOM overrules `--encoding`.
RIPGREP_OPTIONS = (
    "--no-config --no-messages --threads=1 --text --crlf --encoding=utf-8 "
    "--with-filename --null --line-number --no-heading --max-columns=1 --color=never"
)


def find_matching_lines(pattern: str, paths: Iterable[str], ripgrep: str | None) -> Matches:
    """Yield text files among `paths`, in order, each with the numbers of its matching lines.

    A file without a match may be left out.
    """
    if ripgrep_regex.contains_newline(pattern):
        raise RequestError("The search goes line by line, so a pattern cannot contain a newline.")
    text_files = filter(_is_text, paths)
    if ripgrep is not None and len(pattern) < 30_000 and not ripgrep_regex.contains_carriage_return(pattern):
        # Pass the pattern on standard input, because other sessions may be able to read a command line.
        argv = [ripgrep, *RIPGREP_OPTIONS.split(), "--file=-", "--"]
        line = ripgrep_regex.prepare_for_ripgrep(pattern).encode("utf-8", "surrogatepass") + b"\n"
        # Try the pattern first. If ripgrep rejects it, as it does a look-ahead, fall back to Python.
        if subprocess.run([*argv, "/dev/null"], input=line, capture_output=True, check=False).returncode == 1:
            return _match_with_ripgrep(argv, line, text_files)
    try:
        expression = ripgrep_regex.RipgrepRegex(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RequestError(f"Invalid regular expression: {reason}. Put \\ before a literal symbol.") from None
    return ((path, _match_with_python(expression, path)) for path in text_files)


def _is_text(path: str) -> bool:
    with suppress(OSError, RequestError), open_regular(path) as file:
        return detect_encoding(file.read(SNIFF_BYTES)) is not None
    return False


def _match_with_python(expression: ripgrep_regex.RipgrepRegex, path: str) -> Iterator[int]:
    with suppress(OSError, RequestError), open_text(path) as text:
        file = io.TextIOWrapper(text, "utf-8", "replace", newline="\n")
        for number, line in enumerate(file, 1):
            if expression.search(line):
                yield number


def _match_with_ripgrep(argv: list[str], pattern: bytes, paths: Iterator[str]) -> Matches:
    while True:
        batch = list(islice(paths, FILES_PER_RUN))
        if not batch:
            return
        with subprocess.Popen([*argv, *batch], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdin is not None
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(pattern)
            for path, rows in groupby(_parse_ripgrep_output(process.stdout or ()), lambda row: row[0]):
                yield path.decode("utf-8", "surrogateescape"), (number for _, number in rows)
        if process.returncode not in (0, 1, 2):  # 2 means that a file could not be read
            raise RequestError(f"ripgrep ended abruptly, with exit code {process.returncode}.")


def _parse_ripgrep_output(lines: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    start = b""  # the earlier lines of a path that contains a newline
    for line in lines:
        path, separator, rest = line.partition(b"\0")
        if separator:
            yield start + path, int(rest.partition(b":")[0])
        start = b"" if separator else start + line
