"""Sends a process's large values to Redis one at a time.

Redis runs all the scripts that have arrived before it replies to any. Many large ones at once would hold up
every worker's heartbeat, and take all of this client's connections.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LARGE_CHARS = 1024 * 1024
WAIT_SECONDS = 30
"""After that a write goes ahead, so that the timeouts of an outage do not add up."""
_turn = threading.Lock()


@contextmanager
def turn_to_write(text: str) -> Iterator[None]:
    turn = _turn
    is_held = len(text) > LARGE_CHARS and turn.acquire(timeout=WAIT_SECONDS)
    try:
        yield
    finally:
        if is_held:
            turn.release()


def _renew() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_renew)
