"""What a check says."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

STRANDED_FIX = "Start a worker that reaches the files, or give them up with `hermes-tasks delete SESSION`."


class Finding(NamedTuple):
    status: Literal["ok", "warning", "fault"]
    message: str
    fix: str | None = None
    check: str = ""


class Check(NamedTuple):
    name: str
    run: Callable[[], Iterable[Finding]]
    fix: str
    """For when it raises, or does not end."""
    mask: Callable[[str], str] = str
