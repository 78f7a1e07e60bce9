"""The `read_file` tool."""

from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.offload.jobs import MIB, ChildLimits
from hermes_tasks.tools import files, read_result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import path

_BYTES_PER_CHARACTER = 4
"""The most that a character takes in UTF-8."""
_DEFAULT_LINES = 500


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    output, max_chars = context.profile.tool_output, context.profile.file_read_max_chars
    offset, limit = max(1, arguments["offset"]), min(arguments["limit"], output.max_lines)
    read_request = read_result.ReadRequest(
        arguments["path"], offset, limit, output.max_line_length, max_chars, context.nested
    )
    request = {
        "path": read_request.path,
        "offset": offset,
        "limit": limit,
        "line_bytes": (read_request.max_line_chars + 2) * _BYTES_PER_CHARACTER,
        "total_bytes": max_chars * _BYTES_PER_CHARACTER,
        "path_rules": context.path_rules,
    }
    reply = context.request("read", request, files.RawReply).body
    result = run_with_masker(
        context,
        partial(read_result.build_result, reply, read_request),
        "Reading these lines",
        ChildLimits(answer_bytes=MIB + 3 * max_chars * _BYTES_PER_CHARACTER),
        is_small=reply.size <= files.SMALL_BYTES,
    )
    context.notices.extend(result.notices)
    if context.nested:
        context.partial_reads.record(
            result.target,
            result.value["file_size"],
            has_cut_lines=result.has_cut_lines,
            is_truncated=result.value["truncated"],
            wants_all=offset == 1 and arguments["limit"] >= _DEFAULT_LINES,
        )
    return result.value


READ_FILE = Tool(
    "read_file",
    "Read a text file. Each line comes back as `number|text`. Page through a long file with `offset`.",
    parameters(
        "path",
        path=path("The file, absolute or relative to the session's directory."),
        offset=parameter("integer", "The first line, counted from 1.", minimum=0, maximum=2**53, default=1),
        limit=parameter("integer", "The most lines to give.", minimum=1, default=_DEFAULT_LINES),
    ),
    _run,
    failure_value=read_result.EMPTY_RESULT,
    helper_signature=(
        "read_file(path, offset=1, limit=500) -> {text, content (numbered), total_lines, truncated}"
    ),
)
