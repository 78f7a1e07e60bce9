"""Tells real secrets from placeholders, dummy values and ordinary names that have the same form."""

import base64
import json
import re
from itertools import pairwise
from urllib.parse import unquote

_CREDENTIAL = "passphrase|password|passwd|pass|pwd|pw|secret|token|key"
_DUMMY_WORDS = (
    f"{_CREDENTIAL}|access|admin|another|api|app|auth|bar|baz|changeit|change|data|db|default|demo|dev|dummy|example|"
    "fake|foo|guest|hello|here|hidden|local|mariadb|masked|me|minio|mongodb|mongo|mysql|my|name|new|none|old|"
    "other|payload|placeholder|postgresql|postgres|proxy|qux|rabbitmq|redacted|redis|replace|root|sample|"
    "some|testing|test|the|this|todo|user|value|word|world|wrong|your"
)
_DUMMY_WORD = re.compile(rf"(?i){_DUMMY_WORDS}|changeme|minioadmin")
_DUMMY = re.compile(rf"(?i)(?:{_DUMMY_WORDS}|[-_. ])++(?:1?2?3?4?5?6?)")
_DESCRIPTION = re.compile(
    rf"(?:[a-z]++[-_.])+(?:{_CREDENTIAL}|here)|(?i:your)[A-Z_-][A-Za-z_-]++|(?:[A-Z]++\d?_)+[A-Z]++\d?|__\w+__"
)
_FILLER = re.compile(r"(?i)[x*•….#_?-]+|%(?:\d\$|\[\d\])?[sdvq]|~[as]|\$\d|1234?5?6?|abc(?:123)?|xyz|y{3,}")
_TEMPLATE_BODY = r"[\w.:|$!=?+,@%-]{0,100}+"
_TEMPLATE = re.compile(
    rf"[$#%]{{0,2}}\{{{{1,3}}+{_TEMPLATE_BODY}(?:[\[(]{_TEMPLATE_BODY}[\])])?\}}+|[$%\\]\(\(?+{_TEMPLATE_BODY}\)+s?|<<?+{_TEMPLATE_BODY}>+|`{_TEMPLATE_BODY}`"
    rf"|^[\[(]++{_TEMPLATE_BODY}[\])]+$|%[A-Za-z_]\w{{2,100}}%|&lt;{_TEMPLATE_BODY}&gt;|^@[A-Z_]+@$|^![A-Z_]+!$"
)
_VARIABLE = re.compile(r"(?::|\\?\$(?:env:)?|\+(?=.*\+$))([A-Z_][A-Z\d_]*|[A-Za-z_](?:[A-Za-z_.]|->)*\d?)\+?")
_ENCODED_TEMPLATE = re.compile(r"\$?[<{]+[A-Za-z_ -]+[>}]+")
_DUMMY_MARKER = re.compile(r"(?i)example|placeholder|redacted|x{8}|0{16}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PLAIN_PART = re.compile(r"[A-Za-z]*+\d{0,8}|[a-z\d]{1,5}|[A-Z\d]{1,5}")
_UNPRONOUNCEABLE = re.compile(r"(?i)[^aeiouy]{5}|[jqvwxz][^aeiouyhlnprst]|[^aeioubcdnrs][jqxz]")
_CAMEL_CASE = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]")
_VOWEL = re.compile(r"(?i)[aeiouy]")
_URL_HOST = re.compile(r"(?<=[/@])[\w.:-]{1,300}+(?=[/?]|$)")
_URL_PART = re.compile(r"[A-Za-z\d_-]{16,200}")
_MAX_NAME_CHARS = 200


def is_dummy_word(value: str) -> bool:
    """Return whether `value` is a bare word such as `postgres`, `password` or `changeme`."""
    return bool(_DUMMY_WORD.fullmatch(value))


def is_placeholder_password(password: str, user: str) -> bool:
    """Return whether the password in a URL is a dummy, a template or the name of a variable."""
    if (password == user and re.fullmatch(r"[A-Za-z_-]+\d?", user)) or (user, password) == ("scott", "tiger"):
        return True
    if ("[" in user and "]" in password) or password.startswith(("[^", "([^", "(.", ".*", ".+")):
        return True  # a grammar, as in [user[:password]@]host, or a regular expression
    text = unquote(password)
    if any(it.fullmatch(text.strip("[]")) for it in (_DUMMY, _DESCRIPTION, _FILLER)):
        return True
    if variable := _VARIABLE.fullmatch(password):
        return not _CAMEL_CASE.search(variable[1]) or _is_name(variable[1].replace(">", ""))
    rest, count = _TEMPLATE.subn("", text if _ENCODED_TEMPLATE.fullmatch(text) else password)
    return bool(count and re.fullmatch(r"[-_:.]*+[a-z]*+[-_:.]*+", rest))


def is_dummy_token(body: str) -> bool:
    """Return whether a token is evidently made up. `body` is the part after the token's prefix."""
    return len(body) <= _MAX_NAME_CHARS and (bool(_DUMMY_MARKER.search(body)) or _is_ascending(body))


def is_dummy_or_name(body: str) -> bool:
    return is_dummy_token(body) or (len(body) <= _MAX_NAME_CHARS and _is_name(body))


def looks_random(value: str) -> bool:
    """Return whether `value` contains something other than words and small numbers."""
    if "://" in value:  # a host name may look random, but is not a secret
        parts = _URL_PART.findall(_URL_HOST.sub("", value, count=1))
    else:
        parts = [re.sub(r"[^A-Za-z\d]+", "-", value)[:_MAX_NAME_CHARS]] if len(value) >= 8 else []
    return any(len(it) >= 16 if it.isdigit() else not _is_name(it) for it in parts)


def is_example_jwt(payload: str) -> bool:
    """Return whether a JWT has only example claims, such as `{"some": "payload"}`, and so grants nothing."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(payload + "==")) if len(payload) < 200 else None
    except ValueError:
        return False
    return isinstance(claims, dict) and claims.keys() <= {"some", "hello", "foo", "test", "example", "dummy"}


def _is_ascending(body: str) -> bool:
    """Return whether the characters mostly count upwards, as in `1234567890abcdef`."""
    steps = [ord(second) - ord(first) for first, second in pairwise(body.lower())]
    return steps.count(1) >= 0.65 * len(steps)


def _is_name(body: str) -> bool:
    """Return whether `body` consists mostly of words, as `learn-clustering-lesson-2` does."""
    parts = re.split(r"[-_.]", body)
    if not all(map(_PLAIN_PART.fullmatch, parts)):
        return False
    pieces = _PIECE.findall(body)
    words, letters = list(filter(_is_word, pieces)), len("".join(pieces))
    if _CAMEL_CASE.search(body):  # stricter, because random mixed-case letters form short words by chance
        return sum(len(it) for it in words if not it.isupper()) >= 0.9 * letters
    return bool(words) and len("".join(words)) >= 0.6 * letters


def _is_word(piece: str) -> bool:
    is_sayable = len(piece) <= 5 * len(_VOWEL.findall(piece)) and not _UNPRONOUNCEABLE.search(piece)
    return (3 <= len(piece) <= 15 and is_sayable) or piece in ("By", "Id", "In", "Is", "Of", "On", "To")
