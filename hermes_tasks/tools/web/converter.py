"""Converts a page's bytes to text. Only the child process that runs `convert` imports the libraries."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import join_truncated, replace_surrogates
from hermes_tasks.masking.masker import Masker

LIBRARIES = ("charset_normalizer", "trafilatura")
_MAX_TITLE_CHARS = 500
_ESCAPE = re.compile(r"\\(?=[^a-zA-Z0-9\s])")
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Browsers decode these encodings as their supersets, and pages rely on that.
_SUPERSETS = {"iso8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}


class Page(NamedTuple):
    """A converted page as it is cached: complete and not yet masked."""

    title: Payload
    content: Payload
    was_html: bool


class Excerpt(NamedTuple):
    """A page as a model sees it: masked, and shortened if necessary."""

    title: str
    content: str
    is_cut: bool


def convert(body: Payload, charset: str | None, url: str, is_html: bool) -> Page:
    text = _decode(body.read(), charset)
    title, content = _to_markdown(text, url) if is_html else ("", text)
    if is_html and not content.strip():
        content = ""
    return Page(
        Payload(replace_surrogates(title).encode()), Payload(replace_surrogates(content).encode()), is_html
    )


def excerpt(page: Page, limit: int, *, mask: Masker) -> Excerpt:
    """Return the masked page, without its middle if it is over `limit` characters."""
    text = _masked_markdown(page.content.text(), mask) if page.was_html else mask(page.content.text())
    if is_cut := len(text) > limit:
        head = limit * 3 // 4
        text = join_truncated(text[:head], text[head - limit :], f"{len(text) - limit:,} characters")
    return Excerpt(mask(page.title.text())[:_MAX_TITLE_CHARS], text, is_cut)


def _masked_markdown(text: str, mask: Masker) -> str:
    r"""Mask Markdown. Escapes such as `a\_b` can hide a secret, so a line that holds one is unescaped."""
    plain = _ESCAPE.sub("", text)
    versions = zip(*(it.split("\n") for it in (text, plain, mask(plain))), strict=True)
    return mask("\n".join(line if bare == masked else masked for line, bare, masked in versions))


def _decode(body: bytes, charset: str | None) -> str:
    marked = next((name for mark, name in _BOMS.items() if body.startswith(mark)), None)
    for label in filter(None, (marked, charset, None if body.isascii() else "utf-8")):
        with suppress(LookupError, ValueError):
            return body.decode(_superset_encoding(label))
    import charset_normalizer

    # charset_normalizer uses an encoding that the page declares before it guesses.
    guess = charset_normalizer.from_bytes(body).best()
    return body.decode(_superset_encoding(guess.encoding) if guess else "utf-8", "replace")


def _superset_encoding(label: str) -> str:
    return _SUPERSETS.get(codecs.lookup(label).name, label)


def _to_markdown(html: str, url: str) -> tuple[str, str]:
    import trafilatura

    # trafilatura does not recognise a fragment as HTML, so wrap it and try again.
    tree = trafilatura.load_html(html)
    if tree is None:
        tree = trafilatura.load_html(f"<html><body>{html}</body></html>")
    if tree is None:
        return "", ""
    title = " ".join((tree.findtext(".//title") or "").split())
    content = trafilatura.extract(tree, url, output_format="markdown", include_links=True, favor_recall=True)
    return title, content or trafilatura.html2txt(tree)
