"""Waiting for code that cannot be interrupted, without hanging on it."""

from collections.abc import Callable
from typing import TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread

T = TypeVar("T")


def run_with_timeout(work: Callable[[], T], seconds: float, cancel_scope: CancelScope) -> T:
    """Raises what it raises, or `TimeoutError` after `seconds` or a cancel. It is then left to itself."""
    future = run_in_thread("policy", work)
    with cancel_scope.child(seconds) as timeout_scope:
        timeout_scope.wait(future)
    return future.result(0)
