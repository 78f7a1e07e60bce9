"""Lets a process send only one large value to Redis at a time.

Redis runs all the scripts that have arrived before it replies to any of them. Many large ones at once would
delay every worker's heartbeat, and would occupy all of this client's connections.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LARGE_WRITE_CHARS = 1024 * 1024
SLOT_TIMEOUT = 30
"""After waiting this long a write goes ahead anyway, so that the timeouts in an outage do not add up."""
_slot = threading.Lock()


@contextmanager
def large_write_slot(text: str) -> Iterator[None]:
    """If `text` is large, wait for other large writes to end, and make later ones wait for this block."""
    slot = _slot
    is_held = len(text) > LARGE_WRITE_CHARS and slot.acquire(timeout=SLOT_TIMEOUT)
    try:
        yield
    finally:
        if is_held:
            slot.release()


def _reset_slot() -> None:
    """Replace the lock in a forked child, where the thread that holds it no longer exists."""
    global _slot
    _slot = threading.Lock()


os.register_at_fork(after_in_child=_reset_slot)
