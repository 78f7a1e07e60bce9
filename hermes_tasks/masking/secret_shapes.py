"""The formats of secret that can be recognised without knowing the value, such as API keys and JWTs."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hermes_tasks.masking import private_keys
from hermes_tasks.masking.placeholders import (
    is_dummy_or_name,
    is_dummy_token,
    is_example_jwt,
    is_placeholder_password,
)


class SecretShape(NamedTuple):
    """One format of secret, and how to find it."""

    name: str
    cues: list[str]
    """Fixed strings. A text that has none of them is not searched for this shape."""
    find: Callable[[str], Iterator[tuple[int, int]]]
    """Yields the start and end of each secret in a text."""
    unfinished: re.Pattern[str]
    """Matches at the end of a text. Its group `secret` may be the start of a secret."""


def _make_finder(
    whole: re.Pattern[str], is_harmless: Callable[[re.Match[str]], bool]
) -> Callable[[str], Iterator[tuple[int, int]]]:
    """Return a function that yields the group `secret` of each match that is not `is_harmless`."""
    return lambda text: (it.span("secret") for it in whole.finditer(text) if not is_harmless(it))


def _token_shape(
    name: str,
    prefixes: str,
    body: str,
    alphabet: str = r"\w-",
    is_harmless: Callable[[re.Match[str]], bool] = lambda it: is_dummy_or_name(it["body"]),
) -> SecretShape:
    """Return the shape of a token that is one of the space-separated `prefixes`, followed by `body`."""
    # The lookbehind follows the prefix, so that the regex engine can skip ahead to a prefix.
    start = "|".join(rf"{it}(?<![\w-]{it})" for it in map(re.escape, prefixes.split()))
    return SecretShape(
        name,
        prefixes.split(),
        _make_finder(re.compile(rf"(?P<secret>(?:{start})(?P<body>{body}))", re.ASCII), is_harmless),
        re.compile(rf"(?P<secret>(?:{start})[{alphabet}]*+)\Z", re.ASCII),
    )


_USER = r"://(?P<user>[^\s:/\"']{0,200}+):"
_PASSWORD, _AFTER_AN_AT = r"[^\s/@\"']{0,500}+", r"[^\s/@\"'?,:;|)<]{0,200}+"
_PORT = r"\d{1,5}[?#,;)|]"
_DIGEST_OR_VERSION = r"sha\d{3}:|v?\d+\.\d+(?:\.\d+)?+(?![.\w-])"
SHAPES = [
    _token_shape("api_key", "sk-", r"(?=[\w-]{0,100}[A-Z0-9])[\w-]{20,}"),
    _token_shape("github_token", "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", r"\w{20,}"),
    _token_shape("gitlab_token", "glpat-", r"[\w-]{20,}"),
    _token_shape("slack_token", "xoxb- xoxp- xoxa- xoxr- xoxs- xapp-", r"[\w-]{10,}"),
    _token_shape(
        "aws_key", "AKIA ASIA", r"(?![A-Z]{17})[A-Z0-9]{16,}", "A-Z0-9", lambda it: is_dummy_token(it["body"])
    ),
    _token_shape("google_key", "AIza ya29.", r"[\w-]{30,}"),
    _token_shape("stripe_key", "sk_live_ sk_test_ rk_live_", r"\w{16,}"),
    _token_shape("token", "hf_ npm_ gsk_ xai- pplx- tvly-", r"[A-Za-z0-9]{30,}"),
    _token_shape("pypi_token", "pypi-AgE", r"[\w-]{30,}"),
    _token_shape(
        "jwt",
        "eyJ",
        r"[\w-]{5,2000}+\.(?P<payload>eyJ[\w-]*+)\.[\w-]++",
        r"\w.-",
        lambda it: is_example_jwt(it["payload"]),
    ),
    SecretShape(
        "password",
        ["://"],
        _make_finder(
            re.compile(
                rf"{_USER}(?!{_PORT})(?P<secret>{_PASSWORD}(?:@{_AFTER_AN_AT}(?=@)){{0,3}}+)"
                rf"@(?!{_DIGEST_OR_VERSION})"
            ),
            lambda it: len(it["secret"]) < 3 or is_placeholder_password(it["secret"], it["user"]),
        ),
        re.compile(rf"{_USER}(?P<secret>{_PASSWORD}(?:@{_AFTER_AN_AT}){{0,4}}+)\Z"),
    ),
    SecretShape("private_key", [private_keys.CUE], private_keys.find_key_lines, private_keys.UNFINISHED),
]
