"""Exponential backoff for clean-up steps, so that a failing step blocks no other and is retried later."""

import logging
import time
from collections.abc import Callable

from hermes_tasks.backends.base import BackendError, UnreachableError
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError

FIRST_RETRY_DELAY = 1
MAX_RETRY_DELAY = 300
logger = logging.getLogger(__name__)


class Backoff:
    """Remembers which steps have failed. Each failure doubles the delay before the step is tried again."""

    def __init__(self) -> None:
        self._retries: dict[tuple[str, str], tuple[float, float]] = {}
        """By place and description: the time of the next attempt, and the current delay."""

    def attempt(
        self, place: str, description: str, step: Callable[[], object], *, raise_if_unreachable: bool = True
    ) -> None:
        """Run `step` unless it failed recently. Log a failure instead of raising it.

        `description` identifies the step, here and in the log. A Redis outage is always raised. So by default
        is an unreachable place, because the caller's remaining steps would fail in the same way.
        """
        not_before, delay = self._retries.get((place, description), (0, FIRST_RETRY_DELAY / 2))
        if time.monotonic() < not_before:
            return
        try:
            step()
        except BrokerUnavailableError:
            raise
        except Exception as error:
            if raise_if_unreachable and isinstance(error, UnreachableError):
                raise
            is_first_failure = (place, description) not in self._retries
            delay = min(2 * delay, MAX_RETRY_DELAY)
            self._retries[place, description] = time.monotonic() + delay, delay
            needs_traceback = is_first_failure and not isinstance(
                error, BackendError | HermesTasksError | OSError
            )
            logger.warning("%s is put off for %g s. %s", description, delay, error, exc_info=needs_traceback)
        else:
            self._retries.pop((place, description), None)
