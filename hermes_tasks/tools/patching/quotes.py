"""Makes the quotes in new text match the file's style (straight or typographic) after a fuzzy match."""

import re
from collections.abc import Iterator

from hermes_tasks.tools.patching.document import STRAIGHT_QUOTES

_QUOTE = re.compile(f"['\"{''.join(map(chr, STRAIGHT_QUOTES))}]")
QuoteRole = tuple[str, str]


def restyle_quotes(actual: str, old: str, new: str) -> str:
    """Return `new` with each quote replaced by the one that `actual` has where `old` has that quote."""
    styles = _styles(actual, old)
    return _QUOTE.sub(lambda quote: styles.get(_quote_role(quote), quote[0]), new)


def straightening_table(actual: str, old: str) -> dict[int, str]:
    """Return a `str.translate` table for added lines. They may be code, so it only straightens quotes."""
    return {ord(given): found for (given, _), found in _styles(actual, old).items() if found.isascii()}


def _styles(actual: str, old: str) -> dict[QuoteRole, str]:
    """Map each kind of quote in `old` to its counterpart in `actual`, where that is always the same."""
    found: dict[QuoteRole, set[str]] = {}
    for use, quote in zip(_quote_roles(old), _QUOTE.findall(actual), strict=True):
        found.setdefault(use, set()).add(quote)
    return {use: quotes.pop() for use, quotes in found.items() if len(quotes) == 1}


def _quote_roles(text: str) -> Iterator[QuoteRole]:
    return map(_quote_role, _QUOTE.finditer(text))


def _quote_role(quote: re.Match[str]) -> QuoteRole:
    """Return the quote and, for a straight one, its role, since it can stand for several typographic ones."""
    before, after = (
        quote.string[quote.start() - 1 : quote.start()],
        quote.string[quote.end() : quote.end() + 1],
    )
    if not quote[0].isascii():
        return quote[0], ""
    if before in "([{=" or before.isspace():
        return quote[0], "opening"
    return quote[0], "apostrophe" if after.isalnum() else "closing"
