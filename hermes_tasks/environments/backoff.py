"""Runs the steps of clean-up so that one that fails holds up no other, and is tried again later."""

import logging
import time
from collections.abc import Callable

from hermes_tasks.backends.base import BackendError, UnreachableError
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError

FIRST_RETRY_DELAY = 1
MAX_RETRY_DELAY = 300
logger = logging.getLogger(__name__)


class Backoff:
    """Each failure of a step doubles the time until its next try, and so until its next line in the log."""

    def __init__(self) -> None:
        self._retries: dict[tuple[str, str], tuple[float, float]] = {}
        """By place and step: when to try again, and the delay that led there."""

    def attempt(
        self, place: str, description: str, step: Callable[[], object], *, raise_if_unreachable: bool = True
    ) -> None:
        """`description` names the step in the log. With `raise_if_unreachable`, when the place is unreachable
        the error is raised, since the rest would fail in the same way.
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
