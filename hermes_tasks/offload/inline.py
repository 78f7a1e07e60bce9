"""Runs small work on the caller's thread, which saves the few milliseconds that a fork takes.

There is one slot for such work. Under the GIL this costs no throughput, and it keeps many small jobs from
starving the worker's other threads. Only one job of each session queues for the slot, so a session with many
jobs delays others no more than a session with one.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from hermes_tasks.common.cancellation import CancelScope

T = TypeVar("T")
MAX_CPU_SECONDS = 0.025
_SLOT_TIMEOUT = 15
"""It is long because the slot is held only briefly, so waiting for it is faster than waiting for a child."""
_CANCEL_POLL_INTERVAL = 0.25
_MAX_TINY_CPU_SECONDS = 0.005
_BARRED_SECONDS = 10
_FREE_OVERRUNS = 2
_slot = threading.Lock()
_session_locks: "WeakValueDictionary[str, threading.Lock]" = WeakValueDictionary()
_session_locks_guard = threading.Lock()
_barred_until: dict[str, float] = {}
"""For each session whose inline work has overrun lately, the time until which it must use child processes."""
_running = threading.local()


class NotInlineError(BaseException):
    """The work must run in a child process instead.

    It is not an `Exception`, so the work cannot swallow it.
    """


def run(work: Callable[[], T], cancel_scope: CancelScope) -> T:
    """Run `work` on this thread, holding the slot, and return its result.

    Raise `NotInlineError` if the work or its session is too slow, or if a cancel or a timeout ends the wait.
    """
    root_session = cancel_scope.root_session
    if _is_barred(root_session):
        raise NotInlineError
    with hold_slot(cancel_scope, _SLOT_TIMEOUT) as has_slot:
        # An earlier job of the session may have overrun meanwhile.
        if not has_slot or _is_barred(root_session):
            raise NotInlineError
        _running.deadline = time.thread_time() + MAX_CPU_SECONDS
        try:
            return work()
        finally:
            if time.thread_time() > _running.deadline:
                _record_overrun(root_session)
            _running.deadline = math.inf


def run_tiny(work: Callable[[], T]) -> T:
    """Run very small work without waiting for the slot, under a shorter limit on CPU time."""
    _running.deadline = time.thread_time() + _MAX_TINY_CPU_SECONDS
    try:
        return work()
    finally:
        _running.deadline = math.inf


@contextmanager
def hold_slot(cancel_scope: CancelScope, timeout: float = math.inf) -> Iterator[bool]:
    """Wait for the slot, and yield whether it was acquired. A cancel or the timeout ends the wait."""
    deadline = time.monotonic() + timeout
    with _session_locks_guard:
        session_lock = _session_locks.setdefault(cancel_scope.root_session, threading.Lock())
    with ExitStack() as held:
        for lock in (session_lock, _slot):
            if not (has_lock := _acquire(lock, cancel_scope, deadline)):
                held.close()
                break
            held.callback(lock.release)
        yield has_lock


def checkpoint() -> None:
    """Raise `NotInlineError` if inline work has used up its CPU time. Long loops must call this.

    The caller then runs the work again in a child process, where this function does nothing.
    """
    deadline = getattr(_running, "deadline", math.inf)
    if deadline != math.inf and time.thread_time() > deadline:
        raise NotInlineError


def _acquire(lock: threading.Lock, cancel_scope: CancelScope, deadline: float) -> bool:
    while not lock.acquire(timeout=_CANCEL_POLL_INTERVAL):
        if cancel_scope.reason or time.monotonic() > deadline:
            return False
    return True


def _is_barred(root_session: str) -> bool:
    return _barred_until.get(root_session, 0) > time.monotonic()


def _record_overrun(root_session: str) -> None:
    """Extend a session's bar by `_BARRED_SECONDS`.

    The bar starts in the past, so the first overruns are free. An occasional long script must not slow all of
    a session's calls.
    """
    forgotten = time.monotonic() - _FREE_OVERRUNS * _BARRED_SECONDS
    for name in [name for name, until in _barred_until.items() if until < forgotten]:
        del _barred_until[name]
    _barred_until[root_session] = _barred_until.get(root_session, forgotten) + _BARRED_SECONDS
