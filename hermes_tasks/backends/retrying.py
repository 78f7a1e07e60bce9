"""Connecting again after a failure that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

CONNECTION_ATTEMPTS = 4
T = TypeVar("T")


def with_retries(
    connect: Callable[[], T], transient: tuple[type[Exception], ...], attempts: int = CONNECTION_ATTEMPTS
) -> T:
    """Only for making a connection. Nothing that runs a command is ever tried again."""
    for attempt in range(attempts - 1):
        try:
            return connect()
        except transient:
            time.sleep(backoff_seconds(attempt))
    return connect()


def backoff_seconds(attempt: int) -> float:
    return random.uniform(0.1, 0.3) * 2.0**attempt
