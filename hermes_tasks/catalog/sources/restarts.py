"""Decides when a source that has failed may be started again."""

import math
from collections import deque

MAX_RESTARTS = 3
RESTART_WINDOW = 300
"""A process is restarted at most `MAX_RESTARTS` times in this many seconds."""
RETRY_DELAY = 2
"""Seconds to wait after a failure during startup."""


class RestartLimiter:
    """Keeps a source that fails repeatedly from restarting in a tight loop.

    Times are those of `time.monotonic`. The class is not thread-safe; `Source` uses it under its own lock.
    """

    def __init__(self, *, is_process: bool) -> None:
        # Reconnecting to a remote server is cheap, so only processes have a limit on restarts.
        self._is_process = is_process
        self._restarts: deque[float] = deque(maxlen=MAX_RESTARTS)
        self._not_before = -math.inf

    def may_start(self, now: float) -> bool:
        return now >= self._not_before

    def record_restart(self, now: float) -> None:
        self._restarts.append(now)

    def record_failure(self, now: float, *, during_startup: bool) -> bool:
        """Delay the next start as needed. Return True if the limit on restarts has been reached."""
        self._not_before = now + RETRY_DELAY if during_startup else now
        if not self._is_process or len(self._restarts) < MAX_RESTARTS:
            return False
        window_end = self._restarts[0] + RESTART_WINDOW
        if window_end <= self._not_before:
            return False
        self._not_before = window_end
        return True

    def reset(self) -> None:
        self._restarts.clear()
        self._not_before = -math.inf
