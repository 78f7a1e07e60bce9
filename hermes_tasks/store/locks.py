"""The lock under which a root session's environment is created, replaced and ended."""

import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import Store

POLL_INTERVAL = 0.02
"""How often a worker tries again for a lock that another worker holds."""


class SessionLocks:
    """One worker's access to the sessions' locks in Redis."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # A worker's own threads wait for each other here, so only a contest between workers polls Redis.
        self._local_locks: weakref.WeakValueDictionary[str, threading.Semaphore] = (
            weakref.WeakValueDictionary()
        )
        self._local_locks_guard = threading.Lock()

    @contextmanager
    def hold(self, session: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold a session's lock, and yield True. Without `wait`, yield False if the lock is taken."""
        with self._local_locks_guard:
            local_lock = self._local_locks.setdefault(session, threading.Semaphore())
        if not local_lock.acquire(wait):
            yield False
            return
        try:
            key, token = self._store.key("lock", session), secrets.token_hex(16)
            if self._acquire(key, token, wait=wait):
                with self._renew_until_exit(key, token):
                    yield True
            else:
                yield False
        finally:
            local_lock.release()

    def _acquire(self, key: str, token: str, *, wait: bool) -> bool:
        while not self._store.run("acquire_lock", lock_key=key, token=token, ttl_ms=int(TIMINGS.lock * 1000)):
            if not wait:
                return False
            time.sleep(POLL_INTERVAL)
        return True

    @contextmanager
    def _renew_until_exit(self, key: str, token: str) -> Iterator[None]:
        """Renew a lock in a thread, and release it on exit.

        An outage can still make the lock expire. Activating, holding and retiring an environment therefore
        check the worker's lease too.
        """
        done = threading.Event()

        def set_ttl(seconds: float) -> None:
            with suppress(BrokerUnavailableError):
                self._store.run("renew_lock", lock_key=key, token=token, ttl_ms=int(seconds * 1000))

        def renew() -> None:
            while not done.wait(TIMINGS.lock_renewal_interval):
                set_ttl(TIMINGS.lock)

        threading.Thread(target=renew, name="lock-renewal", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            set_ttl(0)
