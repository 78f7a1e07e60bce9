"""Giving the quotes in new text the style that the file has where the model's old text matched."""

import re
from collections.abc import Iterator

from hermes_tasks.tools.patching.document import STRAIGHT_QUOTES

_QUOTE = re.compile(f"['\"{''.join(map(chr, STRAIGHT_QUOTES))}]")
QuoteRole = tuple[str, str]


def restyle_quotes(actual: str, old: str, new: str) -> str:
    """`new`, with each quote as `actual` has it wherever `old` uses it in the same way."""
    styles = _styles(actual, old)
    return _QUOTE.sub(lambda quote: styles.get(_quote_role(quote), quote[0]), new)


def straightening_table(actual: str, old: str) -> dict[int, str]:
    """For other lines too, which may be code: typographic quotes are taken out of them, but never put in."""
    return {ord(given): found for (given, _), found in _styles(actual, old).items() if found.isascii()}


def _styles(actual: str, old: str) -> dict[QuoteRole, str]:
    found: dict[QuoteRole, set[str]] = {}
    for use, quote in zip(_quote_roles(old), _QUOTE.findall(actual), strict=True):
        found.setdefault(use, set()).add(quote)
    return {use: quotes.pop() for use, quotes in found.items() if len(quotes) == 1}


def _quote_roles(text: str) -> Iterator[QuoteRole]:
    return map(_quote_role, _QUOTE.finditer(text))


def _quote_role(quote: re.Match[str]) -> QuoteRole:
    """The character, and for a straight one its role, since it stands for several typographic ones."""
    before, after = (
        quote.string[quote.start() - 1 : quote.start()],
        quote.string[quote.end() : quote.end() + 1],
    )
    if not quote[0].isascii():
        return quote[0], ""
    if before in "([{=" or before.isspace():
        return quote[0], "opening"
    return quote[0], "apostrophe" if after.isalnum() else "closing"
