"""Listening on channels, through outages."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import RETRY_INTERVAL, Store

QUIET_SECONDS = 5
logger = logging.getLogger(__name__)


class Subscription:
    """Calls `on_message` from a thread of its own, and `on_gap` whenever messages may have been missed."""

    def __init__(
        self,
        store: Store,
        channels: list[str],
        on_message: Callable[[Any], object],
        on_gap: Callable[[], object] = lambda: None,
    ) -> None:
        self._store = store
        self._channels = channels
        self._on_message = on_message
        self._on_gap = on_gap
        self._closed = threading.Event()
        self._pubsub: Any = None
        self._thread = threading.Thread(target=self._run, name="hermes-tasks-reader", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with suppress(AttributeError, OSError):  # not connected just now
            self._pubsub.connection._sock.shutdown(socket.SHUT_RDWR)
        self._thread.join(1)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                with self._store.commands() as commands, commands.pubsub() as self._pubsub:
                    self._listen()
            except BrokerUnavailableError as error:
                logger.debug("Listening again shortly: %s", error)
            except Exception:
                if not self._closed.is_set():
                    logger.exception("The listener failed, and starts again")
            self._on_gap()
            self._closed.wait(RETRY_INTERVAL)

    def _listen(self) -> None:
        self._pubsub.subscribe(*self._channels)
        pinged = False
        while not self._closed.is_set():
            message = self._pubsub.get_message(timeout=QUIET_SECONDS)
            if message is None:
                if pinged:  # the connection died without saying so
                    return
                self._pubsub.ping()
            elif message["type"] == "message":
                self._on_message(message["data"])
            elif message["type"] == "subscribe":
                self._on_gap()
            pinged = message is None
