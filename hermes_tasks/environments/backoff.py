"""Runs the steps of clean-up so that one that fails holds up no other, and is tried again later."""

import logging
import time
from collections.abc import Callable

from hermes_tasks.backends.base import BackendError, UnreachableError
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError

FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 300
logger = logging.getLogger(__name__)


class Backoff:
    """Each failure of a step doubles the time until its next try, and so until its next line in the log."""

    def __init__(self) -> None:
        self._retries: dict[tuple[str, str], tuple[float, float]] = {}
        """By place and step: when to try again, and the delay that led there."""

    def attempt(self, place: str, what: str, step: Callable[[], object], *, is_part: bool = True) -> None:
        """`what` names the step in the log. If it `is_part` of more work at a place that cannot be reached,
        the error is raised, since the rest would fail in the same way.
        """
        not_before, delay = self._retries.get((place, what), (0, FIRST_RETRY_SECONDS / 2))
        if time.monotonic() < not_before:
            return
        try:
            step()
        except BrokerUnavailableError:
            raise
        except Exception as error:
            if is_part and isinstance(error, UnreachableError):
                raise
            is_new = (place, what) not in self._retries
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)
            self._retries[place, what] = time.monotonic() + delay, delay
            is_traced = is_new and not isinstance(error, BackendError | HermesTasksError | OSError)
            logger.warning("%s is put off for %g s. %s", what, delay, error, exc_info=is_traced)
        else:
            self._retries.pop((place, what), None)
