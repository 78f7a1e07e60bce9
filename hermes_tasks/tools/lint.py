"""Checks the syntax of written files, for the formats that can be parsed without running them."""

import ast
import json
import os
import re
import tomllib
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import yaml

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.inline import checkpoint
from hermes_tasks.offload.jobs import ChildFailedError, ChildLimits, run_in_child
from hermes_tasks.tools.contents import EditPlan

Report = dict[str, str]
MAX_BYTES = 1024 * 1024
MAX_YAML_BYTES = 128 * 1024  # its parser takes seconds for a megabyte
CHECK_TIMEOUT = 15
"""Seconds for one check, including the wait for a child process. A whole patch gets twice as long."""
_OUT_OF_TIME = "There was no time left for the check."
_LIMITS = ChildLimits(cpu_seconds=5)
_MAX_YAML_DEPTH = 100
_NAME = "<written file>"
_TEMPLATE_TAG = re.compile(r"(?<!\$)\{\{|\{[%#]|<%|\$\{(?!\{)")
# Each of these patterns matches strings first, so that the content of a string is left alone.
_STRING = r'("(?:[^"\\]++|\\.)*+"?)'
_JSON_COMMENT = re.compile(rf"{_STRING}|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.S)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])", re.S)
warnings.filterwarnings("ignore", module=_NAME)


def _parse_yaml(data: bytes) -> None:
    """Parse YAML as events only, so that unknown tags are accepted and aliases are not expanded."""
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        checkpoint()
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_YAML_DEPTH:
            raise RecursionError


class _Format(NamedTuple):
    """How to check one type of file."""

    parse: Callable[[bytes], object]
    inline_bytes: int
    """Up to this size, even a worst-case file is safe to parse in the worker itself."""
    max_bytes: int = MAX_BYTES


class LintResult(NamedTuple):
    report: Report
    is_broken_data: bool = False
    """Whether it is a data file that is invalid in every common dialect. See `_is_broken_data`."""


_YAML = _Format(_parse_yaml, 4 * 1024, MAX_YAML_BYTES)
_FORMATS = {
    # Python's parser backtracks and holds the GIL throughout, so no size is known to be harmless.
    ".py": _Format(lambda data: ast.parse(data, _NAME), 0),
    # Memory grows with the square of a key's length.
    ".toml": _Format(lambda data: tomllib.loads(data.decode("utf-8-sig")), 2 * 1024),
    ".json": _Format(lambda data: json.loads(data, parse_int=str), 64 * 1024),
    ".yaml": _YAML,
    ".yml": _YAML,
}


def is_data(path: str) -> bool:
    """Return whether the path names a JSON, YAML or TOML file."""
    return _extension(path) in _FORMATS.keys() - {".py"}


def check(path: str, data: Payload, cancel_scope: CancelScope) -> Report:
    """Return a syntax report. A check that times out or is cancelled is reported as skipped."""
    left = cancel_scope.remaining()
    try:
        # Use at most half of the call's remaining time, so that its result still arrives in time.
        with cancel_scope.child(
            CHECK_TIMEOUT if left is None else min(CHECK_TIMEOUT, left / 2)
        ) as timeout_scope:
            return check_or_raise(path, data, timeout_scope).report
    except ChildFailedError as error:
        return _skipped(error.message)
    except CallFailedError:
        return _skipped(_OUT_OF_TIME)


def check_or_raise(path: str, data: Payload, cancel_scope: CancelScope) -> LintResult:
    """Like `check`, but raise instead of skipping when no child process is available in time.

    The result therefore depends only on the data, and not on the worker's load.
    """
    if report := _reason_to_skip(path, data.size):
        return LintResult(report)
    work, is_small = partial(_check_content, path, data), data.size <= _FORMATS[_extension(path)].inline_bytes
    try:
        return run_in_child(work, cancel_scope, "The check", _LIMITS, is_small=is_small)
    except ChildFailedError as error:
        if error.cause == "start":
            raise
        return LintResult(_skipped(error.message))


def check_written(plan: EditPlan, cancel_scope: CancelScope) -> dict[str, Report]:
    """Return a report for each file that a plan has written."""
    reports = {}
    with cancel_scope.child(2 * CHECK_TIMEOUT) as timeout_scope:
        for path, span in plan.written.items():
            if skipped := _reason_to_skip(path, len(span)):
                reports[path] = skipped
            elif timeout_scope.reason:
                reports[path] = _skipped(_OUT_OF_TIME)
            else:
                data = Payload(plan.contents.read(span.start, len(span)))
                reports[path] = check(path, data, timeout_scope)
    return reports


def _reason_to_skip(path: str, size: int) -> Report | None:
    if _extension(path) not in _FORMATS:
        return _skipped("There is no check for this type of file.")
    if size > _FORMATS[_extension(path)].max_bytes:
        return _skipped("The file is too large to check.")
    return None


def _skipped(message: str) -> Report:
    return {"status": "skipped", "message": message}


def _check_content(path: str, content: Payload) -> LintResult:
    report = _lint(path, data := content.read())
    return LintResult(
        report, report["status"] == "error" and _is_broken_data(path, data.decode(errors="replace"))
    )


def _is_broken_data(path: str, text: str) -> bool:
    """Return whether text that failed to parse is a data file that no common dialect would accept.

    The dialects are templates, and JSON with comments or trailing commas.
    """
    if not is_data(path) or not text.strip() or _TEMPLATE_TAG.search(text):
        return False
    if _extension(path) != ".json":
        return True
    plain = _TRAILING_COMMA.sub(r"\1", _JSON_COMMENT.sub(r"\1 ", text))
    return _lint(path, plain.encode())["status"] == "error"


def _lint(path: str, data: bytes) -> Report:
    try:
        _FORMATS[_extension(path)].parse(data)
    except (RecursionError, MemoryError):  # Python's parser raises MemoryError for deep nesting
        return _skipped("The file is too complex, or nested too deeply, to check.")
    except SyntaxError as error:
        return {
            "status": "error",
            "output": f"{type(error).__name__}: {shorten(error.msg, 400)} (line {error.lineno})",
        }
    except yaml.MarkedYAMLError as error:  # str(error) quotes part of a line, which may be a secret
        mark = error.problem_mark or error.context_mark
        location = f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        return {"status": "error", "output": shorten(cause, 400) + location}
    except (ValueError, yaml.YAMLError) as error:
        return {"status": "error", "output": shorten(" ".join(str(error).split()), 400)}
    return {"status": "ok", "output": ""}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()
