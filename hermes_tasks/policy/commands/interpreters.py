"""Finds the code or script that an interpreter's command line would run."""

import re
from typing import NamedTuple

from hermes_tasks.policy.commands.command import ExpandedCommand
from hermes_tasks.policy.commands.table import ProgramSpec

_SWITCHED_OFF = re.compile(r"^\+[a-zA-Z]*?([oO]?)$")


class InterpreterInput(NamedTuple):
    """What an interpreter such as `sh` or `python` is asked to run."""

    code: list[str]
    """Inline code, from the command line or from standard input."""
    script: str | None
    """The path of a script file."""
    parameters: list[str]
    """The positional parameters of a shell, starting with `$0`."""


def get_interpreter_input(command: ExpandedCommand, program: ProgramSpec) -> InterpreterInput:
    """Parse an interpreter's command line. Options after a script's name belong to the script."""
    words, is_shell = command.arguments, program.language == "shell"
    if is_shell:  # `+x` and `+o` are options too
        words = [_SWITCHED_OFF.sub(r"-x\1", it) for it in words]
    rest = ExpandedCommand(command.program, words, valued=program.valued).after_options()
    own = words if program.wraps else words[: len(words) - len(rest)]
    flags = ExpandedCommand(command.program, own, valued=program.valued).flags
    if program.only_checks.intersection(flags):
        return InterpreterInput([], None, [])
    if given := [flag for flag in program.code if flag in flags and flags[flag] != "-"]:
        code = [flags[flag] if flag in program.valued else "".join(rest[:1]) for flag in given]
        return InterpreterInput(code, None, [] if program.wraps else rest[1:])
    if program.code.intersection(rest[:1]):  # as in `deno eval`
        return InterpreterInput(rest[1:], None, [])
    if program.language == "awk":
        return InterpreterInput(rest[:1], None, [])
    if (is_shell and "-s" in flags) or "-" in own or rest[:1] in ([], ["/dev/stdin"]):
        return InterpreterInput([command.stdin] if command.stdin and "-m" not in flags else [], None, [])
    return InterpreterInput([], None if (is_shell and program.wraps) or "-m" in flags else rest[0], rest)
