"""The loop in which a client waits for results and events."""

import logging
import math
import random
import re
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.connection import BrokerConnection
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.result import Result
from hermes_tasks.store.events import FIRST_CURSOR, EventPage

POLLS_PER_SECOND = 100
"""A client with many waiters slows their polls down, to keep the total in the order of this rate."""
MAX_POLL_INTERVAL = 20
"""Each read also renews the waiter's registration for notifications, which would otherwise expire."""
logger = logging.getLogger(__name__)


class EventPoller:
    """Reads a call's or a session's events from Redis, and sleeps while there are no new ones.

    A notification normally ends the sleep. Pub/sub can lose messages, so the sleep also has a timeout.
    """

    def __init__(self, connection: BrokerConnection) -> None:
        self._connection = connection
        self._warned_at = -math.inf

    async def follow(
        self,
        concurrency: ConcurrencyBackend,
        topic: str,
        read: Callable[[str, str], EventPage],
        after: str | None,
        timeout: float | None,
    ) -> AsyncGenerator[EventPage, None]:
        """Yield each page that has new events, and last the page that says that the stream has ended.

        `read(channel, cursor)` returns the events after `cursor`. If there are none, it asks Redis to send a
        notification about `topic` to `channel` when there are.
        """
        cursor, listener = after or FIRST_CURSOR, self._connection.listener
        if not re.fullmatch(r"\d{1,18}-\d{1,18}", cursor):
            raise ValueError(f"{after!r} is not the cursor of an event.")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        down_since: float | None = None
        with listener.subscribe(topic, concurrency.new_waiter()) as waiter:
            while True:
                try:
                    page = await concurrency.run_io(partial(read, listener.channel, cursor))
                    down_since = None
                except BrokerUnavailableError as error:
                    down_since = self.tolerate_outage(error, down_since)
                    page = EventPage("unfinished", [])
                if page.state != "unfinished":
                    yield page
                    return
                if page.events:
                    yield page
                    cursor = page.events[-1].cursor
                    continue
                if (time_left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Still waiting after {timeout:g} s.")
                # Redis checks a queued call's deadline on each read, so read again at that deadline.
                sleep = min(time_left, _poll_interval(listener.topic_count), page.seconds_left or math.inf)
                # The notification of a small result carries the result, which saves a read.
                if result_json := await concurrency.wait(waiter, sleep):
                    yield EventPage("done", [], result=Result.model_validate_json(result_json))
                    return

    def get_interval(self) -> float:
        """Return how long a waiter should sleep before it reads its call's state again."""
        return _poll_interval(self._connection.listener.topic_count)

    def tolerate_outage(self, error: BrokerUnavailableError, since: float | None) -> float:
        """Return when the outage began, or raise `error` if it is time to stop waiting for Redis."""
        now = time.monotonic()
        if self._connection.embedded is not None:  # nothing restarts an embedded broker
            raise error
        if since is not None and now - since >= TIMINGS.outage_timeout:
            raise error
        # Log one warning for an outage, however many callers are waiting.
        if since is None and now - self._warned_at >= TIMINGS.outage_timeout:
            self._warned_at = now
            logger.warning("%s Waiting up to %g s for it to come back.", error, TIMINGS.outage_timeout)
        return now if since is None else since


def _poll_interval(waiter_count: int) -> float:
    """Return how long to sleep before the next poll. It is random so that waiters do not poll together."""
    longest = min(waiter_count / POLLS_PER_SECOND, MAX_POLL_INTERVAL)
    return random.uniform(TIMINGS.result_poll_interval, max(TIMINGS.result_poll_interval, longest))
