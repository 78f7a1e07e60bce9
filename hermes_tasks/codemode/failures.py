"""Builds the errors and notices for a `run_code` program that fails."""

import re
from typing import Literal

from hermes_tasks.config.profiles import CodeMode
from hermes_tasks.model.arguments import MIB
from hermes_tasks.model.result import CallFailedError, Message

_MISSING_FEATURE = re.compile(
    r"(setTimeout|setInterval|fetch|require|process|window|Buffer|Deno) is not defined|could not load"
)
_ONLY_TOOLS = "There are no timers, network, files or imports: use the tools in `api`."


class _Thrown(Message):
    """A value that the program threw, as the engine describes it."""

    name: str | None = None
    message: str
    line: int | None = None


class ProgramFailure(_Thrown):
    """The error that ended a program."""

    error: Literal["syntax_error", "program_error"]


class UnhandledRejection(_Thrown):
    """The first rejection that nothing awaited or caught, and how many there were."""

    count: int


def program_error(failure: ProgramFailure, code: str) -> CallFailedError:
    fields, summary = _describe(failure, code, "The program failed")
    return CallFailedError("tool_failed", summary, value={"error": failure.error, **fields})


def describe_unhandled(first: UnhandledRejection, code: str) -> str:
    which = "A promise that nothing awaited has failed"
    if first.count > 1:
        which = f"{first.count:,} promises that nothing awaited have failed, the first"
    return f"{which} with {_describe(first, code, 'a value')[1]}"


def _describe(thrown: _Thrown, code: str, default_name: str) -> tuple[dict[str, object], str]:
    """Return the fields of a thrown value for the result, and a sentence that summarises them."""
    line = thrown.line and min(thrown.line, len(code.splitlines()))
    message = f"{thrown.message}. {_ONLY_TOOLS}" if _MISSING_FEATURE.match(thrown.message) else thrown.message
    fields = _Thrown(name=thrown.name, message=message, line=line).model_dump(exclude_none=True)
    where = f" in line {line}" if line else ""
    return fields, f"{thrown.name or default_name}{where}: {message}"


def limit_error(limit: str, limits: CodeMode) -> CallFailedError:
    """Return the error for a program that exceeded the named limit, with advice for the model."""
    what = {
        "source": f"{limits.max_source_bytes:,} bytes of source. Have tools fetch its data",
        "cpu": f"{limits.cpu_seconds:g} s of computing. Look for an endless loop, or do less",
        "wall": f"{limits.timeout:g} s. Make its calls side by side, or split the work",
        "memory": f"{limits.max_memory_bytes / MIB:g} MiB of memory. Keep less at once",
        "stack": f"{limits.max_stack_bytes // 1024:,} KiB of stack. Recurse less, or use a loop",
        "calls": f"{limits.max_tool_calls:,} tool calls. Do more with each call, or split the work",
    }
    return custom_limit_error(limit, f"The program is past its limit of {what[limit]}.")


def custom_limit_error(limit: str, message: str) -> CallFailedError:
    value = {"error": "limit_exceeded", "limit": limit, "message": message}
    return CallFailedError("limit_exceeded", message, value=value, limit=limit)
