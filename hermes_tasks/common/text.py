"""Shortens and cleans text for messages, logs and results."""

import difflib
import re
from collections.abc import Iterable

_SURROGATE = re.compile("[\ud800-\udfff]")


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid word, or lists all of them if none is close."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(wrong[:100].lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def shorten(text: str, max_chars: int = 100) -> str:
    """Return the start of `text` on one line, with control characters escaped, for a message or a log."""
    ellipsis = "…" if len(text) > max_chars else ""
    return escape_unprintable(text[:max_chars]) + ellipsis


def escape_unprintable(text: str) -> str:
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def head_length(max_chars: int) -> int:
    """Return how much of a truncated text comes from its start. The end has the outcome, so it gets more."""
    return max_chars * 2 // 5


def join_truncated(start: str, end: str, omitted: str) -> str:
    return f"{start}\n\n... [OUTPUT TRUNCATED: {omitted} omitted] ...\n\n{end}"


def cut_middle(text: str, max_chars: int) -> str:
    """Return `text`, with its middle replaced by a marker if it is longer than `max_chars`."""
    if len(text) <= max_chars:
        return text
    first = head_length(max_chars)
    return join_truncated(text[:first], text[first - max_chars :], f"{len(text) - max_chars:,} characters")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which stand for bytes that are not UTF-8, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
