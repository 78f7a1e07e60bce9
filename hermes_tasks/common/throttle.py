"""Keeps a repeating failure from flooding the log."""

import threading
import time
from collections.abc import Hashable

REPEAT_INTERVAL = 60
MAX_KEYS = 100


class Throttle:
    """Allows each key once a minute, and at most `MAX_KEYS` different keys in that time."""

    def __init__(self) -> None:
        self._allowed_at: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def allows(self, key: Hashable) -> bool:
        now = time.monotonic()
        with self._lock:
            recent = {it: at for it, at in self._allowed_at.items() if now - at < REPEAT_INTERVAL}
            is_allowed = key not in recent and len(recent) < MAX_KEYS
            self._allowed_at = recent | {key: now} if is_allowed else recent
            return is_allowed
