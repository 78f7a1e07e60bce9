"""Reads a ripgrep regular expression with Python's `re`, which spells some things differently."""

from __future__ import annotations

import re
import sys
import unicodedata
import warnings
from itertools import groupby

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\v\f\r",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_SPELLINGS = {r"\z": r"\Z", r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)"}
_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\[pP]\w|\\."
_MEMBER = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.S)
_TOKEN = re.compile(
    rf"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|{_ESCAPE}|\(\?[imsx]*(?:-[imsx]+)?\)|\(\?<(?=\w)|.", re.S
)


def spans_lines(pattern: str) -> bool:
    return any(token in ("\n", r"\n") for token in _TOKEN.findall(pattern))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises `re.error` for a pattern that is wrong, or that only ripgrep can read."""
    parts = []
    # `(?i)` holds to the end of its group. Python has only `(?i:...)`, to be reopened after each `|`.
    open_flags: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token.startswith("(?") and token.endswith(")"):
            open_flags[-1].append(token[:-1] + ":")
            parts.append(open_flags[-1][-1])
        elif token.startswith("("):
            open_flags.append([])
            parts.append("(?P<" if token == "(?<" else token)
        elif token == ")" and len(open_flags) > 1:
            parts.append(")" * (len(open_flags.pop()) + 1))
        elif token == "|":
            parts.append(")" * len(open_flags[-1]) + "|" + "".join(open_flags[-1]))
        else:
            parts.append(_translate(token))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return re.compile("".join(parts) + ")" * len(open_flags[0]))


def _translate(token: str) -> str:
    if token.startswith("[") and len(token) > 1:
        members = _MEMBER.findall(token[1:-1])
        if re.search(r"&&|~~|--\[", "".join(member if len(member) == 1 else "x" for member in members)):
            raise re.error("operations on character classes need ripgrep")
        return f"[{''.join(map(_member, members))}]"
    if token[:2] in (r"\p", r"\P"):
        return f"[{_member(token)}]"
    return _SPELLINGS.get(token) or _member(token)


def _member(token: str) -> str:
    name = token[2:].strip("{}")
    if token.startswith("[:") and token[2:-2] in _POSIX_CLASSES:
        return _POSIX_CLASSES[token[2:-2]]
    if token[:2] in (r"\p", r"\P"):
        return _unicode_class(name, token[1] == "p")
    if re.fullmatch(r"\\[xuU]\{[0-9a-fA-F]{1,8}\}", token):
        return f"\\U{name:0>8}"
    return token


def _unicode_class(name: str, inside: bool) -> str:
    """The ranges of a general category such as `Lu`, or of a script, told by its characters' names."""
    script = {"HAN": ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH")}.get(name.upper(), (name.upper() + " ",))

    def is_member(point: int) -> bool:
        if len(name) <= 2:
            return unicodedata.category(chr(point)).startswith(name.capitalize())
        return unicodedata.name(chr(point), "").startswith(script)

    ranges = []
    runs = 0
    for member, run in groupby(range(sys.maxunicode + 1), is_member):
        runs += 1
        if member == inside:
            points = list(run)
            ranges.append(f"\\U{points[0]:08x}-\\U{points[-1]:08x}")
    if runs == 1:
        raise re.error(f"the Unicode class {name} is unknown, or needs ripgrep")
    return "".join(ranges)
