"""Finds the lines of a private key: base64 that follows a BEGIN line or leads up to an END line.

Each line may have text around it, such as a line number, a diff's sign or a string's quotes.
"""

import re
from collections.abc import Iterator

CUE = "PRIVATE KEY"
_BASE64 = "A-Za-z0-9+/="
_LABEL = rf"[A-Z0-9 ]{{0,30}}{CUE}"
_BREAK = r"(?:\s|\\[nr]){1,40}+"
_SUFFIX = r"(?:\\[nr]|[^\w\n=/]){0,12}+\n"
_GAP = rf"(?:{_BREAK}|{_SUFFIX}(?:(?!{CUE})[^\n]){{0,200}}?)?"
_BOUNDARY = rf"(?:(?<![\\{_BASE64}])|(?<=\\[nr]))"
# The lookahead rejects a long path at the start of a row of grep's output.
_FULL_LINE = rf"{_BOUNDARY}[{_BASE64}]{{40,}}+(?![._-]\w|:)"
_SHORT_LINE = rf"{_BOUNDARY}[{_BASE64}]{{1,39}}+"
_HEADERS = rf"(?:{_GAP}(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]{{0,200}}+){{0,5}}+"
_BEGIN = rf"BEGIN {_LABEL}(?: BLOCK)?-----"

_START = re.compile(rf"(?P<begin>{_BEGIN}{_HEADERS})|{_FULL_LINE}")
_NEXT_LINE = re.compile(rf"{_GAP}({_FULL_LINE})")
# OpenPGP has a checksum after the last line.
_END_LINE = re.compile(rf"(?:{_GAP}({_SHORT_LINE}))?(?:{_GAP}(=[{_BASE64}]{{4}}))?{_GAP}-----END({_LABEL})?")
# Without an END line, only padding or length distinguishes a key's short last line from a word.
_LAST_LINE = re.compile(
    rf"{_GAP}{_BOUNDARY}([A-Za-z0-9+/]{{2,38}}+==?|[A-Za-z0-9+/]{{16,39}}+)(?={_SUFFIX}|\Z)"
)
_LAST_LINE_ALONE = re.compile(
    rf"^(?<!-\n)(?<!-\r\n)[ \t]*+([{_BASE64}]{{4,39}}+)\r?\n[ \t]*+-----END{_LABEL}", re.MULTILINE
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_IS_BREAK = re.compile(_BREAK).fullmatch
_ANY_LINE = r"(?:(?!-----END)[^\n]){0,500}+"
UNFINISHED = re.compile(
    rf"{_BEGIN}(?P<secret>{_HEADERS}"
    rf"(?:(?:{_GAP}{_FULL_LINE})++(?:{_ANY_LINE}\n){{0,3}}+|{_BREAK}|{_SUFFIX})?{_ANY_LINE})\Z"
)


def find_key_lines(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each span of a key's base64."""
    position = 0
    while start := _START.search(text, position):
        spans = [] if start["begin"] else [start.span()]
        position = start.end()
        while line := _NEXT_LINE.match(text, position):
            spans.append(line.span(1))
            position = line.end()
        end_line = _END_LINE.match(text, position) if spans else None
        if end_line:
            spans += [end_line.span(group) for group in (1, 2) if end_line[group]]
        elif spans and start["begin"] and (line := _LAST_LINE.match(text, position)):
            spans.append(line.span(1))
        is_key = start["begin"] or (end_line and end_line[3])
        if is_key and not any("x" * 16 in text[first:last].lower() for first, last in spans):
            yield from _merge_adjacent(text, spans)
    for line in _LAST_LINE_ALONE.finditer(text):
        if not _WORD.fullmatch(line[1]):
            yield line.span(1)


def _merge_adjacent(text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge spans that only a line break separates, so that a key in a JSON string gets one mask."""
    joined: list[tuple[int, int]] = []
    for start, end in spans:
        if joined and _IS_BREAK(text, joined[-1][1], start):
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return joined
