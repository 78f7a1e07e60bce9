"""Runs a function in a daemon thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Start `work` in a daemon thread, and return a future for its result.

    Use this for work that may never end. An executor's threads would keep the process from exiting.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            # An operator's hook may call `sys.exit`, which must not end the thread that waits for it.
            outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
