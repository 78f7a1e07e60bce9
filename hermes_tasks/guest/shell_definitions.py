"""A shell's functions and aliases, and the unexported variables that they use.

Each is kept as the bash code that defines it, under its kind and its name.
"""

from __future__ import annotations

import re
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    Definitions = dict[tuple[int, bytes], bytes]

# In the order of restoring. Aliases come last, or they would be expanded again in the bodies of functions.
FUNCTION, VARIABLE, OPTION, ALIAS = range(4)
MAX_BYTES = 2 * 1024 * 1024
INTERNAL_PREFIX = b"__hermes_"

_FUNCTION_START = re.compile(rb"^(?:function )?(\S+) \(\) \n\{ \n", re.M)
_FUNCTION_ATTRIBUTES = re.compile(rb"\ndeclare -f(\w+) (\S+)\n\Z")
_ALIAS = re.compile(rb"^alias (?:-- )?([^=\s]+)=((?:'[^']*'|\\')+)$", re.M)
_VALUE = rb"""(?: "[^"\\]*(?:\\.[^"\\]*)*" | \$'[^'\\]*(?:\\.[^'\\]*)*' | '[^']*' | \\. | [^\n"'\\] )*"""
_VARIABLE = re.compile(rb"^declare\ -(\S+)\ (\w+)(=%s)?$" % _VALUE, re.M | re.S | re.X)
_EXTENDED_PATTERN = re.compile(rb"[?*+@!]\(")
# The script around each command relies on these.
_RESERVED_FUNCTIONS = (b"builtin", b"exec", b"trap")
_BASH_VARIABLES = re.compile(
    rb"_|BASH\w*|COMP_\w+|COMPREPLY|DIRSTACK|EPOCH\w+|E?UID|FUNC(NAME|NEST)|GLOBIGNORE|GROUPS|HISTCMD|IFS"
    rb"|HOST(NAME|TYPE)|LINENO|(MACH|OS)TYPE|OPT(ARG|ERR|IND)|PIPESTATUS|POSIXLY_CORRECT|PPID|PS4|(OLD)?PWD"
    rb"|S?RANDOM|REPLY|SECONDS|SHELL(OPTS)?|SHLVL|TERM|__hermes_\w+"
)


def parse(aliases: bytes, functions: bytes, variables: bytes, *, all_variables: bool) -> Definitions:
    """Reads the output of `alias -p`, `declare -f` and `declare -p`."""
    code, words, needs_extglob = _parse_code(aliases, functions)
    found = dict(code)
    if not (code or all_variables):
        return found
    for flags, name, value in _VARIABLE.findall(variables):
        is_in_environment = b"x" in flags and value[:2] not in (b"", b"=(")
        if name == b"BASHOPTS" and needs_extglob and b"extglob" in value:
            found[OPTION, b"extglob"] = b"builtin shopt -s extglob"
        elif (all_variables or name in words) and not (is_in_environment or _BASH_VARIABLES.fullmatch(name)):
            found[VARIABLE, name] = b"builtin declare -%s %s%s" % (
                _drop_readonly_flag(flags),
                name,
                _quote_array(value),
            )
    return found


def drop_unused_variables(definitions: Definitions) -> Definitions:
    words = _find_words(
        b"\n".join(code for (kind, _), code in definitions.items() if kind in (FUNCTION, ALIAS))
    )
    return {key: code for key, code in definitions.items() if key[0] != VARIABLE or key[1] in words}


def build_restore_script(definitions: Definitions) -> list[bytes]:
    """Returns pieces that are evaluated one by one, so that a fault in one does not lose the others."""
    if not definitions:
        return []
    ordered = sorted(definitions.items())
    # A body with an extended pattern cannot even be parsed without the option.
    return [
        b"builtin shopt -s extglob",
        *(code for (kind, _), code in ordered if kind == FUNCTION),
        b"builtin shopt -u extglob",
        *(code for (kind, _), code in ordered if kind != FUNCTION),
    ]


@lru_cache(maxsize=4)
def _parse_code(aliases: bytes, functions: bytes) -> tuple[Definitions, set[bytes], bool]:
    """Cached, because most commands change none of it."""
    found = {
        (ALIAS, name): b"builtin alias -- %s=%s" % (name, text) for name, text in _ALIAS.findall(aliases)
    }
    starts = list(_FUNCTION_START.finditer(functions))
    for start, end in zip(starts, [*(it.start() for it in starts[1:]), len(functions)]):
        code = functions[start.start() : end]
        if start[1] in _RESERVED_FUNCTIONS or INTERNAL_PREFIX in code:
            continue
        if attributes := _FUNCTION_ATTRIBUTES.search(code):
            code = code[: attributes.start()] + b"\nbuiltin declare -%s %s" % (
                _drop_readonly_flag(b"f" + attributes[1]),
                attributes[2],
            )
        found[FUNCTION, start[1]] = code
    text = b"\n".join(found.values())
    return found, _find_words(text), bool(_EXTENDED_PATTERN.search(text))


def _find_words(code: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", code))


def _drop_readonly_flag(flags: bytes) -> bytes:
    """A file that declares a constant can then be sourced again by a later command."""
    return flags.replace(b"r", b"") or b"-"


def _quote_array(value: bytes) -> bytes:
    """After `builtin`, bash takes an array's parentheses only inside a word."""
    if value.startswith(b"=("):
        return b"='%s'" % value[1:].replace(b"'", b"'\\''")
    return value
