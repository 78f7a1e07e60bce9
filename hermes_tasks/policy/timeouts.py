"""Puts a timeout on code that cannot be interrupted."""

from collections.abc import Callable
from typing import TypeVar

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.threads import run_in_thread

T = TypeVar("T")


def run_with_timeout(work: Callable[[], T], seconds: float, cancel_scope: CancelScope) -> T:
    """Run `work` in a thread, and return its result or raise its exception.

    Raise `TimeoutError` after `seconds` or on cancellation. The thread is then left running.
    """
    future = run_in_thread("policy", work)
    with cancel_scope.child(seconds) as timeout_scope:
        timeout_scope.wait(future)
    return future.result(0)
