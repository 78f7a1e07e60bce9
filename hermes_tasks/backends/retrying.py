"""Retries with exponential backoff, for failures to connect."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

CONNECTION_ATTEMPTS = 4
T = TypeVar("T")


def with_retries(
    connect: Callable[[], T], transient: tuple[type[Exception], ...], attempts: int = CONNECTION_ATTEMPTS
) -> T:
    """Call `connect` up to `attempts` times, for as long as it raises one of the `transient` errors.

    Use this only for what is safe to repeat. Never use it to run a session's command.
    """
    for attempt in range(attempts - 1):
        try:
            return connect()
        except transient:
            time.sleep(backoff_seconds(attempt))
    return connect()


def backoff_seconds(attempt: int) -> float:
    return random.uniform(0.1, 0.3) * 2.0**attempt
