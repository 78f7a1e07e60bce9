"""What a client's sessions and calls share: the store, the bells, and the way to wait."""

import logging
import math
import os
import random
import re
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TYPE_CHECKING

from hermes_tasks.client.approvals import ApprovalDispatcher, OnApproval
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.gateway_tools import GatewayToolExecutor, GatewayTools
from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.model.result import Result
from hermes_tasks.store.connection import Store
from hermes_tasks.store.events import FIRST_CURSOR, EventPage

if TYPE_CHECKING:
    from hermes_tasks.embedded.stack import EmbeddedStack

LOOKS_A_SECOND = 100
SLOWEST_WATCHDOG_SECONDS = 20
"""Many waiters share the looking, each of them often enough to stay on its call's list of whom to ring."""
CONNECTIONS = 5
logger = logging.getLogger(__name__)


class ClientContext:
    def __init__(self, address: BrokerAddress) -> None:
        self.embedded: EmbeddedStack | None = None
        """Held here so that it lasts as long as any session or call does."""
        self._store = Store(address, CONNECTIONS)
        self.is_closed = False
        self._warned_at = -math.inf
        self._lock = threading.Lock()
        self._listener: tuple[int, NotificationListener] | None = None
        self.on_approval: dict[str, OnApproval] = {}
        """By session key."""
        self.gateway_tools: dict[str, GatewayTools] = {}
        """Likewise."""
        self._attended: NotificationListener | None = None
        self._served: NotificationListener | None = None

    @property
    def store(self) -> Store:
        if self.is_closed:
            raise HermesTasksError("The client is closed.")
        return self._store

    @property
    def listener(self) -> NotificationListener:
        """Made on first use in each process, since a thread does not survive a fork."""
        with self._lock:
            if self._listener is None or self._listener[0] != os.getpid():
                self._listener = (os.getpid(), NotificationListener(self.store))
                weakref.finalize(self, _silence, *self._listener).atexit = False
            return self._listener[1]

    def start_dispatchers(self) -> None:
        """Sees to it that this process's callbacks are called, if it has any."""
        if self.on_approval:
            listener = self.listener
            with self._lock:
                if self._attended is not listener:
                    self._attended = listener
                    ApprovalDispatcher(self._store, listener, self.on_approval)
        if self.gateway_tools:
            listener = self.listener
            with self._lock:
                if self._served is not listener:
                    self._served = listener
                    GatewayToolExecutor(self._store, listener, self.gateway_tools)

    async def follow(
        self,
        concurrency: ConcurrencyBackend,
        topic: str,
        read: Callable[[str, str], EventPage],
        after: str | None,
        timeout: float | None,
    ) -> AsyncGenerator[EventPage, None]:
        """Each reading that has something, up to the last. `read` takes a channel to ring and a cursor."""
        cursor, listener = after or FIRST_CURSOR, self.listener
        if not re.fullmatch(r"\d{1,18}-\d{1,18}", cursor):
            raise ValueError(f"{after!r} is not the cursor of an event.")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        down_since: float | None = None
        with listener.subscribe(topic, concurrency.new_waiter()) as waiter:
            while True:
                try:
                    page, down_since = await concurrency.run_io(partial(read, listener.channel, cursor)), None
                except BrokerUnavailableError as error:
                    page, down_since = EventPage("unfinished", []), self._tolerate_outage(error, down_since)
                if page.events or page.state != "unfinished":
                    yield page
                    if page.state != "unfinished":
                        return
                    cursor = page.events[-1].cursor
                    continue
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Still waiting after {timeout:g} s.")
                timeout_left = min(left, _watchdog(listener.topics), page.seconds_left or math.inf)
                if payload := await concurrency.wait(waiter, timeout_left):
                    yield EventPage("done", [], result=Result.model_validate_json(payload))
                    return

    def close(self) -> None:
        self.is_closed = True
        if self._listener is not None:
            _silence(*self._listener)
        self._store.close()
        if self.embedded is not None:
            self.embedded.close()

    def _tolerate_outage(self, error: BrokerUnavailableError, since: float | None) -> float:
        now = time.monotonic()
        # An embedded broker does not come back.
        if self.embedded is not None or (since is not None and now - since >= TIMINGS.outage_timeout):
            raise error
        # One warning, however many callers are waiting.
        if since is None and now - self._warned_at >= TIMINGS.outage_timeout:
            self._warned_at = now
            logger.warning("%s Waiting up to %g s for it to come back.", error, TIMINGS.outage_timeout)
        return now if since is None else since


def _watchdog(waiters: int) -> float:
    slowest = min(waiters / LOOKS_A_SECOND, SLOWEST_WATCHDOG_SECONDS)
    return random.uniform(TIMINGS.result_poll_interval, max(TIMINGS.result_poll_interval, slowest))


def _silence(owner: int, listener: NotificationListener) -> None:
    if owner == os.getpid():  # a forked child shares the socket, and must not shut it down
        listener.close()
