"""Wording that many messages share."""

import difflib
from collections.abc import Iterable


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or all of them if none is near."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(wrong[:100].lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def shorten(text: str, most: int = 100) -> str:
    """`text` on one line and with its control characters spelled out, fit for a message or a log."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:most])
    return shown + "…" if len(text) > most else shown
