"""Translates ripgrep's regular expressions for Python's `re`, so that a search works without ripgrep."""

from __future__ import annotations

import re
import sys
import unicodedata
import warnings
from functools import cached_property, lru_cache
from itertools import groupby

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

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
    "punct": r"!-/:-@\x5b-`{-~",
    "space": r" \t\n\v\f\r",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_LINE_ANCHORS = {r"\A": "^", r"\z": "$"}
_WORD_START, _WORD_END = "(?<!{0})(?={0})", "(?<={0})(?!{0})"
_BOUNDARIES = {
    r"\b": f"(?:{_WORD_START}|{_WORD_END})",
    r"\B": "(?:(?<={0})(?={0})|(?<!{0})(?!{0}))",
    r"\<": _WORD_START,
    r"\>": _WORD_END,
    r"\b{start}": _WORD_START,
    r"\b{end}": _WORD_END,
    r"\b{start-half}": "(?<!{0})",
    r"\b{end-half}": "(?!{0})",
}
_SPACE = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")
# Joiners and enclosed letters, which are word characters although their categories do not say so.
_ALSO_WORD = r"\u200c\u200d\u24b6-\u24e9\U0001f130-\U0001f149\U0001f150-\U0001f169\U0001f170-\U0001f189"
_REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"
_FLAGS = r"\(\?[imsxuU]*(?:-[imsxU]+)?[:)]"
_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\[pP]\w|\\b\{[a-z-]+\}|\\x[0-9a-fA-F]{2}|\\."
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}|.", re.S)
_TOKEN = re.compile(
    rf"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|{_ESCAPE}|{_FLAGS}|\(\?<(?=\w)|\(\??|{_REPEAT}|.", re.S
)


def contains_newline(pattern: str) -> bool:
    return any(token in ("\n", r"\n") for token in _TOKEN.findall(pattern))


def contains_carriage_return(pattern: str) -> bool:
    """Return whether the pattern matches a carriage return, which ripgrep treats as a line ending."""
    positive = (token for token in _TOKEN.findall(pattern) if not token.startswith("[^"))
    return any(it.lower() in ("\r", r"\x0d") or it == r"\r" for it in _MEMBER.findall("".join(positive)))


def prepare_for_ripgrep(pattern: str) -> str:
    """Replace the start-of-text and end-of-text anchors with line anchors.

    In ripgrep they would match at the ends of whichever part of the file is in its buffer.
    """
    return "".join(_LINE_ANCHORS.get(token, token) for token in _TOKEN.findall(pattern))


class RipgrepRegex:
    """A pattern in ripgrep's syntax, compiled with `re`.

    Raises `re.error` for a pattern that is invalid, or that only ripgrep supports.
    """

    def __init__(self, pattern: str) -> None:
        self._tokens = _TOKEN.findall(prepare_for_ripgrep(pattern))
        self._matches_cr = contains_carriage_return(pattern)
        _reject_incompatible_syntax(self._tokens)
        self._for_ascii = self._compile(is_ascii=True)

    def search(self, line: str) -> re.Match[str] | None:
        if line.endswith("\n"):
            line = line[: -2 if line.endswith("\r\n") and not self._matches_cr else -1]
        return (self._for_ascii if line.isascii() else self._for_unicode).search(line)

    @cached_property
    def _for_unicode(self) -> re.Pattern[str]:
        """The pattern for lines that are not ASCII.

        It is slower to build and to run, because Python's word class omits the marks of many scripts.
        """
        return self._compile(is_ascii=False)

    def _compile(self, is_ascii: bool) -> re.Pattern[str]:
        parts = []
        # `(?i)` applies to the end of its group. Python has only `(?i:...)`, which must be reopened after
        # each `|`.
        open_flags: list[list[str]] = [[]]
        for token in self._tokens:
            if re.fullmatch(_FLAGS, token):
                # Greed does not affect whether a line matches, and Unicode mode is already on.
                token = re.sub(r"-(?=[:)])", "", re.sub("[uU]", "", token))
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
                parts.append(self._translate(token, is_ascii))
        return _compile_quietly("".join(parts) + ")" * len(open_flags[0]))

    def _translate(self, token: str, is_ascii: bool) -> str:
        if token in _BOUNDARIES:
            is_native = is_ascii and token == r"\b"
            return token if is_native else _BOUNDARIES[token].format(self._translate(r"\w", is_ascii))
        if token == "$":
            return r"(?=\r?\Z)" if self._matches_cr else r"\Z"
        if token == ".":
            return "." if self._matches_cr else r"[^\r\n]"
        if re.match(r"\\[pPwWsSD]", token):
            token = f"[{token}]"
        if not token.startswith("[") or len(token) == 1:
            return _translate_class_member(token, is_ascii)
        opening = "[^" if token.startswith("[^") else "["
        members = "".join(
            _translate_class_member(it, is_ascii) for it in _MEMBER.findall(token[len(opening) : -1])
        )
        char_class = f"{opening}{members}]"
        return char_class if self._matches_cr else _exclude_line_endings(char_class)


def _reject_incompatible_syntax(tokens: list[str]) -> None:
    """Raise `re.error` for syntax that Python accepts with a different meaning."""
    for index, token in enumerate(tokens):
        if index and re.fullmatch(_REPEAT, token) and re.fullmatch(_REPEAT, tokens[index - 1]):
            raise re.error("a repeat of a repeat needs parentheses, or ripgrep")
        if token.startswith("["):
            bare = "".join(member if len(member) == 1 else "x" for member in _MEMBER.findall(token[1:-1]))
            if re.search(r"&&|~~|.--.", bare) or ("[" in bare and "]" in tokens[index:]):
                raise re.error("nested character classes and operations on them need ripgrep")


def _exclude_line_endings(char_class: str) -> str:
    return rf"(?:(?![\r\n]){char_class})" if _compile_quietly(char_class).search("\r\n") else char_class


def _compile_quietly(source: str) -> re.Pattern[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return re.compile(source)


@lru_cache(maxsize=None)
def _translate_class_member(token: str, is_ascii: bool) -> str:
    """Return Python's spelling of `token` inside a character class."""
    name = token[2:].strip("{}")
    if token.startswith("[:") and token[2:-2].lstrip("^") in _POSIX_CLASSES:
        members = _POSIX_CLASSES[token[2:-2].lstrip("^")]
        return _complement(members) if token[2] == "^" else members
    if token[:2] == r"\p":
        return _translate_unicode_class(name)
    if token == r"\s":
        return _SPACE
    if token == r"\w" and not is_ascii:
        return (
            _build_ranges(lambda char: unicodedata.category(char).startswith(_WORD_CATEGORIES)) + _ALSO_WORD
        )
    if token[:2] in (r"\P", r"\S") or (token == r"\W" and not is_ascii):
        return _complement(_translate_class_member(token[:2].lower() + token[2:], is_ascii))
    if re.fullmatch(r"\\[xuU]\{[0-9a-fA-F]{1,8}\}", token):
        return f"\\U{name:0>8}"
    return token


def _translate_unicode_class(name: str) -> str:
    """Return the ranges of a general category such as `Lu`, or of a script, judged by character names."""
    script = {"HAN": ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH")}.get(name.upper(), (name.upper() + " ",))
    if len(name) <= 2:
        ranges = _build_ranges(lambda char: unicodedata.category(char).startswith(name.capitalize()))
    else:
        ranges = _build_ranges(lambda char: unicodedata.name(char, "").startswith(script))
    if not ranges:
        raise re.error(f"the Unicode class {name} is unknown, or needs ripgrep")
    return ranges


def _build_ranges(is_member: Callable[[str], bool]) -> str:
    runs = (list(run) for member, run in groupby(map(chr, range(sys.maxunicode + 1)), is_member) if member)
    return "".join(f"\\U{ord(run[0]):08x}-\\U{ord(run[-1]):08x}" for run in runs)


def _complement(members: str) -> str:
    """Return the ranges of all characters not in `members`, which has only ASCII, escapes and ranges."""
    atom = r"\\(?:x..|u.{4}|U.{8}|.)|."
    bounds = sorted(
        (_code_point(low), _code_point(high or low))
        for low, high in re.findall(f"({atom})(?:-({atom}))?", members)
    )
    ranges, start = [], 0
    for low, high in [*bounds, (sys.maxunicode + 1, 0)]:
        if start < low:
            ranges.append(f"\\U{start:08x}-\\U{low - 1:08x}")
        start = max(start, high + 1)
    return "".join(ranges)


def _code_point(atom: str) -> int:
    return ord(atom.encode().decode("unicode_escape"))
