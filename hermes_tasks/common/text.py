"""Making text fit for a message or a result."""

import difflib
import re
from collections.abc import Iterable

_SURROGATE = re.compile("[\ud800-\udfff]")


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or all of them if none is near."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(wrong[:100].lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def shorten(text: str, most: int = 100) -> str:
    """`text` on one line and with its control characters spelled out, fit for a message or a log."""
    return escape_unprintable(text[:most]) + "…" * (len(text) > most)


def escape_unprintable(text: str) -> str:
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def head_length(most: int) -> int:
    """How much of a text cut to `most` comes from its start. The end, which has the verdict, gets more."""
    return most * 2 // 5


def join_truncated(start: str, end: str, omitted: str) -> str:
    return f"{start}\n\n... [OUTPUT TRUNCATED: {omitted} omitted] ...\n\n{end}"


def cut_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    first = head_length(most)
    return join_truncated(text[:first], text[first - most :], f"{len(text) - most:,} characters")


def replace_surrogates(text: str) -> str:
    """Without the lone surrogates that stand for a name's or a file's bytes that are not UTF-8."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
