"""The types that describe a check and its outcome."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

STRANDED_FIX = "Start a worker that reaches the files, or give them up with `hermes-tasks delete SESSION`."


class CheckResult(NamedTuple):
    """One line of `doctor`'s report. The runner sets `check` to the name of the check that produced it."""

    status: Literal["ok", "warning", "fault"]
    message: str
    fix: str | None = None
    check: str = ""


class Check(NamedTuple):
    """A named function that yields findings."""

    name: str
    run: Callable[[], Iterable[CheckResult]]
    fix: str
    """The advice to give if the function raises or times out."""
    mask: Callable[[str], str] = str
    """Removes secrets from the findings' messages."""
