"""Sends a process's large values to Redis one at a time.

Redis runs all the scripts that have arrived before it replies to any. Many large ones at once would hold up
every worker's heartbeat, and take all of this client's connections.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LARGE_WRITE_CHARS = 1024 * 1024
SLOT_TIMEOUT = 30
"""After that a write goes ahead, so that the timeouts of an outage do not add up."""
_slot = threading.Lock()


@contextmanager
def large_write_slot(text: str) -> Iterator[None]:
    slot = _slot
    is_held = len(text) > LARGE_WRITE_CHARS and slot.acquire(timeout=SLOT_TIMEOUT)
    try:
        yield
    finally:
        if is_held:
            slot.release()


def _reset_slot() -> None:
    global _slot
    _slot = threading.Lock()


os.register_at_fork(after_in_child=_reset_slot)
