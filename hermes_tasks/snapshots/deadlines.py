"""Puts a time limit on calls that cannot be interrupted, such as system calls on a mount that hangs."""

from collections.abc import Callable
from typing import TypeVar

from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.snapshots.errors import StoreUnavailableError

MAX_ABANDONED_THREADS = 8
TOO_SLOW = "The store did not answer in time"

T = TypeVar("T")


class DeadlineRunner:
    """Runs each function in a thread of its own, and abandons the thread if it takes too long.

    While several abandoned threads are still blocked, further calls fail at once, which bounds their memory.
    """

    def __init__(self) -> None:
        self._abandoned: set[object] = set()

    def run(self, function: Callable[[], T], timeout: float) -> T:
        """Return the function's result, or raise `StoreUnavailableError` after `timeout` seconds."""
        if len(self._abandoned) >= MAX_ABANDONED_THREADS:
            raise StoreUnavailableError(TOO_SLOW)
        future = run_in_thread("store-request", function)
        try:
            future.exception(timeout)
        except TimeoutError:
            self._abandoned.add(future)
            future.add_done_callback(self._abandoned.discard)
            raise StoreUnavailableError(TOO_SLOW) from None
        return future.result()
