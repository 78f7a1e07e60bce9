"""Stops a program from overwriting a file of which it has read only a part.

A program that calls `read_file`, edits the text and calls `write_file` would otherwise lose the rest.
"""

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.contents import LoadedFile
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.read_result import ReadResult


def record(context: ToolContext, result: ReadResult, *, wants_all: bool) -> None:
    """Remember whether a read left out part of its file. `wants_all` is false for deliberate paging."""
    # Store a hash, because the guest could send a path of any length.
    version = hash((result.target, result.value["file_size"]))
    if result.has_cut_lines:
        context.partly_read[version] = "cut"
    elif result.value["truncated"] and wants_all:
        context.partly_read.setdefault(version, "unfinished")
    elif not result.value["truncated"] and context.partly_read.get(version) == "unfinished":
        context.partly_read.pop(version, None)


def check(context: ToolContext, name: str, file: LoadedFile) -> None:
    """Raise `CallFailedError` if the program has read only part of this version of the file."""
    if state := context.partly_read.get(hash((file.target, file.size))):
        advice = "open the file directly" if state == "cut" else "read on until `truncated` is false"
        message = (
            f"Nothing was written: this program has read only part of {name}, so the rest would be lost. "
            f"Use patch, or {advice}. To replace the file anyway, first write it empty."
        )
        raise CallFailedError("tool_failed", message, value={"resolved_path": file.target})
