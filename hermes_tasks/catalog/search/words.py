"""Splits queries and tool descriptions into search terms."""

import re
import threading
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from Stemmer import Stemmer

MAX_WORD_LENGTH = 64
# Scripts that do not separate words with spaces: Thai, Lao, Burmese, Khmer, kana and Chinese. Korean is
# included because it joins particles to words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff"
    "\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# `\w` leaves out the vowel signs of Indic scripts.
_WORD = re.compile(f"(?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_CONTRACTION = re.compile(r"(?<=\w)['\u2019](?:s|t|d|m|re|ve|ll)\b")
_CAMEL_CASE_BOUNDARY = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z][A-Za-z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[A-Za-z]{3})(?=[0-9])"
)
_STOP_WORDS = """
    a about also am an and any are as at be been being both but by can could did do does doing don during
    each for from had has have having he hello her here hey hi him his how i if in into is it its just may
    me might must my need no not of on only or other our own please same shall she should so some such than
    thanks that the their them then there these they this those through to too us very want was we were what
    when where which while who whom why will with would you your
"""
_IGNORED = frozenset(_STOP_WORDS.split())
_STEMMER = Stemmer("english", 0)
_STEMMER_LOCK = threading.Lock()


def document_terms(text: str) -> Iterator[str]:
    """Yield the terms to index: those of `query_terms`, and single characters for one-character queries."""
    yield from query_terms(text)
    for run in UNSPACED_RUN.findall(_strip_accents(text)):
        if len(run) > 1:
            yield from run


def query_terms(text: str) -> Iterator[str]:
    """Yield the stem of each word, and character bigrams for scripts that have no spaces."""
    text = _strip_accents(text)
    for word in _WORD.findall(_CONTRACTION.sub("", text)):
        yield from _word_terms(word[:MAX_WORD_LENGTH])
    for run in UNSPACED_RUN.findall(text):
        yield from (run[start : start + 2] for start in range(max(len(run) - 1, 1)))


def split_identifier(name: str) -> str:
    """Put spaces between the words of an identifier: `getUser_id` becomes `get User id`."""
    return _CAMEL_CASE_BOUNDARY.sub(" ", re.sub(r"[_.-]+", " ", name)).strip()


def normalize_name(name: str) -> str:
    """Remove case and punctuation, so that `readFile`, `read_file` and `Read file` are equal."""
    return re.sub(r"[\W_]+", "", _strip_accents(name).casefold())


def _strip_accents(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))


@lru_cache(maxsize=32_768)
def _word_terms(word: str) -> tuple[str, ...]:
    parts = _CAMEL_CASE_BOUNDARY.split(word)
    if len(parts) > 1:
        # Keep the whole word too, so that `github` finds `GitHub`.
        parts = [*(it for it in parts if not it.isdigit()), word]
    with _STEMMER_LOCK:
        return tuple(_STEMMER.stemWord(it) for it in map(str.casefold, parts) if it not in _IGNORED)
