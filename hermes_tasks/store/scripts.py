"""Assembles each Lua script from the files in `lua/`, and passes its arguments by name.

`lua/scripts/` has one file for each script that Python can run, and `lua/lib/` has the functions that they
share. Redis has no `require`, so a script's source is its libraries followed by its own file. The header of
a file says what the file needs:

    ---@uses session_tree, finish
    ---@param call_id string  An optional description.
    ---@param timeout_ms number?
    ---@return What the reply holds.

`@uses` names libraries. Each `@param` becomes a local variable of the script, and a keyword argument of
`Store.run`. These are the types:

    string, number, boolean   A `string` may be given as text or as bytes.
    string?, number?          None or an empty string arrives as nil.
    string[]                  A list of strings.
    {a, b}[]                  A list of tuples. Each arrives as a table with the string fields `a` and `b`.

The names never travel. Values go to Redis by position, each as an argument of its own, so that a large one
is neither copied nor encoded.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.formats import FORMAT

CAUGHT_ERRORS_MARKER = "@caught"
"""The first item of a reply that also has the errors which a script caught, and then its real reply."""

_ALWAYS_INCLUDED = ("lib/keys", "lib/isolation", "lib/common")
_PREAMBLE_LINES = 2
_USES = re.compile(r"^---@uses (.+)", re.MULTILINE)
_PARAMETER = re.compile(r"^---@param (\w+) (?:\{([\w, ]+)\}\[\]|(\S+))", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^ *--.*", re.MULTILINE)
_FUNCTION = re.compile(r"^(local function \w+\(.*?^end\n)", re.MULTILINE | re.DOTALL)
_LUA_EXPRESSIONS = {
    "string": "{argument}",
    "string?": "{argument} ~= '' and {argument} or nil",
    "number": "tonumber({argument})",
    "number?": "tonumber({argument})",
    "boolean": "{argument} == '1'",
}


class Script:
    """A script's complete source, and the order in which it expects its arguments."""

    def __init__(self, name: str, source: str, parameters: "_Parameters") -> None:
        self.name = name
        self.source = source
        self.digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        self._lists = parameters.lists
        self._scalar_names = list(parameters.scalars)
        self._names = {*parameters.scalars, *parameters.lists}
        kinds = list(parameters.scalars.values())
        self._optional_positions = [index for index, kind in enumerate(kinds) if kind.endswith("?")]
        self._boolean_positions = [index for index, kind in enumerate(kinds) if kind == "boolean"]

    def order_arguments(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Return the values in the order of ARGV. Raise `TypeError` for a missing or unknown name."""
        if arguments.keys() != self._names:
            missing, unknown = sorted(self._names - arguments.keys()), sorted(arguments.keys() - self._names)
            raise TypeError(f"Wrong arguments for {self.name}.lua: missing {missing}, unknown {unknown}")
        values = [arguments[name] for name in self._scalar_names]
        for index in self._optional_positions:
            if values[index] is None:
                values[index] = ""
        for index in self._boolean_positions:
            values[index] = 1 if values[index] else 0
        for name, fields in self._lists.items():
            items = list(arguments[name])
            values.append(len(items))
            if not fields:
                values += items
                continue
            for item in items:
                if len(item) != len(fields):
                    raise TypeError(f"Each item of {name} for {self.name}.lua must have the fields {fields}")
                values += item
        return values


class _Parameters(NamedTuple):
    scalars: dict[str, str]
    """Each name's type."""
    lists: dict[str, list[str]]
    """Each name's fields, of which a list of strings has none."""


@cache
def load_script(name: str, is_full: bool) -> Script:
    """Assemble `lua/scripts/<name>.lua`.

    A Redis that is past its `maxmemory` refuses an ordinary script before running it. With `is_full`, the
    script is flagged as one that may run anyway, and itself refuses only new work.
    """
    *libraries, body = (_read_code(file) for file in list_files(name))
    parameters = _parse_parameters(name)
    timings = ", ".join(f"{timing} = {round(seconds * 1000)}" for timing, seconds in asdict(TIMINGS).items())
    main = f"local reply = (function() {_declare_parameters(parameters)}{body}end)()\n"
    # Nothing here may add a line between the files, or `add_file_names` would miscount.
    source = "".join(
        [
            "#!lua flags=allow-oom\n" if is_full else "#!lua\n",
            f"local FORMAT, IS_FULL, TIMINGS_MS = {FORMAT}, {str(is_full).lower()}, {{{timings}}}\n",
            *_drop_unused_functions(libraries, main),
            main,
            "if #caught_errors == 0 then return reply end\n",
            f"return {{'{CAUGHT_ERRORS_MARKER}', caught_errors, reply or false}}",
        ]
    )
    return Script(name, source, parameters)


def add_file_names(name: str, message: str) -> str:
    """Replace the line numbers in a script's error message with the file and line that each refers to."""

    def locate(found: re.Match[str]) -> str:
        line = int(found[1]) - _PREAMBLE_LINES
        for file in list_files(name):
            length = _read_file(file).count("\n")
            if line <= length:
                return f"{file}.lua:{line}"
            line -= length
        return found[0]

    return re.sub(r"@?user_script:(\d+)", locate, re.sub(r" script: \w+, on", ", at", message))


def list_files(name: str) -> list[str]:
    """Return the files that make up a script, in order, as paths under `lua/` without their suffix."""
    list_support = ["lib/arguments"] if _parse_parameters(name).lists else []
    return list(dict.fromkeys([*_ALWAYS_INCLUDED, *list_support, *_resolve_uses(f"scripts/{name}")]))


@cache
def _resolve_uses(file: str) -> tuple[str, ...]:
    """Return the libraries that a file uses, directly or not, and then the file itself."""
    used = [name.strip() for line in _USES.findall(_read_file(file)) for name in line.split(",")]
    return (*chain.from_iterable(_resolve_uses(f"lib/{name}") for name in used), file)


def _drop_unused_functions(libraries: list[str], main: str) -> list[str]:
    """Return the libraries' code, with empty lines in place of the functions that `main` never reaches.

    Lua allows a script only 200 local names, and each function takes one.
    """
    used, kept = set(re.findall(r"\w+", main)), []
    # A function can be used only after its definition, so one pass from the end finds them all.
    for name, code, words in reversed(list(chain.from_iterable(map(_split_functions, libraries)))):
        if name and name not in used:
            kept.append("\n" * code.count("\n"))
        else:
            kept.append(code)
            used |= words
    return kept[::-1]


@cache
def _split_functions(library: str) -> list[tuple[str, str, frozenset[str]]]:
    """Return the name, code and words of each function, and of the code between them, which has no name."""
    pieces = []
    for index, code in enumerate(_FUNCTION.split(library)):
        words = re.findall(r"\w+", code)
        pieces.append((words[2] if index % 2 else "", code, frozenset(words)))
    return pieces


def _parse_parameters(name: str) -> _Parameters:
    parameters = _Parameters({}, {})
    for parameter, fields, kind in _PARAMETER.findall(_read_file(f"scripts/{name}")):
        if fields or kind == "string[]":
            parameters.lists[parameter] = re.findall(r"\w+", fields)
        elif kind in _LUA_EXPRESSIONS:
            parameters.scalars[parameter] = kind
        else:
            raise ValueError(f"The parameter {parameter} of the script {name} has the unknown type {kind}")
    return parameters


def _declare_parameters(parameters: _Parameters) -> str:
    """Return Lua that reads each parameter from ARGV into a local variable, all on one line."""
    first_position = 2  # ARGV[1] is the namespace
    statements = [
        f"local {name} = " + _LUA_EXPRESSIONS[kind].format(argument=f"ARGV[{position}]")
        for position, (name, kind) in enumerate(parameters.scalars.items(), first_position)
    ]
    if parameters.lists:
        statements.append(f"local read_list = list_reader({first_position + len(parameters.scalars)})")
    for name, fields in parameters.lists.items():
        field_names = "{" + ", ".join(map(repr, fields)) + "}" if fields else ""
        statements.append(f"local {name} = read_list({field_names})")
    return "".join(f"{statement}; " for statement in statements)


@cache
def _read_code(file: str) -> str:
    """Return a file with its comment lines emptied, because Redis keeps each script's source in memory."""
    return _COMMENT_LINE.sub("", _read_file(file))


@cache
def _read_file(file: str) -> str:
    return (files(__package__) / "lua" / f"{file}.lua").read_text(encoding="utf-8")
