"""The `search_files` tool."""

from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.offload.jobs import MIB, ChildLimits
from hermes_tasks.tools import files, search_result
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import NO_NUL, path

_ALIASES = {"grep": "content", "find": "files"}
_PROGRAM_ROW_CHARS = 700
"""A program gets a full page of results, unless its rows, with their paths, average more than this."""


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    query = {
        **arguments,
        "path": arguments["path"] or ".",
        "target": _ALIASES.get(arguments["target"], arguments["target"]),
        "file_glob": arguments.get("file_glob"),
        "limit": min(arguments["limit"], context.profile.tool_output.max_lines),
        "line_bytes": 4 * (search_result.MAX_ROW_CHARS + 1),
        "path_rules": context.path_rules,
    }
    reply, output = context.request("search", query, files.RawReply).body, context.profile.tool_output
    max_chars = output.max_bytes
    if context.nested:
        max_chars = max(max_chars, output.max_lines * _PROGRAM_ROW_CHARS)
    return run_with_masker(
        context,
        partial(search_result.build_result, reply, query, max_chars),
        "Listing these matches",
        ChildLimits(answer_bytes=MIB + 4 * max_chars),
        is_small=reply.size <= files.SMALL_BYTES,
    )


SEARCH_FILES = Tool(
    "search_files",
    "Search inside files by regular expression, or find files by glob, newest first. Dot files are "
    "included. Binary files and .git are left out, and so are git-ignored files unless a glob names them.",
    parameters(
        "pattern",
        pattern=parameter(
            "string",
            "A regular expression as ripgrep reads it, or for target `files` a glob such as `*.py`.",
            minLength=1,
            maxLength=10_000,
            pattern=NO_NUL,
        ),
        target=parameter("string", "What to match.", enum=["content", "files", *_ALIASES], default="content"),
        path=path("The folder or file to search.", default="."),
        file_glob=path(
            "Only files that match this glob, or with a leading `!` those that do not.", minLength=0
        ),
        limit=parameter("integer", "The most rows to give.", minimum=1, default=50),
        offset=parameter("integer", "Rows to skip.", minimum=0, maximum=2**53, default=0),
        output_mode=parameter(
            "string",
            "Matching lines, the names of their files, or a count for each file.",
            enum=["content", "files_only", "count"],
            default="content",
        ),
        context=parameter("integer", "Lines to show around each match.", minimum=0, maximum=1000, default=0),
    ),
    _run,
    failure_value={"total_count": 0, "matches": [], "truncated": False},
    helper_signature="search_files(pattern, target='content', path='.', file_glob=None, limit=50, offset=0, "
    "output_mode='content', context=0) -> {matches: [{path, line, content}], total_count, truncated}",
)
