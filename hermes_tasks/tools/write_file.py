"""The `write_file` tool."""

from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.payload import Payload
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import run_in_child
from hermes_tasks.tools import files, lint, planning
from hermes_tasks.tools.contents import WHOLE_FILE
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import CROSS_PROFILE, path


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    name, content = arguments["path"], arguments["content"]
    measure, what = partial(planning.bytes_needed_to_write, content), "Nothing was changed: this edit"
    needed = run_in_child(measure, context.cancel_scope, what, is_small=content.size <= files.SMALL_BYTES)
    has_masks = needed is WHOLE_FILE
    with files.edit_lock(context):
        loaded = files.load(context, {name: needed})
        old, size = loaded.files[name], content.size + loaded.contents.size
        if content:
            context.partial_reads.check(name, old.target, old.size)
        # A mask can expand to a secret of any length, so content with masks never counts as small.
        is_small = size <= files.SMALL_BYTES and not has_masks
        plan, unmasked = files.run_planner(
            context, partial(planning.plan_write, loaded, content), size, is_small=is_small
        )
        content = content if unmasked is None else unmasked
        replaces_data = lint.is_data(name) and old.size > 0
        report = _check_data(context, name, content, old.target) if replaces_data else None
        committed = files.commit(context, plan, unchanged=[old] if has_masks else [], overwrites=True)
    context.notices.extend(plan.notices)
    value = {
        "bytes_written": plan.contents.size,
        "dirs_created": committed.dirs_created,
        "lint": report or lint.check(name, content, context.cancel_scope),
        "resolved_path": old.target,
        "files_modified": [old.target],
    }
    if committed.had_changed:
        value["_warning"] = (
            f"{name} had changed since this session last read or wrote it, and this write replaced that "
            "change. Check whether it has to be made again."
        )
    return value


def _check_data(context: ToolContext, name: str, content: Payload, target: str) -> lint.Report:
    """Return the syntax report, or fail the call if broken content would replace a valid data file."""
    report, is_broken = lint.check_or_raise(name, content, context.cancel_scope)
    if is_broken and _has_valid_data(context, name):
        message = (
            f"The content does not parse, so the file was left as it is: {report['output']}. "
            "If that is intended, use patch or the terminal."
        )
        raise CallFailedError("tool_failed", message, value={"resolved_path": target})
    return report


def _has_valid_data(context: ToolContext, name: str) -> bool:
    """Return whether the file holds valid data. A file that cannot be checked is assumed to."""
    data = files.load(context, {name: lint.MAX_BYTES + 1}).contents
    is_blank = not any(map(bytes.strip, data.chunks()))
    return not is_blank and lint.check_or_raise(name, data, context.cancel_scope).report["status"] != "error"


WRITE_FILE = Tool(
    "write_file",
    "Write a whole text file, creating its folders. An existing file keeps its mode and its line endings. "
    "To change part of a file, use patch.",
    parameters(
        "path",
        "content",
        path=path("The file, absolute or relative to the session's directory."),
        content=parameter("string", "All of its text."),
        cross_profile=CROSS_PROFILE,
    ),
    _run,
    payload_parameters=("content",),
    failure_value={"bytes_written": 0, "dirs_created": False},
    helper_signature="write_file(path, content) -> {bytes_written, lint}",
)
