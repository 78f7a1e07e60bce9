"""Waiting for code that cannot be interrupted, without hanging on it."""

from collections.abc import Callable
from typing import TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread

T = TypeVar("T")


def patiently(work: Callable[[], T], seconds: float, cancel_scope: CancelScope) -> T:
    """Raises what it raises, or `TimeoutError` after `seconds` or a cancel. It is then left to itself."""
    outcome = run_in_thread("policy", work)
    with cancel_scope.child(seconds) as limit:
        limit.wait(outcome)
    return outcome.result(0)
