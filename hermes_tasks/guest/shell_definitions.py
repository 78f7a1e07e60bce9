"""Parses and restores a shell's functions and aliases, and the unexported variables that they use.

`Definitions` maps a kind and a name, such as `(FUNCTION, b"greet")`, to the bash code that defines it.
"""

from __future__ import annotations

import os
import re
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    Definitions = dict[tuple[int, bytes], bytes]

# The kinds, in the order in which they are restored. Aliases come last, or they would be expanded a second
# time in function bodies.
FUNCTION, VARIABLE, OPTION, ALIAS = range(4)
MAX_BYTES = 2 * 1024 * 1024
INTERNAL_PREFIX = b"__hermes_"

_FUNCTION_START = re.compile(rb"^(?:function )?(\S+) \(\) \n\{ \n", re.M)
_FUNCTION_ATTRIBUTES = re.compile(rb"\ndeclare -f(\w+) (\S+)\n\Z")
_ALIAS = re.compile(rb"^alias (?:-- )?([^=\s]+)=((?:'[^']*'|\\')+)$", re.M)
_VALUE = rb"""(?: "[^"\\]*(?:\\.[^"\\]*)*" | \$'[^'\\]*(?:\\.[^'\\]*)*' | '[^']*' | \\. | [^\n"'\\] )*"""
_VARIABLE = re.compile(rb"^declare\ -(\S+)\ (\w+)(=%s)?$" % _VALUE, re.M | re.S | re.X)
_LAYOUT = re.compile(rb"[\s;]+")
_EXTENDED_PATTERN = re.compile(rb"[?*+@!]\(")
# The script that wraps each command relies on these builtins, so functions with these names are dropped.
_RESERVED_FUNCTIONS = (b"builtin", b"exec", b"trap")
_BASH_VARIABLES = re.compile(
    rb"_|BASH\w*|COMP_\w+|COMPREPLY|DIRSTACK|EPOCH\w+|E?UID|FUNC(NAME|NEST)|GLOBIGNORE|GROUPS|HISTCMD|IFS"
    rb"|HOST(NAME|TYPE)|LINENO|(MACH|OS)TYPE|OPT(ARG|ERR|IND)|PIPESTATUS|POSIXLY_CORRECT|PPID|PS4|(OLD)?PWD"
    rb"|S?RANDOM|REPLY|SECONDS|SHELL(OPTS)?|SHLVL|TERM|__hermes_\w+"
)


def parse(aliases: bytes, functions: bytes, variables: bytes, *, all_variables: bool) -> Definitions:
    """Parse the output of `alias -p`, `declare -f` and `declare -p`.

    An unexported variable is kept only if a function or an alias mentions it, or if `all_variables` is set.
    """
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


def drop_imported_functions(definitions: Definitions, variables: dict[str, str]) -> Definitions:
    """Drop the functions that bash has imported from `variables`, unless a command has redefined them."""

    def is_imported(name: bytes, code: bytes) -> bool:
        value = variables.get(f"BASH_FUNC_{os.fsdecode(name)}%%")
        # bash prints a function in a layout of its own.
        return value is not None and _LAYOUT.sub(b"", name + os.fsencode(value)) in _LAYOUT.sub(b"", code)

    return {key: it for key, it in definitions.items() if key[0] != FUNCTION or not is_imported(key[1], it)}


def build_restore_script(definitions: Definitions) -> list[bytes]:
    """Return pieces of bash code to evaluate one by one, so that an error in one does not lose the rest."""
    if not definitions:
        return []
    ordered = sorted(definitions.items())
    # Without extglob, bash cannot parse a function that contains an extended pattern.
    return [
        b"builtin shopt -s extglob",
        *(code for (kind, _), code in ordered if kind == FUNCTION),
        b"builtin shopt -u extglob",
        *(code for (kind, _), code in ordered if kind != FUNCTION),
    ]


@lru_cache(maxsize=4)
def _parse_code(aliases: bytes, functions: bytes) -> tuple[Definitions, set[bytes], bool]:
    """Return the aliases and functions, the words in them, and whether they need extglob.

    The result is cached, because most commands change neither aliases nor functions.
    """
    found = {
        (ALIAS, name): b"builtin alias -- %s=%s" % (name, text) for name, text in _ALIAS.findall(aliases)
    }
    starts = list(_FUNCTION_START.finditer(functions))
    for start, end in zip(starts, [*(it.start() for it in starts[1:]), len(functions)]):
        code = functions[start.start() : end]
        if start[1] in _RESERVED_FUNCTIONS or INTERNAL_PREFIX in code:
            continue
        if attributes := _FUNCTION_ATTRIBUTES.search(code):
            flags = _drop_readonly_flag(b"f" + attributes[1])
            code = code[: attributes.start()] + b"\nbuiltin declare -%s %s" % (flags, attributes[2])
        found[FUNCTION, start[1]] = code
    text = b"\n".join(found.values())
    return found, _find_words(text), bool(_EXTENDED_PATTERN.search(text))


def _find_words(code: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", code))


def _drop_readonly_flag(flags: bytes) -> bytes:
    """Remove `r` from the flags, so that a later command can source the same file again."""
    return flags.replace(b"r", b"") or b"-"


def _quote_array(value: bytes) -> bytes:
    """Quote an array's value. After `builtin`, bash accepts the parentheses only inside a quoted word."""
    if value.startswith(b"=("):
        return b"='%s'" % value[1:].replace(b"'", b"'\\''")
    return value
