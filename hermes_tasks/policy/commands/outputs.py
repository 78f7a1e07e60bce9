"""Predicts a command's output, with markers for the parts that cannot be known without running it."""

import re
from collections.abc import Callable

from hermes_tasks.policy.commands.command import (
    DOWNLOADED,
    GENERATED,
    MANY,
    ONE_PROCESS,
    OUR_PROCESS,
    UNKNOWN,
    ExpandedCommand,
    extract_markers,
)
from hermes_tasks.policy.commands.table import ProgramSpec

_ONE_LINE = re.compile(r"-n? ?1( |$)")


def predict_output(
    command: ExpandedCommand, program: ProgramSpec, read_files: Callable[[list[str]], str]
) -> str:
    arguments = " ".join(command.arguments)
    if program.decodes and program.decodes.search(arguments):
        return GENERATED + extract_markers(command.stdin)
    if program.finds_one and program.finds_one.search(arguments):
        return ONE_PROCESS
    if program.lists and program.lists.search(arguments):
        return MANY
    match command.program:
        case "echo" | "printf":
            words = command.after_options()
            is_format = command.program == "printf" and len(words) > 1 and "%" in words[0]
            return ("\n".join(words[1:]) if is_format else " ".join(words)).replace("\\n", "\n")
        case "[" | "test" | "true" | "false" | ":":
            return ""
        case "which" | "type" if command.program == "which" or command.option_values("-p", "-P"):
            return " ".join(command.operands)
        case "cat" if command.operands not in ([], ["-"]):
            return read_files(command.operands)
        case "cat" | "tee":
            return command.stdin
    is_one = command.program == "wc" or (command.program in ("head", "tail") and _ONE_LINE.match(arguments))
    marks = (DOWNLOADED, OUR_PROCESS) if is_one else (DOWNLOADED, OUR_PROCESS, MANY)
    return next((it for it in marks if it in command.stdin), UNKNOWN)
