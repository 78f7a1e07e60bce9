"""The `read_file` tool."""

from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.offload.jobs import MIB, ChildLimits
from hermes_tasks.tools import files, partial_reads, window
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import path

_BYTES_PER_CHARACTER = 4
_DEFAULT_LINES = 500


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    output, room = context.profile.tool_output, context.profile.file_read_max_chars
    offset, limit = max(1, arguments["offset"]), min(arguments["limit"], output.max_lines)
    asked = window.Asked(arguments["path"], offset, limit, output.max_line_length, room, context.nested)
    request = {
        "path": asked.path,
        "offset": offset,
        "limit": limit,
        "line_bytes": (asked.widest + 2) * _BYTES_PER_CHARACTER,
        "total_bytes": room * _BYTES_PER_CHARACTER,
        "fence": context.fence,
    }
    answer = context.request("read", request, files.Answer).body
    shown = run_with_masker(
        context,
        partial(window.present, answer, asked),
        "Reading these lines",
        ChildLimits(answer_bytes=MIB + 3 * room * _BYTES_PER_CHARACTER),
        is_small=answer.size <= files.SMALL_BYTES,
    )
    context.notices.extend(shown.notices)
    if context.nested:
        partial_reads.note(context, shown, wants_all=offset == 1 and arguments["limit"] >= _DEFAULT_LINES)
    return shown.value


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
    failure=window.NOTHING,
    helper="read_file(path, offset=1, limit=500) -> {text, content (numbered), total_lines, truncated}",
)
