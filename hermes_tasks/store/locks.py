"""One lock for each session, under which its environment is made, replaced and ended."""

import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import Store

CONTEST_SECONDS = 0.02


class SessionLocks:
    def __init__(self, store: Store) -> None:
        self._store = store
        # A worker's own threads queue here, so only a contest between workers ever asks Redis twice.
        self._turns: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def hold(self, session: str, *, wait: bool = True) -> Iterator[bool]:
        """Gives False if it is taken and was not to be waited for."""
        with self._guard:
            turn = self._turns.setdefault(session, threading.Semaphore())
        if not turn.acquire(wait):
            yield False
            return
        try:
            name, token = self._store.key("lock", session), secrets.token_hex(16)
            while (
                not (is_held := self._store.run("acquire_lock", name, token, int(TIMINGS.lock * 1000)))
                and wait
            ):
                time.sleep(CONTEST_SECONDS)
            if is_held:
                with self._renewed(name, token):
                    yield True
            else:
                yield False
        finally:
            turn.release()

    @contextmanager
    def _renewed(self, name: str, token: str) -> Iterator[None]:
        """If it is lost all the same, each write made under it is still checked against the lease."""
        done = threading.Event()

        def keep_for(seconds: float) -> None:
            with suppress(BrokerUnavailableError):
                self._store.run("renew_lock", name, token, int(seconds * 1000))

        def renew() -> None:
            while not done.wait(TIMINGS.lock_renewal_interval):
                keep_for(TIMINGS.lock)

        threading.Thread(target=renew, name="lock-renewal", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            keep_for(0)
