"""Finds lines from the middle of a private key in a command's output, as `grep` and `sed` print them.

Without a BEGIN or END line, only the form identifies them: random base64, in lines as wide as those of PEM or
of OpenSSH.
"""

import re
import string
from collections.abc import Iterator

PEM_WIDTH, OPENSSH_WIDTH = 64, 70
MAX_KEY_LINES = 250
MAX_PREFIX_CHARS = 240
# Random base64 has about 26 letters of each case in a line. Paths, names and hexadecimal digests have fewer.
MIN_LETTERS_OF_EACH_CASE = 14
LineSpan = tuple[int, int]

_BASE64 = "A-Za-z0-9+/"
_TO_ONE_LETTER = bytes.maketrans(f"{string.ascii_letters}{string.digits}+/".encode(), b"a" * 64)
_END_OF_LINE = r"(?=(?:\\[nr]|[^\w\n=/]){0,12}+$)"
_FULL_LINE = re.compile(
    rf"(?:^\+|(?<![{_BASE64}]))([{_BASE64}]{{{OPENSSH_WIDTH}}}|[{_BASE64}]{{{PEM_WIDTH}}}){_END_OF_LINE}",
    re.MULTILINE,
)
# What may precede a line, in order: grep's `file:12:`, a line number, a diff's sign and a string's quote.
_PREFIX = re.compile(
    r"(?P<row>[^\s:./]*+[./][^\s:]*+:(?! \S| \Z)|(?:\S*[:-])?\d++[:-])?"
    r"(?:[ \t]*+\d++[\t|])?[-+>]?[ \t]*+[\"']?"
)
_NEXT_LINE = rf"[^\n]{{0,24}}+\n[^\n]{{0,{MAX_PREFIX_CHARS}}}?(?:(?<=\n)\+|(?<![{_BASE64}]))"
_LAST_LINE = re.compile(
    rf"{_NEXT_LINE}([{_BASE64}]{{2,68}}+==?|[{_BASE64}]{{16,68}}+){_END_OF_LINE}", re.MULTILINE
)
_UNFINISHED_LINE = re.compile(rf"{_NEXT_LINE}([{_BASE64}]{{1,{OPENSSH_WIDTH + 1}}}+=?)\Z")
_BEFORE_AN_END = re.compile(r"(?:(?!-----BEGIN )[^\n]{0,320}+\n){1,4}?[^\n]{0,240}?-----END ")
_ARMOR = re.compile(r"-----(BEGIN|END) ")
_HEADER_CHARS = 400


def find_fragment_lines(text: str) -> Iterator[LineSpan]:
    """Yield the start and end of the base64 in each line that looks like part of a key.

    A single line of PEM's width counts only if it is a row of grep's output, because a random token looks the
    same.
    """
    for run in _find_runs(text):
        (first, first_end), last_end = run[0], run[-1][1]
        is_distinct = len(run) > 1 or first_end - first == OPENSSH_WIDTH or _is_grep_row(text, first)
        if is_distinct and len(run) <= MAX_KEY_LINES and not _has_armor(text, first, last_end):
            yield from run
            if (last := _LAST_LINE.match(text, last_end)) and _match_prefix(text, last.start(1)):
                yield last.span(1)


def start_of_unfinished(text: str) -> int:
    """Return the offset of a key line that may continue past the end of `text`, or else `len(text)`."""
    tail_start = max(0, len(text) - 3 * (MAX_PREFIX_CHARS + OPENSSH_WIDTH))
    for run in _find_runs(tail := text[tail_start:]):
        start, end = run[-1]
        if end == len(tail):
            return tail_start + start
        if (line := _UNFINISHED_LINE.match(tail, end)) and _match_prefix(tail, line.start(1)):
            return tail_start + line.start(1)
    return len(text)


def _find_runs(text: str) -> Iterator[list[LineSpan]]:
    """Yield each run of adjacent base64 lines of equal width in which at least one line looks random."""
    if b"a" * PEM_WIDTH not in text.encode("ascii", "replace").translate(_TO_ONE_LETTER):
        return
    runs: list[list[LineSpan]] = []
    for line in _FULL_LINE.finditer(text):
        start, end = line.span(1)
        if _match_prefix(text, start):
            before = runs[-1][-1] if runs else (0, 0)
            if before[1] - before[0] == end - start and text.count("\n", before[1], start) == 1:
                runs[-1].append((start, end))
            else:
                runs.append([(start, end)])
    yield from (run for run in runs if any(_looks_random(text[start:end]) for start, end in run))


def _match_prefix(text: str, start: int) -> re.Match[str] | None:
    """Match the text before `start` on its line, if that is something that tools put before a file's line."""
    before = text[max(0, start - MAX_PREFIX_CHARS) : start]
    return _PREFIX.fullmatch(before.rpartition("\n")[2])


def _is_grep_row(text: str, start: int) -> bool:
    return bool((prefix := _match_prefix(text, start)) and prefix["row"])


def _looks_random(line: str) -> bool:
    letters = min(sum(map(str.isupper, line)), sum(map(str.islower, line)))
    return letters >= MIN_LETTERS_OF_EACH_CASE and not line.isalpha()


def _has_armor(text: str, start: int, end: int) -> bool:
    """Return whether a nearby BEGIN or END line identifies the lines, for example as a certificate."""
    before = _ARMOR.findall(text, max(0, start - _HEADER_CHARS), start)
    return before[-1:] == ["BEGIN"] or bool(_BEFORE_AN_END.match(text, end))
