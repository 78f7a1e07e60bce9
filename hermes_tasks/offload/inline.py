"""Runs small work on the caller's thread, which saves the few milliseconds of a fork.

One thread at a time does so, which costs nothing under the GIL and keeps many small jobs from adding up.
Only one job of each session stands in line, so a session's many jobs delay others no more than one does.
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
"""Turns are short and a slow session gets few, so waiting for a turn beats waiting for a child."""
_CANCEL_POLL_INTERVAL = 0.25
_MAX_TINY_CPU_SECONDS = 0.005
_BARRED_SECONDS = 10
_FREE_OVERRUNS = 2
_slot = threading.Lock()
_session_locks: "WeakValueDictionary[str, threading.Lock]" = WeakValueDictionary()
_session_locks_guard = threading.Lock()
_barred_until: dict[str, float] = {}
"""The sessions whose small work has lately proved slow. Each overrun moves the time on, from the past."""
_running = threading.local()


class NotInlineError(BaseException):
    """The work needs a child process after all. It is no `Exception`, so that the work does not catch it."""


def run(work: Callable[[], T], cancel_scope: CancelScope) -> T:
    """Raises `NotInlineError` if the work is slow, or if a cancel or `_SLOT_TIMEOUT` ends its wait."""
    owner = cancel_scope.root_session
    if _is_barred(owner):
        raise NotInlineError
    with hold_slot(cancel_scope, _SLOT_TIMEOUT) as has_slot:
        if not has_slot or _is_barred(owner):  # by one of its jobs that went first
            raise NotInlineError
        _running.deadline = time.thread_time() + MAX_CPU_SECONDS
        try:
            return work()
        finally:
            if time.thread_time() > _running.deadline:
                _record_overrun(owner)
            _running.deadline = math.inf


def run_tiny(work: Callable[[], T]) -> T:
    """Runs tiny work without a turn, for about as long as the rest of a call takes."""
    _running.deadline = time.thread_time() + _MAX_TINY_CPU_SECONDS
    try:
        return work()
    finally:
        _running.deadline = math.inf


@contextmanager
def hold_slot(cancel_scope: CancelScope, timeout: float = math.inf) -> Iterator[bool]:
    """Waits for the turn, and yields whether it has it. A cancel or the timeout ends the wait without it."""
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
    """Stops inline work that has had its time, which then starts again in a child. Long loops call it."""
    deadline = getattr(_running, "deadline", math.inf)
    if deadline != math.inf and time.thread_time() > deadline:
        raise NotInlineError


def _acquire(lock: threading.Lock, cancel_scope: CancelScope, deadline: float) -> bool:
    while not lock.acquire(timeout=_CANCEL_POLL_INTERVAL):
        if cancel_scope.reason or time.monotonic() > deadline:
            return False
    return True


def _is_barred(owner: str) -> bool:
    return _barred_until.get(owner, 0) > time.monotonic()


def _record_overrun(owner: str) -> None:
    """A long script now and then must not make all of a session's calls slower, so the first few are free."""
    forgotten = time.monotonic() - _FREE_OVERRUNS * _BARRED_SECONDS
    for name in [name for name, until in _barred_until.items() if until < forgotten]:
        del _barred_until[name]
    _barred_until[owner] = _barred_until.get(owner, forgotten) + _BARRED_SECONDS
