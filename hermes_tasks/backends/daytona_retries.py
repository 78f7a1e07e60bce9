"""Decides which of Daytona's failures are retried, and after how long."""

import time
from collections.abc import Callable
from typing import TypeVar

import daytona
from daytona import v2

# The SDK has no public way to read a Retry-After header.
from daytona.v2._read_retry import retry_after_seconds

from hermes_tasks.backends.retrying import CONNECTION_ATTEMPTS, backoff_seconds, with_retries

BUSY_TIMEOUT: float = 60
T = TypeVar("T")


def retry_read(request: Callable[[], T], attempts: int = CONNECTION_ATTEMPTS) -> T:
    """Run a read-only request. Retry while the service is busy, and try `attempts` times to connect."""
    return with_retries(lambda: _retry_while(_is_busy, request), (daytona.DaytonaConnectionError,), attempts)


def retry_write(request: Callable[[], T]) -> T:
    """Run a request, and retry only after a 429. After any other failure it may have taken effect."""
    return _retry_while(_is_throttled, request)


def _is_throttled(error: v2.DaytonaError) -> bool:
    # LIMIT_EXCEEDED is a quota, which retrying cannot fix.
    return isinstance(error, v2.RateLimitError) and error.code != "LIMIT_EXCEEDED"


def _is_busy(error: v2.DaytonaError) -> bool:
    is_unavailable = isinstance(error, v2.ServiceUnavailableError) or error.status_code in (502, 504)
    return is_unavailable or _is_throttled(error)


def _retry_while(is_transient: Callable[[v2.DaytonaError], bool], request: Callable[[], T]) -> T:
    deadline, attempt = time.monotonic() + BUSY_TIMEOUT, 0
    while True:
        try:
            return request()
        except v2.DaytonaError as error:
            delay = max(retry_after_seconds(error), backoff_seconds(min(attempt, 4)))
            if not is_transient(error) or time.monotonic() + delay > deadline:
                raise
        time.sleep(delay)
        attempt += 1
