"""A pub/sub subscription that reconnects after outages."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store.connection import RETRY_INTERVAL, Store

PING_INTERVAL = 5
"""A connection that is silent for this long is pinged, and is replaced if it stays silent as long again."""
logger = logging.getLogger(__name__)


class Subscription:
    """Listens on channels in a thread of its own, and calls `on_message` with each message.

    It calls `on_gap` whenever messages may have been missed: when the connection is lost, and each time that
    a subscription begins, including the first.
    """

    def __init__(
        self,
        store: Store,
        channels: list[str],
        on_message: Callable[[Any], object],
        on_gap: Callable[[], object] = lambda: None,
    ) -> None:
        self.is_listening = False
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
        # redis-py has no way to interrupt a read. The errors mean that there is no connection just now.
        with suppress(AttributeError, OSError):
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
            self.is_listening = False
            self._on_gap()
            self._closed.wait(RETRY_INTERVAL)

    def _listen(self) -> None:
        self._pubsub.subscribe(*self._channels)
        awaits_pong = False
        while not self._closed.is_set():
            message = self._pubsub.get_message(timeout=PING_INTERVAL)
            if message is None:
                if awaits_pong:  # the connection is dead, though it was not closed
                    return
                self._pubsub.ping()
            elif message["type"] == "message":
                self._on_message(message["data"])
            elif message["type"] == "subscribe":
                self.is_listening = True
                self._on_gap()
            awaits_pong = message is None
