"""One lock for each session, under which its environment is made, replaced and ended."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis

from hermes_tasks.store.connection import Store

LOCK_SECONDS = 5
RENEW_SECONDS = 1


class SessionLocks:
    def __init__(self, store: Store) -> None:
        self._store = store
        # A worker's own threads queue here, so only a contest between workers ever asks Redis twice.
        self._turns: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def holding(self, session: str, *, wait: bool = True) -> Iterator[bool]:
        """Gives False if it is taken and was not to be waited for."""
        with self._guard:
            turn = self._turns.setdefault(session, threading.Semaphore())
        if not turn.acquire(wait):
            yield False
            return
        try:
            with self._store.commands() as commands:
                name = self._store.key("lock", session)
                lock = commands.lock(name, LOCK_SECONDS, sleep=0.02, thread_local=False)
                is_held = lock.acquire(blocking=wait)
            if is_held:
                with _renewed(lock):
                    yield True
            else:
                yield False
        finally:
            turn.release()


@contextmanager
def _renewed(lock: Any) -> Iterator[None]:
    """If it is lost all the same, each write that was made under it is still checked against the lease."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(redis.RedisError, OSError):
                lock.reacquire()

    threading.Thread(target=renew, name="lock-renewal", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with suppress(redis.RedisError, OSError):
            lock.release()
