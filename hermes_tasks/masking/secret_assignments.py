"""Finds secrets by the name or option that they are assigned to, as in `export STRIPE_KEY=...`.

These rules apply to the audit, approval requests and logs. They are not applied to results, because they
would change too much of the files that a model reads.
"""

import re
from collections.abc import Callable, Iterator

from hermes_tasks.masking.secret_index import Span

_MIN_VALUE_CHARS = 4
_IN_NAMES = "key|token|secret|pa[st]|pw|auth|cred"
_CUE = re.compile(f"{_IN_NAMES}|bearer|cookie|curl|mysql|mariadb|mongo|redis|login|-stdin|sudo|identified")
_NAME = rf"(?<![\w.-])(?=[\w.-]{{0,80}}?(?i:{_IN_NAMES}))(?P<name>[\w.-]{{2,80}}+)"
_SIGN = r"(?P<sign>[ \t]{0,40}(?:[:?]?=>?|:)[ \t]{0,40})(?![=:])"
_QUOTED = r"""(?P<quote>"{3}|'{3}|\\?["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n]))++)"""
_VALUE = rf"""(?:[$bfru]?{_QUOTED}|(?P<bare>(?:\\[^"'\n]|[^\s"'`;&|<>()\\])++))"""
_SAME_COMMAND = r"[^\n;&|]{0,300}?"
_BY_NAME = [
    re.compile(it)
    for it in (
        # NAME=value, "name": "value", environ["NAME"] = "value", name: str = "value"
        rf"""{_NAME}(?:\\?["'])?\]?(?:: ?str)?{_SIGN}{_VALUE}""",
        rf"""(?=--){_NAME}(?:[ \t]+|["'], ?(?=["']))(?!-){_VALUE}""",
        rf"""(?i:setdefault|putenv|setenv|setProperty|add_?header)\(["']{_NAME}["'], ?(?=["']){_VALUE}""",
        rf"\b(?:set|setenv|setx|ENV|config)(?: --?\w{{1,20}}){{0,3}} (?:\S{{1,200}}:)?{_NAME} {_VALUE}",
    )
]
_BY_POSITION = [
    (name, re.compile(it))
    for name, it in (
        ("authorization", r"""(?i:authorization)\W{1,8}[A-Za-z-]{3,20} (?P<bare>[^\s"'`;&|<>()\\]++)"""),
        ("authorization", r"\bBearer (?P<bare>(?=[\w.~+/=-]{0,200}\d)[\w.~+/=-]{8,}+)"),
        ("cookie", r"""(?i:["']cookie): ?(?P<quoted>[^"'\n]++)"""),
        ("password", rf"""\bcurl {_SAME_COMMAND}(?:-u ?|--(?:proxy-)?user )["']?[^\s:]{{0,200}}:{_VALUE}"""),
        ("password", rf"\b(?:mysql|mariadb)[a-z-]{{0,10}}\b{_SAME_COMMAND} -p{_VALUE}"),
        ("password", rf"\b(?:sshpass|login|mongo(?:sh|dump|restore)?)\b{_SAME_COMMAND} -p ?{_VALUE}"),
        ("password", rf"\bredis-cli\b{_SAME_COMMAND} -a {_VALUE}"),
        (
            "password",
            rf"\b(?:echo|printf) (?:-n |%s )?{_VALUE}[\"']? ?\|{_SAME_COMMAND}(?:-stdin|with-token|sudo -S)",
        ),
        ("password", rf"(?i:\bpassword|identified by) (?='){_VALUE}"),
    )
]
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(token|secret|passw(or)?d|passphrase|(api|access|secret|private)key)|pass|pwd|pw|auth|pat|credentials?"
    r"|authorization"
)
_KINDS_OF_KEY = {"api", "access", "private", "secret", "signing", "encryption", "license", "master", "app"}
_ABOUT_A_SECRET = re.compile(
    r"file|path|dir|name|ids?|ur[il]|type|length|size|count|limit|stdin|env|sock|method|mode|host|user|ttl"
)
_NO_VALUE = re.compile(r"(?i)true|false|none|null|(bearer|basic|token|digest)( .*)?|%\w+%")
_PATH = re.compile(r"(~|\.{1,2})?/[\w./-]*")
_EXPANSION = re.compile(r"\$[({]|`|^\$\w+$|^\{.*\}$|\{[a-z_]+\}")
_IDENTIFIER = re.compile(r"[A-Za-z_]+([.\[][\w.]*)+|[a-z]+(_[a-z]+)+|[A-Z]+(_[A-Z]+)+")
_ENDS_THERE = re.compile(r"""[ \t]*+(?:[\r\n"'#]|\\["'n]|\Z)""")
_COULD_BE_CODE = re.compile(r"[\s;&|<>()]")


def find_assigned_secrets(text: str) -> Iterator[Span]:
    """Yield the span of each value that a command or a program assigns to a secret-looking name."""
    if not _CUE.search(text.lower()):
        return
    for pattern in _BY_NAME:
        position = 0
        while found := pattern.search(text, position):
            # A quoted value may contain further assignments, as in --key "API_KEY=..."
            position = found.end("name") if found["quoted"] else found.end()
            if (span := _value_span(found)) and _is_named_secret(found["name"], text[slice(*span)]):
                position = span[1]
                yield *span, _mask_name(found["name"])
    for name, pattern in _BY_POSITION:
        yield from ((*span, name) for it in pattern.finditer(text) if (span := _value_span(it)))


def make_approval_finder(arguments: object) -> Callable[[str], Iterator[Span]]:
    """Return a function like `find_assigned_secrets` that also knows fields such as `{"password": ...}`.

    An approver must see everything that a call does. The function therefore skips a value that could be code,
    or that also appears in a field without a secret-looking name.
    """
    fields = list(_string_fields(arguments))
    named = {value: name for name, value in fields if _is_named_secret(name, value) and _is_literal(value)}
    for name, value in fields:
        if value in named and not _is_named_secret(name, value):
            del named[value]

    def find(text: str) -> Iterator[Span]:
        spans = [(0, len(text), _mask_name(named[text]))] if text in named else find_assigned_secrets(text)
        return (it for it in spans if not _COULD_BE_CODE.search(text, it[0], it[1]))

    return find


def _string_fields(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON value, with the nearest key above it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, it) for it in value):
            yield from _string_fields(item, key)


def _value_span(found: re.Match[str]) -> tuple[int, int] | None:
    """Return the span of the assigned value, or None if it is an expression or the start of a sentence."""
    parts = found.groupdict()
    if parts.get("quoted"):
        return found.span("quoted") if _is_literal(parts["quoted"]) else None
    (start, end), value = found.span("bare"), parts["bare"].rstrip(",}")
    if not _is_literal(value) or value.startswith(("$", "{")) or _is_code(found):
        return None
    is_shell = parts.get("sign", "=") == "=" and value == parts["bare"]
    if not is_shell and not _looks_random(value):
        ends_there = value != parts["bare"] or _ENDS_THERE.match(found.string, end)
        if _IDENTIFIER.fullmatch(value) or not ends_there:
            return None
    return start, start + len(value)


def _is_code(found: re.Match[str]) -> bool:
    """Return whether an unquoted value is a call, a subscript, or the line number in `test_token.py:12`."""
    is_line = found.groupdict().get("sign") == ":" and found["bare"][0].isdigit() and "." in found["name"]
    return is_line or found.string.startswith("(", found.end("bare")) or found["bare"].endswith("[")


def _is_literal(value: str) -> bool:
    is_path = _PATH.fullmatch(value) and not (_looks_random(value) and value != value.lower())
    return len(value) >= _MIN_VALUE_CHARS and not (
        is_path or _NO_VALUE.fullmatch(value) or _EXPANSION.search(value)
    )


def _is_named_secret(name: str, value: str) -> bool:
    words = [it.lower() for it in _WORD.findall(name[-80:])]
    if not words or _ABOUT_A_SECRET.fullmatch(words[-1]) or value == name or "public" in words:
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    # "key" alone is not enough: most keys in a program are dictionary keys and sort keys.
    is_key = any(it.endswith("key") for it in words)
    return is_key and (name.isupper() or not _KINDS_OF_KEY.isdisjoint(words) or _looks_random(value))


def _looks_random(value: str) -> bool:
    return len(value) >= 8 and len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", value)) >= 2


def _mask_name(name: str) -> str:
    return re.sub(r"\W", "_", name.strip("-.")[-80:])
