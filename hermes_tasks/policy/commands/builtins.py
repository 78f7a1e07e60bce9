"""Simulates the effect of shell builtins on variables."""

import re

from hermes_tasks.policy.commands.command import UNKNOWN, extract_markers
from hermes_tasks.policy.commands.syntax import DECLARATIONS
from hermes_tasks.policy.commands.variables import FIELD_BREAK, Variables


def run_builtin(words: list[str], stdin: str, variables: Variables, *, is_in_loop: bool) -> None:
    changes: dict[str, list[str]] = {}
    match words:
        case ["read" | "mapfile" | "readarray" | "getopts", *names]:
            changes = {it: [extract_markers(stdin) or UNKNOWN] for it in names if it.isidentifier()}
        case ["printf", "-v", name, *_]:
            changes = {name: [UNKNOWN]}
        case ["unset", *names]:
            # Unsetting one element leaves the rest of an array unknown.
            for name, has_index, _ in (it.partition("[") for it in names):
                changes[name] = [UNKNOWN] if has_index else []
        case ["set", first, *_] if not first.startswith(("-", "+")):
            changes = {"@": [FIELD_BREAK.join(words[1:])]}
        case ["set", *arguments] if "--" in arguments:
            changes = {"@": [FIELD_BREAK.join(arguments[arguments.index("--") + 1 :])]}
        case ["shift", *given]:
            count = UNKNOWN if is_in_loop else "".join(given) or "1"
            changes = {"@": [_shift(it, count) for it in variables.get("@")]}
        case [declaration, *arguments] if declaration in DECLARATIONS:  # as in `export "A=b"`
            changes = {name: [value] for name, sign, value in (it.partition("=") for it in arguments) if sign}
    for name, values in changes.items():
        variables.set(name, values)


def _shift(parameters: str, count: str) -> str:
    if not re.fullmatch("[0-9]", count):
        return UNKNOWN + extract_markers(parameters)
    return FIELD_BREAK.join(parameters.split(FIELD_BREAK)[int(count) :]) or extract_markers(parameters)
