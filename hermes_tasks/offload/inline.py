"""Runs small work on the caller's thread, which saves the few milliseconds of a fork.

One thread at a time does so, which costs nothing under the GIL and keeps many small jobs from adding up.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
CPU_SECONDS = 0.025
_WAIT_SECONDS = 0.1
_BARRED_SECONDS = 10
_turn = threading.Lock()
_barred_until: dict[str, float] = {}
"""The sessions whose small work has lately proved slow."""
_running = threading.local()


class NotInlineError(BaseException):
    """The work needs a child process after all. It is no `Exception`, so that the work does not catch it."""


def run(work: Callable[[], T], owner: str) -> T:
    if _barred_until.get(owner, 0) > time.monotonic() or not _turn.acquire(timeout=_WAIT_SECONDS):
        raise NotInlineError
    _running.deadline = time.thread_time() + CPU_SECONDS
    try:
        return work()
    finally:
        if time.thread_time() > _running.deadline:
            _bar(owner)
        _running.deadline = math.inf
        _turn.release()


def checkpoint() -> None:
    """Stops inline work that has had its time, which then starts again in a child. Long loops call it."""
    deadline = getattr(_running, "deadline", math.inf)
    if deadline != math.inf and time.thread_time() > deadline:
        raise NotInlineError


def _bar(owner: str) -> None:
    now = time.monotonic()
    for name in [name for name, until in _barred_until.items() if until < now]:
        del _barred_until[name]
    _barred_until[owner] = now + _BARRED_SECONDS
